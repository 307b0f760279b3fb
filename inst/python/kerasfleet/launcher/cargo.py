"""Takes a batch out of the feed for a far trainer. No row of a lasting array is sent twice."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.feed.store import Feed
from kerasfleet.wire.protocol import Cell, Parcel, Rows, RunStep, Ticket


class Cargo:
    """One serves one trainer for one call. Rows travel with the first batch that needs them.

    So the steps begin at once, and a new trainer is sent no more than its replay needs.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._is_sent: dict[Ticket, Array] = {}  # for each row of each lasting array

    def messages_for(self, run: RunStep) -> list[Rows | RunStep]:
        """All arrays are copies, since the feed's memory is used again."""
        messages: list[Rows | RunStep] = []
        arrays: dict[Cell, Array] = {}
        numbers = np.zeros(0)
        for index, cell in enumerate(run.ticket.cells):
            if cell.rows_of is None:
                arrays[cell] = np.array(self._feed.view(run.ticket, index), order="K")
                continue
            # A batch's arrays mostly pick the same rows, and a pickle has one object only once.
            if not np.array_equal(picked := self._feed.rows_picked(run.ticket, index), numbers):
                numbers = picked.astype(np.min_scalar_type(picked.max()))
            arrays[cell.row_numbers()] = numbers
            messages += self._new_rows(cell.rows_of, numbers)
        return [*messages, replace(run, ticket=replace(run.ticket, block=Parcel(arrays)))]

    def _new_rows(self, ticket: Ticket, numbers: Array) -> list[Rows]:
        if ticket not in self._is_sent:
            self._is_sent[ticket] = np.zeros(ticket.cells[0].shape[0], bool)
        new = np.unique(numbers[~self._is_sent[ticket][numbers]])
        self._is_sent[ticket][new] = True
        return [Rows(ticket, new, self._feed.view(ticket, 0)[new])] if new.size else []
