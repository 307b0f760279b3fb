"""When a snapshot is due. No I/O, no clock."""

from __future__ import annotations

_FEED_BUDGET = 1 << 31
_SNAPSHOT_BYTES_PER_SECOND = 1 << 28  # about what bench/ finds, into memory that is new


def guess_snapshot_seconds(variable_bytes: int) -> float:
    """Stands for the cost of a snapshot until one has been taken."""
    return variable_bytes / _SNAPSHOT_BYTES_PER_SECOND


def snapshot_due(feed_bytes: int, commands: int, seconds: float, cost: float) -> bool:
    """Keeps the feed small and recent, while snapshots take under 5% of the time.

    The first three arguments count since the last snapshot, which took `cost` seconds.
    """
    worthwhile = feed_bytes >= 1 << 24 or commands >= 1000 or seconds >= 10
    return feed_bytes >= _FEED_BUDGET or (feed_bytes > 0 and worthwhile and seconds >= 40 * cost)
