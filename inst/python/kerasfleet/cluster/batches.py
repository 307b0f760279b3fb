"""Keeps a worker in step with the others when its own data has ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.routines import Routine
from kerasfleet.sources.stream import Stream


class ClusterBatches:
    """`gather` offers a value to all workers, and returns what each has offered."""

    def __init__(self, gather: Callable[[Any], Routine[list[Any]]]) -> None:
        self._gather = gather
        self._spare_rows: dict[Stream, Batch] = {}

    def fill(self, stream: Stream, batch: Batch | None, must_know: bool) -> Routine[Batch | None]:
        """The batch, or else a spare row, which this worker runs without its counting.

        None means that no worker has a batch. Unless the caller `must_know` that now, it may
        get a spare row all the same, and learn it when the step is submitted.
        """
        if stream not in self._spare_rows:
            yield from self._share_a_row(stream, batch)
        if must_know and not any((yield from self._gather(batch is not None))):
            return None
        return batch or self._spare_rows.get(stream)

    def _share_a_row(self, stream: Stream, batch: Batch | None) -> Routine[None]:
        """A worker may have no batch at all, so it takes its spare row from another."""
        offer = None
        if batch is not None:
            row = batch.take(np.arange(1))
            offer = Signature(row.structure, row.types).to_json(), row.arrays, row.fallback
        offers = yield from self._gather(offer)
        if offer := offer or next(filter(None, offers), None):
            signature = Signature.from_json(offer[0])
            self._spare_rows[stream] = Batch(
                signature.structure, tuple(offer[1]), signature.types, fallback=tuple(offer[2])
            )
