"""Sources whose batches are numbered, so that a resumed fit gets exactly the same ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from kerasfleet.batches.batch import Batch
from kerasfleet.errors import BatchError
from kerasfleet.routines import Call, Draw, Routine
from kerasfleet.sources.reader import Reader
from kerasfleet.sources.stream import Source
from kerasfleet.values import Array

_BATCH_SIZE = 32


class Indexed(Source):
    rewinds = True
    divisible = True

    def __init__(self, shuffle: bool) -> None:
        self.epoch = 0
        self._shuffle = shuffle
        self._order: tuple[int, Array] | None = None

    def draw(self, epoch: int, step: int, number: int) -> Routine[Batch | None]:
        index, pass_epoch = self.locate(epoch, step)
        if self.length is not None and index >= self.length:
            return None
        self.epoch = epoch
        return (yield from self.batch(index, pass_epoch, number))

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        """This worker's batch for a step, and the epoch in which its pass over the data began."""
        per_epoch, part = (self.stride or 0) * self.workers, 0
        if per_epoch:
            part = epoch - self.first_epoch
            part = part % -(-self.length // per_epoch) if self.length else part
        return part * per_epoch + self.taken(epoch, step) + self.rank, epoch - part

    def batch(self, index: int, epoch: int, number: int) -> Routine[Batch]:
        raise NotImplementedError

    def order(self, size: int, epoch: int) -> Array:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(size)
        return self._order[1]


class Arrays(Indexed):
    """Views of the `rows` of the user's arrays. Only one batch at a time is copied.

    As under fit(), `steps` without a `batch_size` divides the rows into that many batches.
    """

    def __init__(
        self,
        whole: Batch,
        rows: range,
        batch_size: int | None,
        steps: int | None,
        shuffle: bool,
        reader: Reader,
    ) -> None:
        super().__init__(shuffle)
        self.whole = whole
        self._size_given = batch_size
        self._steps = steps
        self._reader = reader
        self.hold(rows)

    def describe(self) -> str:
        return f"{len(self._rows)} rows in batches of {self._batch_size}"

    def hold(self, rows: range) -> None:
        self._rows = rows
        from_steps = self._steps and -(-len(rows) // (self._steps * self.workers))
        self._batch_size = self._size_given or from_steps or _BATCH_SIZE
        self.length = -(-len(rows) // self._batch_size)

    def divide(self, rank: int, workers: int) -> None:
        super().divide(rank, workers)
        self.hold(self._rows)

    def batch(self, index: int, epoch: int, number: int) -> Routine[Batch]:
        places = slice(index * self._batch_size, (index + 1) * self._batch_size)
        if self._shuffle:
            rows = self.whole.take(self._rows.start + self.order(len(self._rows), epoch)[places])
        else:
            rows = self.whole.take(slice(self._rows[places].start, self._rows[places].stop))
        return (yield from self._reader.from_rows(rows, number))

    def close(self) -> None:
        del self.whole  # R's memory is let go here, on R's thread.


class RIndexed(Indexed):
    """batch_source()."""

    length: int

    def __init__(self, source: str, length: int, steps: int | None, reader: Reader) -> None:
        super().__init__(shuffle=False)
        self.length = length
        self._steps = steps
        self._source = source
        self._reader = reader

    def describe(self) -> str:
        return f"a batch_source() of {self.length}"

    def batch(self, index: int, epoch: int, number: int) -> Routine[Batch]:
        last = self.length
        if self._steps:
            last = min(last, self.locate(self.epoch, self._steps - 1)[0] + 1)
        place = index + 1, epoch + 1, self.seed, self.workers, last
        raw = yield Draw(self._source, self._reader.name, number, *place)
        if raw is None:
            raise BatchError(
                f"`fn({index + 1}, {epoch + 1})` returned NULL.",
                "The function of a batch_source() must return a batch for every `i` up to `n`.",
            )
        return (yield from self._reader.from_r(raw, number))


class KerasDataset(Indexed):
    """A PyDataset. Its own workers are not used: they would call R from other threads."""

    rewinds = divisible = False  # It may shuffle itself between epochs.

    def __init__(self, dataset: Any, shuffle: bool, reader: Reader) -> None:
        try:
            self.length = dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)
        except NotImplementedError:
            self.length = None
        super().__init__(shuffle and self.length is not None)
        self._dataset = dataset
        self._reader = reader
        self._name = f"the {reader.name} dataset"

    def begin(self, epoch: int) -> Routine[None]:
        if hasattr(self._dataset, "on_epoch_begin"):
            yield Call(self._dataset.on_epoch_begin, self._name)

    def batch(self, index: int, epoch: int, number: int) -> Routine[Batch]:
        if self._shuffle and self.length:
            index = int(self.order(self.length, epoch)[index])
        raw = yield Call(lambda: self._dataset[index], self._name)
        return (yield from self._reader.from_python(raw, number))

    def end(self) -> Routine[None]:
        yield Call(self._dataset.on_epoch_end, self._name)
