"""Sources that yield what comes next, and nothing else."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from kerasfleet.batches.batch import Batch
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.leaves import is_nested, kind_of
from kerasfleet.batches.matching import split_parts
from kerasfleet.routines import Call, Draw, Routine
from kerasfleet.sources.stream import Source


class Reader:
    """Turns what a source yielded into a batch."""

    def __init__(self, name: str, conformer: Conformer, predicting: bool) -> None:
        self.name = name
        self.conformer = conformer
        self._predicting = predicting

    def from_r(self, raw: Any) -> Batch:
        if self._predicting and not is_nested(raw) and kind_of(raw) != "list":
            return self.conformer.conform([raw], bare=True)
        if self._predicting and self.conformer.names_inputs(raw):
            return self.conformer.conform([raw], bare=True)
        return self._from_parts(split_parts(raw, self.conformer.layout.custom_step))

    def from_python(self, raw: Any) -> Batch:
        """As Keras reads it: anything but a tuple or list is `x` alone."""
        if isinstance(raw, tuple | list):
            return self._from_parts(split_parts(raw, self.conformer.layout.custom_step))
        named_parts = isinstance(raw, dict) and {"x", "y"} <= {name.lower() for name in raw}
        if (
            named_parts
            and not self.conformer.layout.custom_step
            and not self.conformer.names_inputs(raw)
        ):
            return self.from_r(raw)
        return self.conformer.conform([raw], bare=True)

    def _from_parts(self, parts: list[Any]) -> Batch:
        only_x = self._predicting and not self.conformer.layout.custom_step
        return self.conformer.conform(parts[:1] if only_x else parts)


class RGenerator(Source):
    """`ahead` holds batches that were drawn from the generator before this run."""

    restarts = False

    def __init__(self, source: str, reader: Reader, ahead: deque[Any] | None = None) -> None:
        self._source = source
        self._reader = reader
        self._ahead = ahead

    def draw(self, epoch: int, step: int, number: int) -> Routine[Batch | None]:
        if self._ahead:
            raw = self._ahead.popleft()
        else:
            raw = yield Draw(self._source, self._reader.name, number)
        return None if raw is None else self._reader.from_r(raw)


class PythonIterator(Source):
    restarts = False

    def __init__(self, iterator: Iterator[Any], reader: Reader) -> None:
        self._iterator = iterator
        self._reader = reader

    def draw(self, epoch: int, step: int, number: int) -> Routine[Batch | None]:
        raw = yield Call(lambda: next(self._iterator, None), f"the {self._reader.name} iterator")
        return None if raw is None else self._reader.from_python(raw)
