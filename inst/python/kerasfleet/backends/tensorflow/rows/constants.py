"""The values of axes and shapes that are fixed once a step is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Array


class NoProofError(Exception):
    """A rule has no answer, as where a value is only known when the step runs."""


# The arithmetic on axes and shapes that TensorFlow does not work out by itself.
_FOLDS: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Cast": np.trunc,
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], _whole(parts[-1])),
    "FloorMod": np.mod,
    "Identity": np.asarray,
    "Maximum": np.maximum,
    "Mul": np.multiply,
    "PadV2": lambda x, widths, value: np.pad(x, _whole(widths), constant_values=value),
    "Range": lambda *ends: np.arange(*map(_whole, ends)),
    "Reshape": lambda x, shape: x.reshape(_whole(shape)),
    "Slice": lambda vector, begin, size: vector[_whole(begin).item() :][: _length(size)],
    "Sub": np.subtract,
}


def constant(tensor: Any) -> Any:
    """The value of a tensor of whole numbers."""
    return _whole(_known_part(tensor))


def known_sizes(tensor: Any) -> list[int | None]:
    """The entries of a small tensor of whole numbers, with None for each that is open."""
    return [None if np.isnan(size) else int(size) for size in _known_part(tensor).ravel()]


def _known_part(tensor: Any) -> Array:
    """The value, with NaN for each entry that is open."""
    if (value := tf.get_static_value(tensor)) is not None:
        return np.asarray(value, float)
    if not tensor.shape.is_fully_defined():
        raise NoProofError
    with contextlib.suppress(NoProofError):
        if tensor.dtype.is_integer and len(tensor.shape) <= 2:
            return np.asarray(_folded(tensor.op), float).reshape(tensor.shape)
    return np.full(tensor.shape, np.nan)


def _folded(op: Any) -> Any:
    if op.type == "Shape" and op.inputs[0].shape.rank is not None:
        return [np.nan if size is None else size for size in op.inputs[0].shape]
    if op.type == "Size" and op.inputs[0].shape.is_fully_defined():
        return op.inputs[0].shape.num_elements()
    if op.type == "Pack":
        return np.stack(list(map(_known_part, op.inputs)), op.get_attr("axis"))
    if op.type in ("Slice", "StridedSlice") and op.inputs[0].shape.rank != 1:
        raise NoProofError
    if op.type == "StridedSlice":
        return _known_part(op.inputs[0])[_subscript(op)]
    if op.type not in _FOLDS:
        raise NoProofError
    return _FOLDS[op.type](*map(_known_part, op.inputs))


def _subscript(op: Any) -> int | slice:
    if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        raise NoProofError
    begin, end, step = (int(constant(tensor)[0]) for tensor in op.inputs[1:])
    if op.get_attr("shrink_axis_mask"):
        return begin
    has_begin, has_end = (not op.get_attr(f"{name}_mask") for name in ("begin", "end"))
    return slice(begin if has_begin else None, end if has_end else None, step)


def _whole(values: Array) -> Any:
    if np.isnan(values).any():
        raise NoProofError
    return values.astype(int)


def _length(size: Array) -> int | None:
    return None if size[0] < 0 else int(_whole(size)[0])
