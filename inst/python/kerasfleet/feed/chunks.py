"""The trainer's end of the feed: the batches that wait for one step, handed out in chunks.

A chunk is a row of consecutive batches that the trainer runs in one call, since for small
batches a call costs more than the step itself. It is one bundle, or else single batches that
have queued up.
"""

from __future__ import annotations

import threading
from collections import deque

from kerasfleet.feed.store import Blocks
from kerasfleet.protocol import RunStep
from kerasfleet.values import Array

_CHUNK_BYTES = 1 << 21
_CHUNK_BATCHES = 64


def split_rows(rows: int, replicas: int) -> list[tuple[int, int, int]]:
    """Each replica's (start, stop, rows). One that has none gets the first as a spare row."""
    base, extra = divmod(rows, replicas)
    parts, start = [], 0
    for replica in range(replicas):
        own = base + (replica < extra)
        parts.append((start, start + own, own) if own else (0, 1, 0))
        start += own
    return parts


class ChunkQueue:
    """One thread may `push` while another takes chunks ahead of the one that is being run."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._longest = 1
        self._waiting: deque[tuple[int, RunStep]] = deque()
        self._taken: deque[list[RunStep]] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def __len__(self) -> int:
        """The runs that are in no chunk yet."""
        return len(self._waiting)

    def push(self, position: int, run: RunStep) -> None:
        """Adds a batch; `position` counts all commands, to show which are consecutive."""
        with self._changed:
            self._waiting.append((position, run))
            self._changed.notify()

    def allow(self, batches: int) -> None:
        """Lets later chunks have up to so many batches."""
        self._longest = min(batches, _CHUNK_BATCHES)

    def take(self) -> list[RunStep]:
        """Waits for the next chunk, which is empty once the queue is closed."""
        with self._changed:
            while not self._waiting and not self._closed:
                self._changed.wait(1)
            if self._closed:
                return []
            position, first = self._waiting.popleft()
            runs = [first]
            longest = min(self._longest, _CHUNK_BYTES // max(first.ticket.size, 1))
            while self._waiting and len(runs) < longest:
                next_position, run = self._waiting[0]
                if next_position != position + len(runs) or not _can_follow(first, run):
                    break
                runs.append(self._waiting.popleft()[1])
            self._taken.append(runs)
            return runs

    def finish(self) -> list[RunStep]:
        """The oldest chunk that was taken, which has now been run or skipped."""
        return self._taken.popleft()

    def arrays(self, run: RunStep) -> list[Array]:
        """Views into the feed, which must not be written to: a restart may need them again."""
        return [self._blocks.view(run.ticket.block, cell) for cell in run.ticket.cells]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def _can_follow(first: RunStep, other: RunStep) -> bool:
    return (
        first.guard is None
        and first.batches == other.batches == 1
        and first.rows == other.rows
        and all(
            a.shape[1:] == b.shape[1:] and not (a.transposed or b.transposed or a.rows_of)
            for a, b in zip(first.ticket.cells, other.ticket.cells, strict=True)
        )
    )
