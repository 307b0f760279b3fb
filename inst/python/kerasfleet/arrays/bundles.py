"""How many batches travel, and are run, as one bundle. No I/O, no clock.

To hand a small batch to the trainer costs more than its step. So the session joins small batches
into bundles (`jobs/bundler.py`), and the trainer runs each bundle in one call. The size of a batch
is the number of its values.
"""

from __future__ import annotations

import math

SMALL_BATCH = 1 << 15  # From this size on, copying a batch costs more than a bundle saves.
DRAWING_SECONDS = 0.2  # After so long, a slow source's bundle is sent with what it has.
_RUNNING_SECONDS = 0.025  # the longest that a bundle should delay a halt
_FAR_RUNNING_SECONDS = 0.1  # the same behind a slow link, where each message costs more
_MOST_BATCHES = 256
_MOST_VALUES = 1 << 22
_BUNDLES_AHEAD = 4
_DELAYS_AHEAD = 3  # so many round trips of steps, since a busy link takes longer than an idle one
_MOST_ON_THE_WAY = 64  # bundles
_HELD_PART = 16


def room(
    step_seconds: float, batch_size: int, prefetch: int | None, backlog: int, delay: float = 0
) -> int:
    """How many batches the next bundle may have. It is 0 while the trainer has enough.

    `step_seconds` is 0 until it is known. The trainer has yet to answer for `backlog` batches,
    and `prefetch` is the user's limit on that number. `delay` is a link's round trip.
    """
    seconds = max(_RUNNING_SECONDS, min(_DELAYS_AHEAD * delay, _FAR_RUNNING_SECONDS))
    by_time = int(seconds / step_seconds) if step_seconds else 1
    count = max(1, min(by_time, _MOST_BATCHES, _MOST_VALUES // max(1, batch_size)))
    on_the_way = math.ceil(_DELAYS_AHEAD * delay / step_seconds) if step_seconds else 0
    ahead = prefetch or _BUNDLES_AHEAD * count + min(on_the_way, _MOST_ON_THE_WAY * count)
    count = max(1, min(count, ahead // _BUNDLES_AHEAD))
    return count if backlog + count <= ahead else 0


def most_to_hold(drawn: int) -> int:
    """How many batches may be held back for a bundle, once a source has made so many.

    An interrupt during the next draw leaves them untrained, so they are a small part of the work.
    """
    return max(1, drawn // _HELD_PART)


def capacity(batch_size: int) -> int:
    """How many batches may be copied into one array. It does not depend on timing."""
    if batch_size >= SMALL_BATCH:
        return 1
    return min(_MOST_BATCHES, 16 * SMALL_BATCH // max(1, batch_size))
