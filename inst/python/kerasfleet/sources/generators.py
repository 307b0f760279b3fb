"""Sources that yield what comes next, and nothing else."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from kerasfleet.batches.batch import Batch
from kerasfleet.requests import Call, Draw, DrawSeveral
from kerasfleet.routines import Routine
from kerasfleet.sources.reader import Drawn, Reader
from kerasfleet.sources.stream import Source


class RGenerator(Source):
    """`ahead` holds batches that were drawn from the generator before this run."""

    restarts = False

    def __init__(self, source: str, reader: Reader, ahead: deque[Any] | None = None) -> None:
        self._source = source
        self._reader = reader
        self._ahead = ahead
        self._waiting: deque[Any] = deque()  # drawn together, and not yet returned

    @property
    def waiting(self) -> int:
        return sum(raw is not None for raw in self._waiting)

    def close(self) -> None:
        self._waiting.clear()  # R's memory is let go here, on R's thread.

    def draw_bundle(self, epoch: int, step: int, number: int, most: int) -> Routine[Drawn | None]:
        waiting, reader = self._waiting, self._reader
        if most > 1 and not waiting and self._ahead is None and not reader.preprocesses:
            yield DrawSeveral(self._source, reader.name, number, most, waiting)
        first = yield from self.draw(epoch, step, number)
        if isinstance(first, Batch) and waiting:
            return reader.bundle_from_r(first, waiting, most)
        return first

    def draw(self, epoch: int, step: int, number: int) -> Routine[Drawn | None]:
        if drawn := self._ahead or self._waiting:
            raw = drawn.popleft()
        else:
            raw = yield Draw(self._source, self._reader.name, number, may_fail=self.may_fail)
        return None if raw is None else self._reader.from_r(raw)


class PythonIterator(Source):
    restarts = False

    def __init__(self, iterator: Iterator[Any], reader: Reader) -> None:
        self._iterator = iterator
        self._reader = reader

    def draw(self, epoch: int, step: int, number: int) -> Routine[Drawn | None]:
        raw = yield Call(lambda: next(self._iterator, None), f"the {self._reader.name} iterator")
        return None if raw is None else self._reader.from_python(raw)
