"""Asks for snapshots. Once every worker has a snapshot, a new trainer would start from it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasfleet.cluster.team import Team
from kerasfleet.engine.divergences import Divergences
from kerasfleet.feed.store import Feed
from kerasfleet.protocol import Read, Reading, Spoilt
from kerasfleet.supervisor.pacing import guess_snapshot_seconds, is_affordable, snapshot_due
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.values import Role

_LARGE_BYTES = 1 << 28  # A larger snapshot is not held beside the model until the pass ends.
_SMALL_BYTES = 1 << 24  # A smaller snapshot is never too costly, unless it crosses a link.


class Snapshots:
    """Weights that are not finite never become a snapshot. `divergences` acts on them instead."""

    def __init__(
        self,
        supervisor: Supervisor,
        feed: Feed,
        team: Team,
        roles: Mapping[str, Role],
        divergences: Divergences,
    ) -> None:
        self._divergences = divergences
        self._rounds = 0
        self.pending: list[Entry] = []
        self.latest = Reading({}, None, ())  # the outputs of the last step in the snapshot
        self.holds_large_copy = False  # whether a large snapshot is not in the model yet
        self.count = 0  # how many snapshots have been committed
        self._expected_bytes = 0
        self.deadline = float("inf")  # from when on a step is to be followed by a snapshot
        self._supervisor = supervisor
        self._feed = feed
        self._team = team
        self._roles = roles
        self._offered = False
        self._committed_at = time.monotonic()

    def expect(self, variable_bytes: int) -> None:
        """Notes the size of the variables that a step changes."""
        self._expected_bytes = max(self._expected_bytes, variable_bytes)

    @property
    def cost(self) -> float:
        size = self._expected_bytes
        return self._supervisor.snapshot_seconds or (guess_snapshot_seconds(size) if size else 0)

    def is_costly(self) -> bool:
        """Whether a snapshot now would take more than its share of the time since the last."""
        seconds = time.monotonic() - self._committed_at
        can_be = self._expected_bytes >= _SMALL_BYTES or self._supervisor.launcher is not None
        return can_be and not is_affordable(seconds, self.cost)

    def due(self) -> bool:
        if self.pending:
            return False
        now, feed, entries = time.monotonic(), self._feed, len(self._supervisor.log.entries)
        if now >= self.deadline or self._supervisor.is_spoilt or feed.is_full(self._expected_bytes):
            return True
        return snapshot_due(feed.held_bytes, entries, now - self._committed_at, self.cost)

    def request(self, read: Read) -> None:
        self.pending.append(self._supervisor.submit(read))

    def collect(self) -> None:
        """Offers the other workers this worker's part of the next snapshot, once it is in."""
        while self.pending and self.pending[0].done and not self._offered:
            reading, spoilt = self.pending[0].result, self.pending[0].spoilt
            assert isinstance(reading, Reading)
            if spoilt and not self._supervisor.is_idle:
                return
            own = {k: v for k, v in reading.values.items() if self._roles[k] is not Role.SHARED}
            self._offered = True
            offer = own, reading.outputs, [(spoilt.step, spoilt.only_loss)] if spoilt else []
            self._team.offer(offer, self._decide, f"snapshot {self._rounds}")

    def retake(self) -> None:
        """Asks a new trainer again, since its results may differ from the old one's."""
        self._offered = False
        for read in self.pending:
            read.done, read.result = False, None

    def abandon(self) -> None:
        """Drops the requests at a cluster's ending, when some workers may not have made them."""
        self._offered = False
        self.pending.clear()

    def _decide(self, offers: list[Any]) -> None:
        parts, outputs, bad_steps = zip(*offers, strict=True)
        self._offered, self._rounds = False, self._rounds + 1
        # The workers have the same weights, but each has its own part of the loss.
        found = [Spoilt(*each) for its in bad_steps for each in its]
        found.sort(key=lambda spoilt: (spoilt.only_loss, spoilt.step is None, spoilt.step))
        if not found:
            self._commit(parts, outputs)
        elif read := self._divergences.rewind(found[0]):
            self.pending.insert(0, read)

    def _commit(self, parts: Sequence[Any], outputs: Sequence[Any]) -> None:
        read = self.pending.pop(0)
        assert isinstance(read.result, Reading)
        of_all_workers = {k: tuple(c for part in parts for c in part[k]) for k in parts[0]}
        self._supervisor.log.commit(read, of_all_workers)
        if read.result.step is not None:
            sums = (np.asarray(np.sum(output, axis=0)) for output in zip(*outputs, strict=True))
            self.latest = Reading({}, read.result.step, tuple(sums))
        self.count += 1
        sent = sum(copies[0].nbytes for copies in read.result.values.values())
        self.holds_large_copy = sent >= _LARGE_BYTES
        read.result.values.clear()  # The log alone now decides how long they live.
        self._committed_at = time.monotonic()
