"""When a snapshot is due. No I/O, no clock.

A snapshot *costs* the time for which it stops the steps, or else keeps the session from them.
"""

from __future__ import annotations

_BYTES_PER_SECOND = 1 << 28  # about what bench/ finds, into memory that is new
_PACE = 40  # so that snapshots take a few hundredths of a fit's time


def guess_snapshot_seconds(variable_bytes: int) -> float:
    """Stands for the cost of a snapshot until one has been taken."""
    return variable_bytes / _BYTES_PER_SECOND


def is_affordable(seconds: float, cost: float) -> bool:
    """Whether the `seconds` since the last snapshot make up for the `cost` of another."""
    return seconds >= _PACE * cost


def snapshot_due(feed_bytes: int, commands: int, seconds: float, cost: float) -> bool:
    """Keeps the feed small and recent. The first three arguments count since the last snapshot."""
    worthwhile = feed_bytes >= 1 << 24 or commands >= 1000 or seconds >= 10
    return feed_bytes > 0 and worthwhile and is_affordable(seconds, cost)
