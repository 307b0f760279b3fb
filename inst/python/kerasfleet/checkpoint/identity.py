"""What tells one fit from another, and how two differ. It does no I/O."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kerasfleet.checkpoint.computation import Computation

Settings = Mapping[str, Mapping[str, Any]]
"""For each part of a model, under its label, the settings that it reports."""

_SHOWN = 3  # differences of one kind, at most
# Some layers report the seed that Keras has drawn for them, from 1 to a billion.
_DRAWN_SEEDS_FROM = 10**6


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
    """The shapes and the checksum of the arrays that are given as one source of data."""

    shapes: str
    checksum: str


@dataclass(frozen=True)
class Call:
    """What may change while a fit has steps left. `rows` is the `batch_size` of arrays."""

    epochs: int
    rate: str
    rows: int | None
    steps: int | None
    workers: int
    steering: str | None = field(default=None, compare=False)  # see `steering_of`


@dataclass(frozen=True)
class FirstWeights:
    """The checksum of each weight that was set at the start, and how the session had trained it."""

    checksums: dict[str, str]
    training: str
    trained_with: str = ""  # the libraries and devices, on which the last digits depend


@dataclass(frozen=True)
class Samples:
    """The `i`, `epoch` and checksum of a few batches of a batch_source() that has `n`."""

    n: int
    batches: list[tuple[int, int, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Identity:
    """A source that is not arrays has no fingerprint. Older formats lack what has a default."""

    setup: Setup
    class_weight: str | None
    training: Fingerprint | None
    validation: Fingerprint | None
    shuffle: bool | None = None
    call: Call | None = None
    earlier_calls: list[Call] = field(default_factory=list)  # the script's calls before this
    settings: Settings = field(default_factory=dict)
    first_weights: FirstWeights | None = None
    samples: dict[str, Samples] = field(default_factory=dict)  # by the name of the data
    random_seed: int | None = None  # that of set_random_seed()
    marks: dict[str, list[str]] = field(default_factory=dict)  # likewise; see `Source.marks`
    computation: Computation | None = None  # once the first step has been traced

    def copy(self) -> Identity:
        """A fit adds to the `settings` and `samples`, also while a thread writes a checkpoint."""
        samples = {name: Samples(its.n, list(its.batches)) for name, its in self.samples.items()}
        return replace(self, settings=dict(self.settings), samples=samples)


def differences(stored: Identity, ours: Identity) -> list[str]:
    """A sentence for each thing that makes `ours` another fit, however far that has got."""
    found = setup_differences(stored.setup, ours.setup)
    if (
        None not in (stored.random_seed, ours.random_seed)
        and stored.random_seed != ours.random_seed
    ):
        found.append(_change("The seed of set_random_seed()", stored.random_seed, ours.random_seed))
    if stored.setup.optimizer == ours.setup.optimizer:
        found += settings_differences(stored.settings, ours.settings)
    if stored.class_weight != ours.class_weight:
        found.append(_change("`class_weight`", stored.class_weight, ours.class_weight))
    found += _data_differences("training", stored.training, ours.training)
    if stored.validation and ours.validation:  # Validation may be added or left out.
        found += _data_differences("validation", stored.validation, ours.validation)
    if stored.shuffle not in (None, ours.shuffle) and ours.shuffle is not None:
        found.append(_change("`shuffle`", stored.shuffle, ours.shuffle))
    before, now = stored.call, ours.call
    if before and now and (before.rows, before.workers) == (now.rows, now.workers):
        found += [_change("`steps_per_epoch`", before.steps, now.steps)] * (
            before.steps != now.steps
        )
    return found


def call_differences(stored: Identity, ours: Identity, epochs_begun: int) -> list[str]:
    """What makes `ours` another fit if it has no step left to train."""
    before, now = stored.call, ours.call
    if now in stored.earlier_calls:
        return _steering_differences(stored.earlier_calls[stored.earlier_calls.index(now)], now)
    found = _steering_differences(before, now)
    if stored.setup.rate != ours.setup.rate:
        found.append(_change("The learning rate", stored.setup.rate, ours.setup.rate))
    if before and now and before.rows != now.rows:
        found.append(_change("`batch_size`", before.rows, now.rows))
    found += ["No step is left for which that could hold."] * bool(found)
    if before and now and epochs_begun > now.epochs:
        found.append(f"It has been trained in epoch {epochs_begun}, and `epochs` is {now.epochs}.")
    return found


def _steering_differences(before: Call | None, now: Call | None) -> list[str]:
    if not (before and now and before.steering) or before.steering == now.steering:
        return []
    return [f"The callbacks that steer it were {before.steering}, and are now {now.steering}."]


def settings_differences(stored: Settings, ours: Settings) -> list[str]:
    """A part or a setting that only one fit has is passed over, since Keras may have added it."""
    found = [
        _change(f"`{'$'.join(path)}` of {label}", before, now)
        for label in stored
        if label in ours
        for path, before, now in _unequal(stored[label], ours[label], ())
    ]
    return shortened(found)


def shortened(sentences: list[str]) -> list[str]:
    more = len(sentences) - _SHOWN
    return sentences[:_SHOWN] + [f"{more} more differ in that way."] * (more > 0)


def _unequal(before: Any, now: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for key in (key for key in before if key in now):
            yield from _unequal(before[key], now[key], path if key == "config" else (*path, key))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for pair in zip(before, now, strict=True):
            yield from _unequal(*pair, path)
    elif before != now and json.dumps(before) != json.dumps(now):  # NaN is not equal to itself.
        are_numbers = isinstance(before, int) and isinstance(now, int)
        if not (path[-1] == "seed" and are_numbers and max(before, now) >= _DRAWN_SEEDS_FROM):
            yield path, before, now


def _change(subject: str, before: Any, now: Any) -> str:
    return f"{subject} was {_as_r(before)}, and is now {_as_r(now)}."


def _as_r(value: Any) -> str:
    if isinstance(value, Mapping):
        return str(value.get("class_name", value))
    return (
        {None: "NULL", True: "TRUE", False: "FALSE"}[value]
        if isinstance(value, bool | None)
        else str(value)
    )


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
