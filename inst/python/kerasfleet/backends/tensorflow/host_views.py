"""Reads and writes large variables in the host's memory, with as few copies as can be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Array

_SMALLEST_VIEW = 1 << 12  # values


@dataclass(frozen=True)
class _Lender:
    """TensorFlow copies a NumPy array twice, but borrows one that another object hands it."""

    array: Array

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return self.array


def borrow(array: Array, dtype: Any = None) -> Any:
    return tf.convert_to_tensor(_Lender(array), dtype)


def can_be_viewed(variable: Any) -> bool:
    return (
        variable.dtype in (tf.float16, tf.float32, tf.float64)
        and math.prod(variable.shape) >= _SMALLEST_VIEW
        and not isinstance(variable, tf.distribute.DistributedValues)
        and "CPU" in variable.device
    )


def value_of(variable: Any) -> Array:
    """An array that never changes: TensorFlow copies a variable that is still being looked at."""
    return (
        array_of(tensor_of(variable)) if can_be_viewed(variable) else np.asarray(variable.numpy())
    )


def tensor_of(variable: Any) -> Any:
    with tf.device(variable.device):
        return variable.value()


def array_of(tensor: Any) -> Array:
    return np.asarray(memoryview(tensor).toreadonly() if can_be_viewed(tensor) else tensor.numpy())


def assign(variable: Any, value: Array, borrows: bool = False) -> None:
    """If it `borrows`, the variable keeps the array until its next change, which makes a copy."""
    if not can_be_viewed(variable):
        variable.assign(value, read_value=False)
        return
    with tf.device(variable.device):
        borrowed = borrow(value, variable.dtype)
        variable.assign(borrowed if borrows else tf.raw_ops.DeepCopy(x=borrowed), read_value=False)
