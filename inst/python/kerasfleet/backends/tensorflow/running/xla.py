"""Runs the step of a single replica through XLA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private


class XlaStep:
    """XLA compiles `body` anew for each shape of batch. If it cannot, an `optional` step runs
    without it. That is decided by shape, so that a restarted trainer decides the same.

    `body` takes a list of arrays, which fit the `specs`, and a list of the step's captures.
    """

    def __init__(self, body: Callable[..., Any], specs: Sequence[Any], optional: bool) -> None:
        self._body = body
        self._specs = list(specs)
        self._optional = optional
        self._graphs: dict[bool, Any] = {}  # by whether XLA compiles them
        self._compiles: dict[tuple[tuple[int, ...], ...], bool] = {}  # by the batch's shapes

    def __call__(self, arrays: Sequence[Any], captures: list[Any]) -> Any:
        shapes = tuple(tuple(array.shape) for array in arrays)
        if shapes not in self._compiles:
            self._compiles[shapes] = True
            try:
                return self._call(True, arrays, captures)
            except tf.errors.OpError as error:
                # Only a step that has run changes variables, and it may have if memory ran out.
                if not self._optional or isinstance(error, tf.errors.ResourceExhaustedError):
                    raise
                self._compiles[shapes] = False
        return self._call(self._compiles[shapes], arrays, captures)

    def _call(self, compiles: bool, arrays: Sequence[Any], captures: list[Any]) -> Any:
        if compiles not in self._graphs:
            function = tf.function(self._body, jit_compile=compiles, autograph=False)
            self._graphs[compiles] = function.get_concrete_function(self._specs, captures)
        return private.call_with_tensors(self._graphs[compiles], [*arrays, *captures])
