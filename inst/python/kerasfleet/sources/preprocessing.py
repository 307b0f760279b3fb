"""A model's own `preprocess_samples`, which the fit() of a KerasHub task maps over its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.batches.batch import Batch, pack
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.leaves import kind_of
from kerasfleet.batches.matching import Parts
from kerasfleet.batches.origins import map_leaves
from kerasfleet.errors import ModelError
from kerasfleet.routines import Call, Routine
from kerasfleet.values import Array

_NAME = "`preprocess_samples`"


def preprocessing_of(model: Any) -> Callable[..., Any] | None:
    method = getattr(model, "preprocess_samples", None)
    return method if callable(method) else None


class Preprocessor:
    """For the batches of the source `name`. `conformer` knows nothing of the model's inputs."""

    def __init__(self, method: Callable[..., Any], name: str, conformer: Conformer) -> None:
        self._method = method
        self._name = name
        self._conformer = conformer

    def check(self, parts: Parts, whole: bool = False) -> Batch:
        """The parts as fit() would pass them on, which is a data frame by its columns."""
        values = map_leaves(lambda x: x["columns"] if kind_of(x) == "frame" else x, parts.values)
        if whole:
            values[0] = _joined_if_strings(values[0])
        return self._conformer.conform(replace(parts, values=values, bare=False), whole)

    def arguments(self, batch: Batch) -> tuple[Any, ...]:
        """The tensors of a batch that `check` has passed."""
        with tf.device("CPU"):
            pairs = zip(batch.arrays, batch.types, strict=True)
            tensors = [_as_tensor(array, type_.dtype) for array, type_ in pairs]
        return tuple(map(_with_tuples, pack(batch.structure, tensors)))

    def apply(self, arguments: Sequence[Any], number: int) -> Routine[Any]:
        def call() -> Any:
            with tf.device("CPU"):
                return self._method(*arguments)

        try:
            return (yield Call(call, f"the model's {_NAME}"))
        except Exception as error:
            message = f"The model's {_NAME} failed at batch {number} of the {self._name} data."
            raise ModelError(message) from error


def _joined_if_strings(x: Any) -> Any:
    """A task's fit() takes a list of single strings for the rows of one array."""
    if not isinstance(x, list) or not x:
        return x
    rows = []
    for item in x:
        value = item["value"] if kind_of(item) == "python" else item
        if isinstance(value, np.ndarray) and value.shape == (1,):
            value = value[0]
        if not isinstance(value, str | bytes):
            return x
        rows.append(value)
    return np.array(rows, object)


def _with_tuples(value: Any) -> Any:
    """As in a dataset. A task takes a tuple for several inputs, but stacks a list into one."""
    if isinstance(value, list):
        return tuple(map(_with_tuples, value))
    if isinstance(value, dict):
        return {name: _with_tuples(item) for name, item in value.items()}
    return value


def _as_tensor(array: Array, dtype: str) -> Any:
    if dtype == "string":
        return tf.constant(array, tf.string)
    is_logical_or_raw = array.dtype in (np.bool_, np.uint8)
    with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
        # A copy, since a tensor may outlive the call and must not hold R's memory.
        return tf.constant(np.array(array, None if is_logical_or_raw else dtype, order="C"))
