"""Draws the batches of one pass, from any source, and joins small ones into bundles."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import replace

import numpy as np

from kerasfleet.arrays import bundles
from kerasfleet.arrays.values import PickedRows
from kerasfleet.batches.batch import Batch
from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming.trail import Trail
from kerasfleet.sources.stream import Stream


class Bundler:
    """A source's error is raised only after the batches before it have been handed out."""

    def __init__(self, stream: Stream, epoch: int, trail: Trail | None) -> None:
        self._stream = stream
        self._epoch = epoch
        self._trail = trail
        self._kept: deque[Batch | FleetError] = deque()  # drawn, but not handed out yet
        self._has_ended = False

    @property
    def kept_batches(self) -> int:
        return sum(kept.count for kept in self._kept if isinstance(kept, Batch))

    def take(self, step: int, most: int) -> Routine[Batch | None]:
        """The batches of up to `most` steps, from `step` on. None once the data has ended."""
        if self._trail is not None and self._trail.needs_single_batch(self._stream, step):
            most = 1
        if not self._stream.source.is_plain_data:
            most = min(most, bundles.most_to_hold(self._stream.drawn))
        deadline = time.monotonic() + bundles.DRAWING_SECONDS
        first = yield from self._next(step, most)
        if first is None or first.count > 1:  # Arrays are cut into bundles without a copy.
            return first
        if any(isinstance(array, PickedRows) for array in first.arrays):
            return first  # To join it with others would be to send its rows themselves.
        if (most := min(most, bundles.capacity(first.size))) == 1:
            return first
        rows, form, count = first.rows, first.form(), 0
        joined = [np.empty((most * rows, *array.shape[1:]), array.dtype) for array in first.arrays]
        batch: Batch | None = first
        while batch is not None:
            # The batch is copied before the next draw, which may fill the same memory again.
            for target, array in zip(joined, batch.arrays, strict=True):
                target[count * rows : (count + 1) * rows] = array
            count += 1
            if count == most or not (time.monotonic() < deadline or self._stream.source.waiting):
                break
            batch = yield from self._next_of_form(form, step + count, most - count)
        return replace(first, arrays=tuple(array[: count * rows] for array in joined), count=count)

    def put_back(self, batch: Batch | None) -> None:
        """Takes back the end of a bundle, for which other workers had no batches."""
        if batch is not None:
            self._kept.appendleft(batch)

    def _next_of_form(self, form: object, step: int, most: int) -> Routine[Batch | None]:
        try:
            batch = yield from self._next(step, most)
        except FleetError as error:
            self._kept.appendleft(error)
            return None
        if batch is not None and batch.form() == form:
            return batch
        self.put_back(batch)
        return None

    def _next(self, step: int, most: int) -> Routine[Batch | None]:
        if self._kept:
            if isinstance(kept := self._kept.popleft(), FleetError):
                raise kept
            self.put_back(kept.after(most))
            return kept.first(most)
        stream, epoch = self._stream, self._epoch
        batch = None if self._has_ended else (yield from stream.draw(epoch, step, most))
        self._has_ended = batch is None
        if self._trail is not None:
            yield from self._trail.note_draw(stream, epoch, step, batch is not None)
        return batch
