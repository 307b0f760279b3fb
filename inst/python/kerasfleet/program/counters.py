"""What the built-in callbacks remember from one epoch to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerasfleet.program import keras_private
from kerasfleet.values import Array

_COUNTERS = {
    "EarlyStopping": ("wait", "best", "best_epoch", "stopped_epoch"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", *keras_private.CHECKPOINT_COUNTERS),
}


def _keyed(callbacks: Sequence[Any], builtin: Any) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        for name, attributes in _COUNTERS.items():
            if isinstance(callback, getattr(builtin, name)):
                seen[name] += 1
                yield f"{name}-{seen[name]}", callback, attributes


def read_counters(
    callbacks: Sequence[Any], builtin: Any
) -> tuple[dict[str, dict[str, Any]], dict[str, list[Array]]]:
    """The counters, and the weights that early stopping may restore."""
    counters, weights = {}, {}
    for key, callback, attributes in _keyed(callbacks, builtin):
        present = (name for name in attributes if hasattr(callback, name))
        counters[key] = {name: np.asarray(getattr(callback, name)).item() for name in present}
        if getattr(callback, "best_weights", None) is not None:
            weights[key] = list(map(np.asarray, callback.best_weights))
    return counters, weights


def write_counters(
    callbacks: Sequence[Any],
    builtin: Any,
    counters: Mapping[str, Mapping[str, Any]],
    weights: Mapping[str, list[Array]],
) -> None:
    for key, callback, _ in _keyed(callbacks, builtin):
        if (
            getattr(callback, "monitor_op", True) is None
            and counters.get(key, {}).get("best") is not None
        ):
            # The callback would do this at its next epoch, and reset `best` then.
            keras_private.choose_monitor_direction(callback)
        for name, value in counters.get(key, {}).items():
            setattr(callback, name, value)
        if key in weights:
            callback.best_weights = weights[key]
