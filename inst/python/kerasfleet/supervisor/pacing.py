"""How far the session runs ahead of the trainer, and when a snapshot is due. No I/O, no clock."""

from __future__ import annotations

from dataclasses import dataclass

_PREFETCH_SECONDS = 0.1
_PREFETCH_BYTES = 1 << 26
_FEWEST_AHEAD, _MOST_AHEAD = 4, 1024
_BUNDLE_SECONDS = 0.03  # the longest that a bundle should delay a halt


def batches_ahead(step_seconds: float, batch_bytes: int) -> int:
    """How many batches may wait for the trainer. `step_seconds` is 0 until it is known."""
    by_time = _PREFETCH_SECONDS / (step_seconds or 1)
    return int(max(_FEWEST_AHEAD, min(_MOST_AHEAD, by_time, _PREFETCH_BYTES / batch_bytes)))


def batches_at_once(step_seconds: float, ahead: int) -> int:
    """How many a bundle may have, so that several bundles fit among the batches `ahead`."""
    return int(max(1, min(ahead // _FEWEST_AHEAD, _BUNDLE_SECONDS / (step_seconds or 1))))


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
