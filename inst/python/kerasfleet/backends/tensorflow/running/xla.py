"""Runs the step of a single replica through XLA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


class XlaStep:
    """XLA compiles `body` anew for each shape of batch. If it cannot, an `optional` step runs
    without it. That is decided by shape, so that a restarted trainer decides the same.
    """

    def __init__(self, body: Callable[..., Any], specs: Sequence[Any], optional: bool) -> None:
        self._compiled, self._plain = (
            tf.function(body, input_signature=specs, jit_compile=jit, autograph=False)
            for jit in (True, False)
        )
        self._optional = optional
        self._by_shape: dict[tuple[tuple[int, ...], ...], Any] = {}

    def __call__(self, arrays: Sequence[Any]) -> Any:
        shapes = tuple(tuple(array.shape) for array in arrays)
        if shapes not in self._by_shape:
            self._by_shape[shapes] = self._compiled
            try:
                return self._compiled(*arrays)
            except tf.errors.OpError as error:
                # Only a step that has run changes variables, and it may have if memory ran out.
                if not self._optional or isinstance(error, tf.errors.ResourceExhaustedError):
                    raise
                self._by_shape[shapes] = self._plain
        return self._by_shape[shapes](*arrays)
