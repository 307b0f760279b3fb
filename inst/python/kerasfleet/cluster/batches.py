"""Fits a worker's batches to the others', also when its own data has ended."""

from __future__ import annotations

import numpy as np

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.batches.leaves import show_shape
from kerasfleet.cluster.data import Gather, check_first_batches
from kerasfleet.r_protocol.errors import BatchError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.stream import Stream


class ClusterBatches:
    def __init__(self, gather: Gather) -> None:
        self._gather = gather
        self._spare_rows: dict[Stream, Batch] = {}

    def begin(self, stream: Stream, epoch: int, step: int, limit: int | None) -> Routine[None]:
        """Call once a pass has begun. It is to run from `step` to before `limit`."""
        if stream not in self._spare_rows:
            yield from check_first_batches(stream, epoch, step, limit, self._gather)

    def fill(self, stream: Stream, batch: Batch | None, must_know: bool) -> Routine[Batch | None]:
        """The batch. A worker that has none gets a spare row, which adds nothing to the step.

        None means that no worker has a batch. Without `must_know`, the result may be a spare row
        even then, which saves a round.
        """
        if stream not in self._spare_rows:
            yield from self._share_a_row(stream, batch)
        if must_know and not any((yield from self._gather(batch is not None))):
            return None
        return batch or self._spare_rows.get(stream)

    def joined(self, batch: Batch, rows: int) -> Routine[Batch | None]:
        """Zeros in the shape of all workers' batches joined, or None if no worker has `rows`."""
        own = Signature(batch.structure, batch.types).to_json(), batch.shapes
        offers = [offer for offer in (yield from self._gather(own if rows else None)) if offer]
        if not offers:
            return None
        signatures = [Signature.from_json(text) for text, _ in offers]
        shapes = [[tuple(shape[1:]) for shape in theirs] for _, theirs in offers]
        for signature, theirs in zip(signatures, shapes, strict=True):
            if (signature.structure, theirs) != (signatures[0].structure, shapes[0]):
                first, other = (
                    ", ".join(show_shape((None, *s)) for s in x) for x in (shapes[0], theirs)
                )
                raise BatchError(
                    f"The workers' batches cannot be joined into one: the shapes are {first} on "
                    f"one worker, and {other} on another.",
                    "On JAX, pad the batches of one step to the same size on all workers.",
                )
        total = sum(theirs[0][0] for _, theirs in offers)
        # An R matrix may be integer on one worker and double on another.
        columns = zip(*(signature.types for signature in signatures), strict=True)
        types = tuple(max(column, key=lambda type_: "float" in type_.dtype) for column in columns)
        arrays = tuple(np.broadcast_to(np.uint8(0), (total, *shape)) for shape in shapes[0])
        return Batch(signatures[0].structure, arrays, types, fallback=batch.fallback)

    def _share_a_row(self, stream: Stream, batch: Batch | None) -> Routine[None]:
        """A worker may have no batch at all, so it takes its spare row from another."""
        offer = None
        if batch is not None:
            row = batch.take(np.arange(1)).made()
            offer = Signature(row.structure, row.types).to_json(), row.arrays, row.fallback
        offers = yield from self._gather(offer)
        if offer := offer or next(filter(None, offers), None):
            signature = Signature.from_json(offer[0])
            self._spare_rows[stream] = Batch(
                signature.structure, tuple(offer[1]), signature.types, fallback=tuple(offer[2])
            )
