"""Arrays that are in memory whole, cut into batches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kerasfleet.arrays import bundles
from kerasfleet.arrays.values import Array, PickedRows
from kerasfleet.batches.batch import Batch
from kerasfleet.checkpoint.record import Cursor
from kerasfleet.feed.reorder import in_column_order, in_row_order
from kerasfleet.feed.runs import split_rows
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.r_protocol.settings import Data
from kerasfleet.sources.indexed import Indexed
from kerasfleet.sources.reader import Drawn, Reader

_BATCH_SIZE = 32
_REORDERED_FROM = 1 << 20  # values; a smaller array stays in the processor's cache
_PICKED_FROM = 1 << 13  # values; a smaller array costs little to send to a far trainer again
_PIECE_VALUES, _PIECE_ROWS = 1 << 20, 32

Allocate = Callable[[tuple[int, ...], str, bool], Routine[Array | None]]
"""Makes an empty array of a shape and type, whose rows the trainer can pick. Or it declines.

The last argument says whether a trainer on this machine would gain by that.
"""


class AllRows:
    """The user's arrays as one batch."""

    def __init__(self, values: Sequence[Any], reader: Reader) -> None:
        self._values, self._reader = values, reader
        self._batch = reader.all_data(values)
        self._names = reader.names.copy()

    def batch(self) -> Batch:
        """The arrays are read again if a generator or a checkpoint has brought names since."""
        if self._names != self._reader.names:
            self._batch = self._reader.all_data(self._values)
            self._names = self._reader.names.copy()
        return self._batch


class Arrays(Indexed):
    """The user's arrays, or some of their rows.

    As under fit(), `steps` without a `batch_size` divides the rows into that many batches. A
    cluster has the batches that one machine would, and each worker takes its *share* of each.
    """

    unit = "rows"

    def __init__(
        self,
        all_rows: AllRows,
        data: Data,
        stride: int | None,
        reader: Reader,
        allocate: Allocate,
    ) -> None:
        super().__init__(data.shuffle, stride)
        self.all_rows = all_rows
        self.all_data = all_rows.batch()
        self._copies: dict[bool, Batch] = {}  # what passes read, by whether they shuffle
        self._size_given = data.batch_size
        self._steps = data.steps
        self._sharer, self._sharers = 0, 1
        self._reader = reader
        self.allocate = allocate
        self.is_plain_data = not reader.preprocesses
        self.may_see_model = reader.preprocesses
        self.keep_rows(range(self.all_data.rows))

    @property
    def size(self) -> int:
        return len(self._rows)

    def describe(self) -> str:
        return f"{self.size} rows in batches of {self.width}"

    def keep_rows(self, rows: range) -> None:
        self._rows = rows
        from_steps = self._steps and -(-len(rows) // self._steps)
        self.width = self._size_given or from_steps or _BATCH_SIZE
        self.length = -(-len(rows) // self.width)

    def divide(self, rank: int, workers: int) -> None:
        self._sharer, self._sharers = rank, workers

    def begin(self, epoch: int) -> Routine[None]:
        if (all_data := self.all_rows.batch()) is not self.all_data:
            self.all_data, self._copies = all_data, {}
        yield from ()

    @property
    def fixed_rows(self) -> int | None:
        is_fixed = not (self.size % self.width or self._reader.preprocesses)
        return (len(self._share(self.width)) or 1) if is_fixed else None

    def batch(self, place: Cursor, number: int, most: int) -> Routine[Drawn | None]:
        """None if the batch has too few rows for this worker to get any."""
        start, rows = place.offset, min(self.width, self.size - place.offset)
        if self._reader.preprocesses:  # Preprocessing may pad or mix rows, so it gets them all.
            return self._reader.from_rows(
                (yield from self._take(place, slice(start, start + rows)))
            )
        if not (share := self._share(rows)):
            return None
        count = min(most, (self.size - start) // rows, self._capacity(place) or most)
        if len(share) == rows:
            return (yield from self._take(place, slice(start, start + count * rows), count))
        places = np.add.outer(start + rows * np.arange(count), share).ravel()
        return (yield from self._take(place, places, count))

    def rows_of(self, epoch: int, step: int) -> Array:
        """The numbers, from 0, that a step's rows have in the user's arrays."""
        place = self.locate(epoch, step)
        order = self.order(self.size, place.epoch) if place.shuffled else np.arange(self.size)
        return self._rows.start + order[place.offset : place.offset + self.width]

    def share_of(self, processed: Batch) -> Batch | None:
        share = self._share(processed.rows)
        return processed.take(slice(share.start, share.stop)) if share else None

    def close(self) -> None:
        del self.all_rows, self.all_data, self._copies  # R's memory is freed on R's thread.

    def _share(self, rows: int) -> range:
        start, _, own = split_rows(rows, self._sharers)[self._sharer]
        return range(start, start + own)

    def _capacity(self, place: Cursor) -> int | None:
        """None if the trainer picks the rows, since only their numbers are then copied."""
        arrays = self._copies.get(place.shuffled, self.all_data).arrays
        if any(isinstance(array, PickedRows) for array in arrays):
            return None
        row = sum(math.prod(array.shape[1:]) for array in self.all_data.arrays)
        return bundles.capacity(self.width * row)

    def _take(self, place: Cursor, places: slice | Array, count: int = 1) -> Routine[Batch]:
        """The rows at these `places` of the pass that `place` is in."""
        if place.shuffled not in self._copies:
            self._copies[place.shuffled] = yield from self._copy(place.shuffled)
        first, data = self._rows.start, self._copies[place.shuffled]
        if place.shuffled:
            return data.take(first + self.order(self.size, place.epoch)[places], count)
        if isinstance(places, slice):
            return data.take(slice(first + places.start, first + places.stop), count)
        return data.take(first + places, count)

    def _copy(self, shuffled: bool) -> Routine[Batch]:
        """The data, with those arrays in the feed whose rows the trainer is to pick.

        In R's column order, each value of a row that is picked at random misses the cache. So a
        large array that is `shuffled` is copied into row order in any case, as fit() does with all.
        """
        arrays: list[Any] = list(self.all_data.arrays)
        for i, array in enumerate(arrays):
            if not isinstance(array, np.ndarray) or array.dtype == object:
                continue
            is_slow = shuffled and array.size >= _REORDERED_FROM and in_column_order(array)
            if not (is_slow or (self.is_plain_data and array.size >= _PICKED_FROM)):
                continue
            is_cast = array.dtype == np.float64 and self.all_data.types[i].dtype == "float32"
            dtype = "float32" if is_cast else array.dtype.name
            if (shared := (yield from self.allocate(array.shape, dtype, is_slow))) is not None:
                yield from _copy_by_rows(array, shared)
                arrays[i] = PickedRows(shared, np.arange(len(array)))
            elif is_slow:
                with contextlib.suppress(MemoryError):  # The array itself serves too, more slowly.
                    arrays[i] = yield from _copy_by_rows(array, np.empty(array.shape, dtype))
        return replace(self.all_data, arrays=tuple(arrays))


def _copy_by_rows(array: Array, copy: Array) -> Routine[Array]:
    rows = max(_PIECE_ROWS, _PIECE_VALUES * len(array) // array.size)
    for start in range(0, len(array), rows):
        with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
            piece = np.array(array[start : start + rows], copy.dtype, order="K")
        copy[start : start + rows] = in_row_order(piece) if in_column_order(piece) else piece
        yield Wait()
    return copy
