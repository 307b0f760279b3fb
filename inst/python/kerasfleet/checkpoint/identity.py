"""What tells one fit from another, and how two differ. It does no I/O."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Trainable:
    """A model that is not built has no `weights` yet, and only its layers can be compared."""

    weights: list[bool] | None
    frozen_layers: list[int]


@dataclass(frozen=True)
class Setup:
    """How the script had set the model up to train, before any callback changed that."""

    loss: str
    optimizer: str
    trainable: Trainable
    rate: str


@dataclass(frozen=True)
class Fingerprint:
    """Of the arrays that are given as one source of data."""

    shapes: str
    checksum: str


@dataclass(frozen=True)
class Identity:
    """A source that is not arrays has no fingerprint."""

    setup: Setup
    class_weight: str | None
    training: Fingerprint | None
    validation: Fingerprint | None


def differences(stored: Identity, ours: Identity) -> list[str]:
    """A sentence for each thing that makes `ours` another fit. The learning rate is none."""
    found = setup_differences(stored.setup, ours.setup)
    if stored.class_weight != ours.class_weight:
        before, now = stored.class_weight or "NULL", ours.class_weight or "NULL"
        found.append(f"`class_weight` was {before}, and is now {now}.")
    found += _data_differences("training", stored.training, ours.training)
    if stored.validation and ours.validation:  # Validation may be added or left out.
        found += _data_differences("validation", stored.validation, ours.validation)
    return found


def setup_differences(stored: Setup, ours: Setup) -> list[str]:
    found = []
    if stored.loss != ours.loss:
        found.append(f"The loss was {stored.loss}, and is now {ours.loss}.")
    if stored.optimizer != ours.optimizer:
        found.append(f"The optimizer was {stored.optimizer}, and is now {ours.optimizer}.")
    return found + trainable_differences(stored.trainable, ours.trainable)


def trainable_differences(stored: Trainable, ours: Trainable) -> list[str]:
    before, now = stored.weights, ours.weights
    if before is None or now is None:
        return [] if stored.frozen_layers == ours.frozen_layers else ["Other layers are frozen."]
    if len(before) != len(now):
        return [f"It is of another model, with {len(before)} weights where this has {len(now)}."]
    changed = [i for i, flag in enumerate(now) if flag != before[i]]
    if not changed:
        return []
    states = ("frozen", "trainable") if now[changed[0]] else ("trainable", "frozen")
    return [
        f"Other weights are trainable: {len(changed)} of {len(now)} differ. "
        f"`weights[[{changed[0] + 1}]]` was {states[0]} at the start, and is now {states[1]}."
    ]


def _data_differences(name: str, stored: Fingerprint | None, ours: Fingerprint | None) -> list[str]:
    if stored == ours:
        return []
    before, now = (data.shapes if data else "a source of batches" for data in (stored, ours))
    if before == now:
        return [f"The {name} arrays have the same shapes, but other values."]
    return [f"The {name} data was {before}, and is now {now}."]
