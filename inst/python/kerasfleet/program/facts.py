"""What tells two models apart, other than the values of their weights."""

from __future__ import annotations

import contextlib
from typing import Any

from kerasfleet.program.dialects import Keras3
from kerasfleet.program.reports import checksum_of_learnt

_PERSONAL = ("name", "seed")


def outline(model: Any, dialect: Keras3) -> list[str]:
    """What a checkpoint must match. It leaves a resumed fit free to change rates and the like."""
    lines = []
    for layer in dialect.layers(model)[1:]:
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        builtin = hasattr(dialect.keras.activations, activation)
        lines.append(type(layer).__name__ + (f"({activation})" if builtin else ""))
    return [*lines, type(dialect.optimizers_in(model.optimizer)[-1]).__name__]


def model_facts(model: Any, dialect: Keras3) -> dict[str, str]:
    """What the workers of a cluster must share."""
    parts = {f"layer {i}": layer for i, layer in enumerate(dialect.layers(model)[1:], 1)}
    parts["the optimizer"] = dialect.optimizers_in(model.optimizer)[-1]
    parts["the loss"] = getattr(model, "loss", None)
    facts = {}
    for label, part in parts.items():
        facts[label] = (
            part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
        )
        with contextlib.suppress(Exception):  # Not every part has a configuration.
            for name, value in part.get_config().items():
                if name not in _PERSONAL and _is_plain(value):
                    facts[f"`{name}` of {label}"] = str(value)
        if hasattr(part, "adapt"):  # What it has learnt is baked into the step.
            facts[f"the checksum of what adapt() gave {label}"] = checksum_of_learnt(part)
    return facts


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) for item in value)
    return value is None or isinstance(value, str | int | float)
