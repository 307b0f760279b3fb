"""Sources that yield what comes next, and nothing else."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from kerasfleet.r_protocol.requests import Call, Draw, FromR
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.reader import Drawn, Reader
from kerasfleet.sources.stream import MarksOf, Source, token_of


class RGenerator(Source):
    """`ahead` holds batches that were drawn from the generator before this run."""

    restarts = False

    def __init__(self, source: str, reader: Reader, ahead: deque[Any] | None = None) -> None:
        self._source = source
        self._reader = reader
        self._ahead = ahead
        self._drawn = FromR()

    @property
    def waiting(self) -> int:
        return self._drawn.batches

    def marks(self, marks_of: MarksOf) -> list[str]:
        return list(marks_of(self._source) or ())

    def close(self) -> None:
        self._drawn.clear()  # R's memory is let go here, on R's thread.

    def draw(self, epoch: int, step: int, number: int, most: int = 1) -> Routine[Drawn | None]:
        if not (self._ahead or self._drawn):
            yield Draw(self._drawn, self._source, self._reader.name, number, most)
        raw = self._ahead.popleft() if self._ahead else self._drawn.take()
        return None if raw is None else self._reader.from_r(raw)


class PythonIterator(Source):
    restarts = False

    def __init__(self, iterator: Iterator[Any], reader: Reader) -> None:
        self._iterator = iterator
        self._reader = reader

    def marks(self, marks_of: MarksOf) -> list[str]:
        return token_of(self._iterator)

    def draw(self, epoch: int, step: int, number: int, most: int = 1) -> Routine[Drawn | None]:
        raw = yield Call(lambda: next(self._iterator, None), f"the {self._reader.name} iterator")
        return None if raw is None else self._reader.from_python(raw)
