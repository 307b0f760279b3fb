"""In a cluster, all workers launch their trainers together, and replace them together."""

from __future__ import annotations

import time
from typing import Any

from kerasfleet.cluster.team import Team
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.supervisor.diagnosis import Diagnosis, Failure, Fault, diagnose
from kerasfleet.supervisor.events import Event
from kerasfleet.supervisor.restarts import Restarts
from kerasfleet.supervisor.supervisor import Supervisor

# A broken connection is reported this late, so that the failure behind it can be reported first.
_CAUSE_SECONDS = 2


def restarts_for(team: Team, supervisor: Supervisor, notices: Notices) -> Restarts:
    if team.size == 1:
        return Restarts(supervisor, notices)
    return _ClusterRestarts(supervisor, notices, team)


class _ClusterRestarts(Restarts):
    def __init__(self, supervisor: Supervisor, notices: Notices, team: Team) -> None:
        super().__init__(supervisor, notices)
        self._team = team
        self._unreported: tuple[Diagnosis, float] | None = None  # and when to report it

    def launch(self) -> None:
        def launch(offers: list[Any]) -> None:
            addresses, can_use_nccl = zip(*offers, strict=True)
            self._supervisor.launch(addresses, nccl=all(can_use_nccl))

        self._team.offer((self._team.trainer_address(), self._supervisor.nccl), launch, "launch")

    def wait(self, timeout: float) -> tuple[list[Event], Failure | None]:
        if self._supervisor.alive:
            return self._supervisor.poll(0 if self._team.has_news else timeout, self._team.wakeup)
        self._team.sleep(timeout)
        return [], None

    def judge(self, failure: Failure | None) -> Diagnosis | None:
        """This worker's failure counts only once it has come back through the team."""
        if failure is not None:
            diagnosis = diagnose(failure, in_cluster=True)
            self._supervisor.close()
            delay = _CAUSE_SECONDS if diagnosis.fault is Fault.CONNECTION else 0
            self._unreported = diagnosis, time.monotonic() + delay
        if self._unreported and time.monotonic() >= self._unreported[1]:
            self._team.report(self._unreported[0])
            self._unreported = None
        if agreed := self._team.poll():
            self._unreported = None
        return agreed
