"""A model's own `preprocess_samples`, which the fit() of a KerasHub task maps over its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.batch import Batch, pack
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.leaves import kind_of
from kerasfleet.batches.matching import Parts
from kerasfleet.batches.origins import map_leaves
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.r_protocol.requests import Call
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.randomness import Randomness

_NAME = "`preprocess_samples`"


class Tensors(Protocol):
    """The part of a backend that preprocessing needs."""

    def as_tensor(self, array: Array) -> Any: ...

    def on_host(self) -> AbstractContextManager[object]: ...


@dataclass(frozen=True)
class Preprocessing:
    method: Callable[..., Any]
    tensors: Tensors
    randomness: Randomness


def preprocessing_of(model: Any, tensors: Tensors, randomness: Randomness) -> Preprocessing | None:
    method = getattr(model, "preprocess_samples", None)
    return Preprocessing(method, tensors, randomness) if callable(method) else None


class Preprocessor:
    """For the batches of the source `name`. `conformer` knows nothing of the model's inputs."""

    def __init__(self, preprocessing: Preprocessing, name: str, conformer: Conformer) -> None:
        self._method, self._tensors = preprocessing.method, preprocessing.tensors
        self._randomness = preprocessing.randomness
        self._name = name
        self._conformer = conformer

    def check(self, parts: Parts, all_data: bool = False) -> Batch:
        """The parts as fit() would pass them on, which is a data frame by its columns."""
        values = map_leaves(lambda x: x["columns"] if kind_of(x) == "frame" else x, parts.values)
        if all_data:
            values[0] = _joined_if_strings(*values[:2])
        return self._conformer.conform(replace(parts, values=values, bare=False), all_data)

    def arguments(self, batch: Batch) -> tuple[Any, ...]:
        """The tensors of a batch that `check` has passed."""
        with self._tensors.on_host():
            pairs = zip(batch.arrays, batch.types, strict=True)
            tensors = [self._tensors.as_tensor(_cast(array, type_.dtype)) for array, type_ in pairs]
        # As in a dataset, several inputs are a tuple. A task would stack a list into one.
        return tuple(pack(batch.structure, tensors))

    def apply(self, arguments: Sequence[Any], number: int) -> Routine[Any]:
        def call() -> Any:
            with self._tensors.on_host():
                return self._randomness.run(lambda: self._method(*arguments))

        try:
            return (yield Call(call, f"the model's {_NAME}"))
        except Exception as error:
            message = f"The model's {_NAME} failed at batch {number} of the {self._name} data."
            raise ModelError(message) from error


def _joined_if_strings(x: Any, y: Any = None) -> Any:
    """An R list of single strings is the rows of one array, as it is to a task's fit().

    But two strings are one pair, as two longer vectors are, unless `y` has two rows.
    """
    if not isinstance(x, list) or not x or not all(map(_is_one_string, x)):
        return x
    while kind_of(y) in ("python", "named", "factor"):
        y = y["codes" if kind_of(y) == "factor" else "value"]
    is_pair = len(x) == 2 and tuple(getattr(y, "shape", ()))[:1] != (2,)
    return x if is_pair else np.array([item[0] for item in x], object)


def _is_one_string(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.shape == (1,) and value.dtype.kind in "OSU"


def _cast(array: Array, dtype: str) -> Array:
    """A copy, since a tensor may outlive the call and must not hold R's memory."""
    keeps_type = dtype == "string" or array.dtype in (np.bool_, np.uint8)
    with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
        return np.array(array, None if keeps_type else dtype, order="C")
