"""Sources whose batches are numbered, so that a resumed fit gets exactly the same ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.checkpoint.record import Cursor, Position, Stage
from kerasfleet.r_protocol.errors import BatchError, DrawError
from kerasfleet.r_protocol.requests import Call, Draw, FromR
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.r_protocol.settings import Data
from kerasfleet.sources.reader import Drawn, Reader
from kerasfleet.sources.stream import MarksOf, Source, token_of


def _ahead(place: Cursor, units: int) -> Cursor:
    return replace(place, offset=place.offset + units)


def _parts(units: int, each: int) -> int:
    """How many parts it takes to hold the units."""
    return max(0, -(-units // each))


def shuffled(size: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Indexed(Source):
    """Places in the data are counted in `unit`s, of which a batch takes `width`."""

    rewinds = is_indexed = True
    divisible = True
    unit, width = "batches", 1

    def __init__(self, shuffle: bool, stride: int | None) -> None:
        self.stride = stride
        self.epoch = 0
        self._shuffle = shuffle
        self._order: tuple[int, Array] | None = None

    @property
    def size(self) -> int | None:
        """The units in one pass, if known."""
        return self.length

    def draw(self, epoch: int, step: int, number: int, most: int = 1) -> Routine[Drawn | None]:
        place = self.locate(epoch, step)
        if self.size is not None and place.offset >= self.size:
            return None
        self.epoch = epoch
        return (yield from self.batch(place, number, most))

    def locate(self, epoch: int, step: int) -> Cursor:
        """Where this worker's batch for a step begins."""
        return _ahead(self.cursor(epoch, step), self.rank * self.width)

    def cursor(self, epoch: int, step: int) -> Cursor:
        start, place = self._start()
        per_step = self.width * self.workers
        if epoch == start.epoch:
            return _ahead(place, (step - start.step) * per_step)
        if not self.stride:
            return Cursor(self.unit, step * per_step, epoch, self._shuffle)
        # Each epoch goes on from where the last one ended, until the pass is over.
        steps = self.steps_in(start.epoch) or self.stride
        place = _ahead(place, max(0, steps - start.step) * per_step)
        per_epoch, between = self.stride * per_step, epoch - start.epoch - 1
        if self.size and between >= (left := _parts(self.size - place.offset, per_epoch)):
            between = (between - left) % _parts(self.size, per_epoch)
            place = Cursor(self.unit, 0, epoch - between, self._shuffle)
        return _ahead(place, between * per_epoch + step * per_step)

    def steps_in(self, epoch: int) -> int | None:
        """An epoch that is a whole pass ends with the data, however many steps that takes."""
        (start, place), per_step = self._start(), self.width * self.workers
        if epoch != start.epoch or not place.offset or self.size is None:
            return None
        if self.stride and self.stride * per_step < self.size:
            return None
        return start.step + _parts(self.size - place.offset, per_step)

    def _start(self) -> tuple[Position, Cursor]:
        """Where this run takes its first step."""
        start = self.resumed or Position(self.first_epoch)
        if start.stage is Stage.VALIDATING:
            start = Position(start.epoch + 1, cursor=start.cursor)
        place = start.cursor
        if place is None or place.unit != self.unit:  # Assume that the batching was the same.
            per_epoch = (self.stride or 0) * self.workers
            part = start.epoch - self.first_epoch if per_epoch else 0
            part = part % _parts(self.length, per_epoch) if part and self.length else part
            offset = (part * per_epoch + start.batches) * self.width
            place = Cursor(self.unit, offset, start.epoch - part, self._shuffle)
        ended = self.size is not None and place.offset >= self.size
        if not start.step and (ended or not place.offset):
            place = Cursor(self.unit, 0, start.epoch, self._shuffle)
        return start, place

    def batch(self, place: Cursor, number: int, most: int) -> Routine[Drawn | None]:
        raise NotImplementedError

    def order(self, size: int, epoch: int) -> Array:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, shuffled(size, self.seed, epoch)
        return self._order[1]


class RIndexed(Indexed):
    """batch_source()."""

    length: int

    def __init__(self, source: str, data: Data, stride: int | None, reader: Reader) -> None:
        super().__init__(False, stride)
        self.length = data.length
        self.may_see_model = reader.preprocesses or not data.in_loaders
        self._is_reordered = data.is_reordered and reader.name == "training"
        self._steps = data.steps
        self._source = source
        self._reader = reader
        self._drawn = FromR()

    @property
    def waiting(self) -> int:
        return self._drawn.batches

    def describe(self) -> str:
        return f"a batch_source() of {self.length}"

    def marks(self, marks_of: MarksOf) -> list[str]:
        return list(marks_of(self._source) or ())

    def close(self) -> None:
        self._drawn.clear()  # R's memory is let go here, on R's thread.

    def sample(self, index: int, epoch: int, seed: int) -> Routine[Drawn | None]:
        """A batch that no step is to train on, or None if it cannot be had. Counts are from 0."""
        drawn, spec = FromR(), (index + 1, epoch + 1, seed, 1, index + 1)
        yield Draw(drawn, self._source, self._reader.name, 1, 1, *spec)
        try:
            return None if (raw := drawn.take()) is None else self._reader.from_r(raw)
        except (BatchError, DrawError):  # The draw for its step will say what is wrong.
            return None

    def batch(self, place: Cursor, number: int, most: int) -> Routine[Drawn]:
        index, epoch, last = place.offset, place.epoch, self.length
        if not self._drawn:
            if self._steps and not self.steps_in(self.epoch):
                last = min(last, self.locate(self.epoch, self._steps - 1).offset + 1)
            count = min(most, _parts(last - index, self.workers))
            spec = index + 1, epoch + 1, self.seed, self.workers, last
            yield Draw(self._drawn, self._source, self._reader.name, number, count, *spec)
        if (raw := self._drawn.take()) is None:
            raise BatchError(
                f"`fn({'i' if self._is_reordered else index + 1}, {epoch + 1})` returned NULL.",
                "The function of a batch_source() must return a batch for every `i` up to `n`.",
            )
        return self._reader.from_r(raw)


class KerasDataset(Indexed):
    """A PyDataset. Its own workers are not used: they would call R from other threads."""

    rewinds = divisible = False  # A PyDataset may shuffle itself between epochs.

    def __init__(self, dataset: Any, shuffle: bool, stride: int | None, reader: Reader) -> None:
        try:
            self.length = dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)
        except NotImplementedError:
            self.length = None
        super().__init__(shuffle and self.length is not None, stride)
        self._dataset = dataset
        self._reader = reader
        self._name = f"the {reader.name} dataset"

    def marks(self, marks_of: MarksOf) -> list[str]:
        return token_of(self._dataset)

    def begin(self, epoch: int) -> Routine[None]:
        if hasattr(self._dataset, "on_epoch_begin"):
            yield Call(self._dataset.on_epoch_begin, self._name)

    def batch(self, place: Cursor, number: int, most: int) -> Routine[Drawn]:
        index = place.offset
        if place.shuffled and self.length:
            index = int(self.order(self.length, place.epoch)[index])
        raw = yield Call(lambda: self._dataset[index], self._name)
        return self._reader.from_python(raw)

    def end(self) -> Routine[None]:
        yield Call(self._dataset.on_epoch_end, self._name)
