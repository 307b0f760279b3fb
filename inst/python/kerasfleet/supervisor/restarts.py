"""Starts the trainer, notices its failure, and starts the next. `cluster/` has a subclass."""

from __future__ import annotations

from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.supervisor.diagnosis import Diagnosis, Failure, Fault, diagnose
from kerasfleet.supervisor.events import Event, Incident
from kerasfleet.supervisor.remedies import describe
from kerasfleet.supervisor.supervisor import Supervisor


class Restarts:
    def __init__(self, supervisor: Supervisor, notices: Notices) -> None:
        self._supervisor = supervisor
        self._notices = notices

    def launch(self) -> None:
        self._supervisor.launch()

    def wait(self, timeout: float) -> tuple[list[Event], Failure | None]:
        """Polls the supervisor. Without a trainer, there is nothing to report."""
        return self._supervisor.poll(timeout) if self._supervisor.alive else ([], None)

    def judge(self, failure: Failure | None) -> Diagnosis | None:
        """Call after each `wait`. Returns a fault for which the trainer must be replaced."""
        return diagnose(failure) if failure else None

    def recover(self, incident: Incident) -> Routine[None]:
        """Launches the next trainer, or raises if the incident has no remedy."""
        if incident.remedy is None:
            raise self._supervisor.error_for(incident)
        # Only a link that is made again loses no work.
        is_cut_off = incident.diagnosis.fault is Fault.LINK
        remedy = "Running the launcher again." if is_cut_off else describe(incident.remedy)
        self._notices.inform(
            "incident",
            f"The trainer {incident.diagnosis.summary} at step {incident.step} "
            f"({incident.diagnosis.fault.value}). {remedy}",
        )
        yield from self._supervisor.host.recover()
        self.launch()
