"""The values of axes and shapes that are fixed once a step is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.values import Array


class NotConstantError(Exception):
    """A value is only known when the step runs."""


# The arithmetic on axes and shapes that TensorFlow does not work out by itself.
_FOLDS: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1]),
    "FloorMod": np.mod,
    "Mul": np.multiply,
    "Pack": lambda *parts: np.stack(parts),
    "Range": lambda *ends: np.arange(*map(_whole, ends)),
    "Slice": lambda vector, begin, size: vector[_whole(begin)[0] :][: _length(size)],
    "Sub": np.subtract,
}


def constant(tensor: Any) -> Any:
    """The value of a tensor of whole numbers."""
    return _whole(_known_part(tensor))


def _known_part(tensor: Any) -> Array:
    """The value, with NaN for each entry that is open."""
    op = tensor.op
    if (value := tf.get_static_value(tensor)) is not None:
        return np.asarray(value, float)
    if op.type == "Shape" and op.inputs[0].shape.rank is not None:
        return np.array([np.nan if size is None else size for size in op.inputs[0].shape])
    if tensor.shape.rank not in (0, 1) or any(t.shape.rank not in (0, 1) for t in op.inputs):
        raise NotConstantError
    if op.type == "StridedSlice" and op.get_attr("shrink_axis_mask") == 1 == len(
        op.inputs[0].shape
    ):
        return np.asarray(_known_part(op.inputs[0])[constant(op.inputs[1])[0]])
    if op.type not in _FOLDS:
        raise NotConstantError
    return np.asarray(_FOLDS[op.type](*map(_known_part, op.inputs)), float)


def _whole(values: Array) -> Any:
    if np.isnan(values).any():
        raise NotConstantError
    return values.astype(int)


def _length(size: Array) -> int | None:
    return None if size[0] < 0 else int(_whole(size)[0])
