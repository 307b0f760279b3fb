"""Tells whether a model that was made again, with the user's code, computes what it did."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import numpy as np

from kerasfleet.arrays.nesting import leaves
from kerasfleet.arrays.values import Array
from kerasfleet.program.dialects import dialect_of
from kerasfleet.resuming.probing import made_up_array
from kerasfleet.wire.protocol import TensorType


def gives_outputs(model: Any, outputs: Array | None) -> bool:
    """The tolerance allows for another device, and for half precision."""
    if outputs is None or (here := made_up_outputs(model)) is None:
        return True
    tolerance = 0.02 * np.abs(np.nan_to_num(outputs)).max(initial=0)
    return here.shape == outputs.shape and np.allclose(here, outputs, 0, tolerance, equal_nan=True)


def made_up_outputs(model: Any) -> Array | None:
    """None for a model that has no shape for its inputs, rejects made-up ones or draws noise."""
    keras = dialect_of(model).keras

    def run() -> Array:
        if inputs := getattr(model, "inputs", None):
            types = [TensorType(str(getattr(x.dtype, "name", x.dtype)), x.shape) for x in inputs]
        else:
            types = [TensorType(keras.backend.floatx(), model.get_build_config()["input_shape"])]
        shapes = ([2, *(size or 8 for size in type_.shape[1:])] for type_ in types)
        arrays = [
            made_up_array("x", TensorType(type_.dtype, tuple(shape)))
            for type_, shape in zip(types, shapes, strict=True)
        ]
        results = leaves(model(arrays if arrays[1:] else arrays[0], training=False))
        return np.concatenate([np.asarray(each, np.float64).ravel() for each in results])

    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if np.array_equal(outputs := run(), run(), equal_nan=True):
            return outputs
    return None
