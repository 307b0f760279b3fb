"""The trainer's end of the feed: the runs that wait for one step, and their arrays."""

from __future__ import annotations

import queue

from kerasfleet.arrays.values import Array
from kerasfleet.feed.store import Blocks
from kerasfleet.wire.protocol import Cell, RunStep, Ticket


def split_rows(rows: int, replicas: int) -> list[tuple[int, int, int]]:
    """Each replica's (start, stop, rows). One that has none gets the first as a spare row."""
    base, extra = divmod(rows, replicas)
    parts, start = [], 0
    for replica in range(replicas):
        own = base + (replica < extra)
        parts.append((start, start + own, own) if own else (0, 1, 0))
        start += own
    return parts


class RunQueue(queue.SimpleQueue[RunStep | None]):
    """The backend prefetches a step's batches from here. None means that no more will come."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks

    def view(self, ticket: Ticket, cell: Cell) -> Array:
        """A view into the feed, which must not be written to: a restart may need it again."""
        return self._blocks.view(ticket.block, cell)

    def is_whole(self, ticket: Ticket) -> bool:
        return self._blocks.is_whole(ticket)

    def close(self) -> None:
        self.put(None)
