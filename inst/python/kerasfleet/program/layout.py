"""What a model declares about its inputs and outputs, as plain data."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from kerasfleet.batches.batch import Layout, Port, Ports
from kerasfleet.program.dialects import Keras3
from kerasfleet.protocol import Kind, TensorType


def overrides(model: Any, dialect: Keras3, method: str) -> bool:
    own = getattr(getattr(model, method), "__func__", None)
    return own is not getattr(dialect.keras.Model, method)


def _declared(model: Any, *names: str) -> Any:
    for name in names:
        try:
            if (tensors := getattr(model, name)) is not None:
                return tensors
        except (AttributeError, ValueError):
            continue  # A subclassed model declares nothing, nor does one that is not built.
    return []


def _ports(tensors: Any, names: list[str]) -> Ports:
    named = isinstance(tensors, dict)
    flat = list(tensors.values()) if named else tensors if tf.nest.is_nested(tensors) else [tensors]
    if any(tf.nest.is_nested(tensor) or getattr(tensor, "optional", False) for tensor in flat):
        return Ports()
    if named or len(names) != len(flat):
        names = list(tensors) if named else [tensor.name for tensor in flat]
    ports = (
        Port(name, TensorType(tf.as_dtype(tensor.dtype).name, (None, *tensor.shape[1:])))
        for name, tensor in zip(names, flat, strict=True)
    )
    return Ports(tuple(ports), named)


def layout_of(model: Any, dialect: Keras3, kind: Kind) -> Layout:
    return Layout(
        _ports(_declared(model, "input", "inputs"), []),
        _ports(_declared(model, "output", "outputs"), list(_declared(model, "output_names"))),
        dialect.keras.backend.floatx(),
        overrides(model, dialect, f"{kind.value}_step"),
    )
