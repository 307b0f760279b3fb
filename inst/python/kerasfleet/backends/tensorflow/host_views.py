"""Reads variables without copying them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.values import Array

_SMALLEST_VIEW = 1 << 12  # values


def can_be_viewed(variable: Any) -> bool:
    return (
        variable.dtype in (tf.float16, tf.float32, tf.float64)
        and math.prod(variable.shape) >= _SMALLEST_VIEW
        and not isinstance(variable, tf.distribute.DistributedValues)
        and "CPU" in variable.device
    )


def value_of(variable: Any) -> Array:
    """An array that never changes: TensorFlow copies a variable that is still being looked at."""
    if not can_be_viewed(variable):
        return np.asarray(variable.numpy())
    with tf.device(variable.device):
        return np.asarray(memoryview(variable.value()).toreadonly())
