"""When a snapshot is due. No I/O, no clock."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Backlog:
    """What has gathered since the last snapshot, and what that snapshot cost."""

    bytes: int
    batches: int
    seconds: float
    snapshot_seconds: float


_FEED_BUDGET = 1 << 31
_SNAPSHOT_BYTES_PER_SECOND = 1 << 28  # about what bench/ finds, into memory that is new


def guess_snapshot_seconds(variable_bytes: int) -> float:
    """Stands for the cost of a snapshot until one has been taken."""
    return variable_bytes / _SNAPSHOT_BYTES_PER_SECOND


def snapshot_due(backlog: Backlog) -> bool:
    """Keeps the feed small and recent, while snapshots take under 5% of the time."""
    if backlog.bytes >= _FEED_BUDGET:
        return True
    worthwhile = backlog.bytes >= 1 << 24 or backlog.batches >= 1000 or backlog.seconds >= 10
    return worthwhile and backlog.seconds >= 40 * backlog.snapshot_seconds
