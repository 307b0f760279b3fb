"""A row for a worker whose data has ended to run, at weight 0, while the others go on."""

from __future__ import annotations

import numpy as np

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.routines import Routine
from kerasfleet.session.engine import Engine
from kerasfleet.sources.stream import Stream


class Lender:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rows: dict[Stream, Batch] = {}

    def fill(self, stream: Stream, batch: Batch | None) -> Routine[Batch | None]:
        """The batch, or else a spare row. None if no worker has ever had a batch."""
        if self._engine.team.size == 1:
            return batch
        if stream not in self._rows:
            # A worker may have no batch at all, so the first step shares a row with everyone.
            offer = None
            if batch is not None:
                row = batch.take(np.arange(1))
                offer = Signature(row.structure, row.types).to_json(), row.arrays, row.fallback
            offers = yield from self._engine.gather(offer)
            if offer := offer or next(filter(None, offers), None):
                signature = Signature.from_json(offer[0])
                self._rows[stream] = Batch(
                    signature.structure, tuple(offer[1]), signature.types, fallback=tuple(offer[2])
                )
        return batch or self._rows.get(stream)
