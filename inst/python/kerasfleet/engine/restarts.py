"""Starts the trainer, notices its failure or another worker's, and starts the next."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from kerasfleet.cluster.team import Team
from kerasfleet.notices import Notices
from kerasfleet.nvidia import Gpu, query_gpus
from kerasfleet.requests import Wait
from kerasfleet.routines import Routine
from kerasfleet.supervisor.devices import memory_is_back
from kerasfleet.supervisor.diagnosis import Diagnosis, Fault, diagnose
from kerasfleet.supervisor.remedies import describe
from kerasfleet.supervisor.supervisor import Supervisor

_GPU_RETURN_SECONDS = 60
# A broken connection is reported this late, so that the failure behind it can be reported first.
_CAUSE_SECONDS = 2


class Restarts:
    def __init__(
        self, supervisor: Supervisor, team: Team, env: Mapping[str, str], notices: Notices
    ) -> None:
        self._supervisor = supervisor
        self._team = team
        self._env = env
        self._notices = notices
        self._gpus_before: list[Gpu] = []
        self._unreported: tuple[Diagnosis, float] | None = None

    def start(self) -> None:
        if self._supervisor.devices[0].startswith("GPU") and not self._supervisor.launcher:
            self._gpus_before = query_gpus(self._env)
        self._launch()

    def watch(self, timeout: float) -> Diagnosis | None:
        """Waits up to `timeout` for news. Returns a failure that calls for new trainers."""
        supervisor, team = self._supervisor, self._team
        if not supervisor.alive:
            team.sleep(timeout)
        elif failure := supervisor.poll(0 if team.has_news else timeout, team.wakeup):
            diagnosis = diagnose(failure, in_cluster=team.size > 1)
            if team.size == 1:
                return diagnosis
            supervisor.close()
            delay = _CAUSE_SECONDS if diagnosis.fault is Fault.CONNECTION else 0
            self._unreported = diagnosis, time.monotonic() + delay
        if self._unreported and time.monotonic() >= self._unreported[1]:
            team.report(self._unreported[0])
            self._unreported = None
        return team.poll()

    def recover(self, diagnosis: Diagnosis, may_restart: bool) -> Routine[None]:
        self._unreported = None
        incident = self._supervisor.give_up_on(diagnosis, may_restart)
        assert incident.remedy is not None
        self._notices.inform(
            "incident",
            f"The trainer {diagnosis.summary} at step {incident.step} "
            f"({diagnosis.fault.value}). {describe(incident.remedy)}",
        )
        deadline = time.monotonic() + _GPU_RETURN_SECONDS
        while self._gpus_before and time.monotonic() < deadline:
            if memory_is_back(self._gpus_before, query_gpus(self._env)):
                break
            time.sleep(0.5)
            yield Wait()
        if self._supervisor.launcher:
            yield from self._supervisor.launcher.reconnect(self._notices)
        self._launch()

    def _launch(self) -> None:
        if self._team.size == 1:
            self._supervisor.launch()
            return

        def launch(offers: list[Any]) -> None:
            addresses, can_use_nccl = zip(*offers, strict=True)
            self._supervisor.launch(addresses, nccl=all(can_use_nccl))

        self._team.offer((self._team.trainer_address(), self._supervisor.nccl), launch, "launch")
