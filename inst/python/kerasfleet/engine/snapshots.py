"""Asks for snapshots. Once every worker has a snapshot, a new trainer would start from it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Copies, Role
from kerasfleet.cluster.team import Team
from kerasfleet.engine.divergences import Divergences
from kerasfleet.supervisor.events import Event, MetricsReady, SnapshotReady
from kerasfleet.supervisor.pacing import guess_snapshot_seconds, is_affordable, snapshot_due
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.wire.protocol import Read, Reading, Spoilt


class Snapshots:
    """What comes of a request is added to `events`.

    Weights that are not finite never become a snapshot. `divergences` acts on them instead.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        team: Team,
        roles: Mapping[str, Role],
        divergences: Divergences,
        events: list[Event],
    ) -> None:
        self.pending: list[Entry] = []  # the requests for snapshots that have not come
        self.deadline = float("inf")  # from when on a step is to be followed by a snapshot
        self._metrics: Entry | None = None  # a request for the metrics alone
        self._supervisor = supervisor
        self._team = team
        self._roles = roles
        self._divergences = divergences
        self._events = events
        self._expected_bytes = 0
        self._rounds = 0
        self._offered = False
        self._committed_at = time.monotonic()

    def variables(self) -> dict[str, Copies]:
        """The snapshot; see `ReplayLog.state`."""
        return self._supervisor.log.state()

    def as_read(self) -> Mapping[str, Copies]:
        """The snapshot without what has been assigned since."""
        return self._supervisor.log.snapshot

    def share(self, old: Copies, new: Copies, key: str) -> None:
        """Keeps an equal value in place of one in the snapshot, so that the old can be freed."""
        if self._supervisor.log.snapshot.get(key) is old:
            self._supervisor.log.snapshot[key] = new

    def expect(self, variable_bytes: int) -> None:
        """Notes the size of the variables that a step changes."""
        self._expected_bytes = max(self._expected_bytes, variable_bytes)

    @property
    def cost(self) -> float:
        """The seconds that a snapshot takes, or a guess at them."""
        size, measured = self._expected_bytes, self._supervisor.host.times.last_snapshot
        return measured or (guess_snapshot_seconds(size) if size else 0)

    def is_costly(self) -> bool:
        """Whether a snapshot now would take more than its share of the time since the last."""
        seconds = time.monotonic() - self._committed_at
        can_be = self._expected_bytes >= self._supervisor.host.cheap_snapshot_bytes
        return can_be and not is_affordable(seconds, self.cost)

    def due(self) -> bool:
        if self.pending:
            return False
        now, entries = time.monotonic(), len(self._supervisor.log.entries)
        feed = self._supervisor.host.feed
        if now >= self.deadline or self._supervisor.is_spoilt or feed.is_full(self._expected_bytes):
            return True
        return snapshot_due(feed.held_bytes, entries, now - self._committed_at, self.cost)

    def request(self, read: Read) -> None:
        """Asks for a snapshot of all that was submitted."""
        self.pending.append(self._supervisor.submit(read))

    def request_metrics(self) -> None:
        self._metrics = self._supervisor.submit(Read(snapshot=False))

    @property
    def is_waiting(self) -> bool:
        """Whether any request is still to be answered."""
        return bool(self.pending or self._metrics)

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
        if (read := self._metrics) and read.done and not self.pending:
            assert read.result is not None
            if read.spoilt:
                self.request(Read())  # The trainer will go back, and answer `read` again.
            else:
                self._metrics = None
                self._events.append(MetricsReady(read.result))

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
        sums = (np.asarray(np.sum(output, axis=0)) for output in zip(*outputs, strict=True))
        size = sum(copies[0].nbytes for copies in read.result.values.values())
        self._events += self._divergences.confirmed_by(read.result.steps_held)
        self._events.append(SnapshotReady(Reading({}, read.result.step, tuple(sums)), size))
        read.result.values.clear()  # The log alone now decides how long the arrays live.
        self._committed_at = time.monotonic()
