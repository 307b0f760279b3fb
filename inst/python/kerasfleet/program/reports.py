"""The settings that a model's layers, preprocessor and optimizer report, as plain data.

Each part goes by its *place*, such as "2.1" for the first layer inside the second, since Keras's
names differ between sessions.
"""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kerasfleet.arrays.values import digest
from kerasfleet.program import keras_private
from kerasfleet.program.dialects import Keras3

# These are names, say where code lives, or are compared by other means.
_LEFT_OUT = {"build_config", "compile_config", "module", "name", "registered_name"}
_LEFT_OUT |= {"learning_rate", "shared_object_id", "trainable"}
_LONGEST_LIST = 20


def placed_layers(model: Any, dialect: Keras3) -> Iterator[tuple[str, Any]]:
    """The model and its layers. One that is made as the model is built moves no other's place."""
    unseen, seen = [("", model)], set()
    while unseen:
        place, layer = unseen.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield place, layer
            inner = keras_private.inner_layers(layer)
            inner = [
                each for each in inner if not isinstance(each, dialect.keras.layers.InputLayer)
            ]
            prefix = f"{place}." if place else ""
            unseen += reversed([(f"{prefix}{i}", each) for i, each in enumerate(inner, 1)])


def reporting_parts(model: Any, dialect: Keras3) -> dict[str, Any]:
    """Each under a label for the user."""
    parts = {
        f"layer {place} ({type(layer).__name__})" if place else "the model": layer
        for place, layer in placed_layers(model, dialect)
    }
    if hasattr(preprocessor := getattr(model, "preprocessor", None), "get_config"):
        parts["the preprocessor"] = preprocessor
    optimizers = reversed(dialect.optimizers_in(model.optimizer))
    return parts | dict(zip(("the optimizer", "the loss scale"), optimizers, strict=False))


def settings_of(part: Any, dialect: Keras3) -> dict[str, Any]:
    config: dict[str, Any] = {}
    with contextlib.suppress(Exception), warnings.catch_warnings():  # Not every part reports any.
        warnings.simplefilter("ignore")
        config = dict(part.get_config())
    if isinstance(part, dialect.keras.Model) and isinstance(config.get("layers"), list):
        config = {"constants in its calls": _constants(config["layers"])}
    elif isinstance(part, dialect.keras.layers.Layer):
        config.setdefault("activity_regularizer", None)  # Keras reports it only if it is set.
    if hasattr(part, "adapt"):
        config["what adapt() gave"] = checksum_of_learnt(part)
    return dict(_plain(config))


def checksum_of_learnt(layer: Any) -> str:
    learnt = layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else layer.get_weights()
    parts = (bytes(x.tobytes()) if isinstance(x, np.ndarray) else str(x).encode() for x in learnt)
    return digest(b" ".join(parts))


def _constants(operations: list[Any]) -> Any:
    """The numbers that a functional model passes to its layers and operations, as in `x * 0.5`."""
    calls = (call for each in operations for call in each.get("inbound_nodes", ()))
    given = (c for c in calls if isinstance(c, Mapping))
    values = (value for call in given for value in (*call["args"], *call["kwargs"].values()))
    return [value for value in values if type(value) in (int, float)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        if value.get("class_name") == "__lambda__":  # a lambda's bytecode, which names its file
            return "a function"
        return {str(key): _plain(item) for key, item in value.items() if key not in _LEFT_OUT}
    if isinstance(value, list | tuple):
        is_flat = set(map(type, value)) <= {int, float, str}
        items = list(value) if is_flat else list(map(_plain, value))
        if len(items) <= _LONGEST_LIST:
            return items
        return f"{len(items)} values [{digest(json.dumps(items).encode())}]"
    return value if isinstance(value, str | int | float | None) else type(value).__name__
