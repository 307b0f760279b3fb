"""Asks for snapshots, and makes one the point to restart from once every worker has it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerasfleet.cluster.team import Team
from kerasfleet.feed.store import Feed
from kerasfleet.protocol import Read, Reading
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.supervisor.watchdog import Backlog, snapshot_due
from kerasfleet.values import Role


class Snapshots:
    def __init__(
        self, supervisor: Supervisor, feed: Feed, team: Team, roles: Mapping[str, Role]
    ) -> None:
        self.pending: list[Entry] = []
        self.latest = Reading({}, None, ())  # the outputs of the last step in the snapshot
        self.deadline = float("inf")
        self.on_commit: Callable[[], None] = lambda: None
        self._supervisor = supervisor
        self._feed = feed
        self._team = team
        self._roles = roles
        self._offered = False
        self._count = 0
        self._committed_at = time.monotonic()

    def due(self) -> bool:
        if self.pending:
            return False
        now, entries = time.monotonic(), len(self._supervisor.log.entries)
        cost = self._supervisor.snapshot_seconds
        backlog = Backlog(self._feed.held_bytes, entries, now - self._committed_at, cost)
        return now >= self.deadline or (backlog.bytes > 0 and snapshot_due(backlog))

    def request(self, resume: bool = False) -> None:
        self.pending.append(self._supervisor.submit(Read(resume=resume)))

    def collect(self) -> None:
        """Offers the other workers this one's part of the next snapshot, once it is in."""
        while self.pending and self.pending[0].done and not self._offered:
            reading = self.pending[0].result
            assert isinstance(reading, Reading)
            own = {k: v for k, v in reading.values.items() if self._roles[k] is not Role.SHARED}
            self._offered = True
            self._team.offer((own, reading.outputs), self._commit, f"snapshot {self._count}")

    def retake(self) -> None:
        """After a restart: a new trainer's results need not be the old one's to the bit."""
        self._offered = False
        for read in self.pending:
            read.done, read.result = False, None

    def abandon(self) -> None:
        """At a cluster's ending: not every worker need have asked for these."""
        self._offered = False
        self.pending.clear()

    def _commit(self, offers: list[Any]) -> None:
        read, self._offered = self.pending.pop(0), False
        assert isinstance(read.result, Reading)
        parts, outputs = zip(*offers, strict=True)
        read.result.values.update(
            {k: tuple(c for part in parts for c in part[k]) for k in parts[0]}
        )
        self._supervisor.log.commit(read)
        if read.result.step is not None:
            sums = (np.asarray(np.sum(output, axis=0)) for output in zip(*outputs, strict=True))
            self.latest = Reading({}, read.result.step, tuple(sums))
        self._count += 1
        self._committed_at = time.monotonic()
        self.on_commit()
