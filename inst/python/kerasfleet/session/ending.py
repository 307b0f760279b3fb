"""How a run ends, whatever ends it: with the work kept, and all workers at one step."""

from __future__ import annotations

import signal
import traceback

from kerasfleet.cluster.team import Alarm, Alarmed, Team
from kerasfleet.errors import FleetError, TrainerError
from kerasfleet.routines import Routine, Status, Stop
from kerasfleet.session.engine import Engine
from kerasfleet.session.jobs import Job
from kerasfleet.session.notices import Notices
from kerasfleet.session.sentinel import Sentinel


class Ending:
    def __init__(self, sentinel: Sentinel, notices: Notices) -> None:
        self.status: Status | None = None
        self.error: FleetError | None = None
        self.begun = False
        self._reason = ""  # the message of an error that R holds
        self._sentinel = sentinel
        self._notices = notices

    def note(self, cause: BaseException) -> None:
        self.begun = True
        if isinstance(cause, Alarmed):
            return
        if isinstance(cause, Stop | KeyboardInterrupt):
            stop = cause if isinstance(cause, Stop) else Stop(Status.INTERRUPTED)
            self.status = Status.PREEMPTED if self._sentinel.signal else stop.status
            self._reason = self._reason or stop.reason
            return
        if not isinstance(cause, FleetError):
            unforeseen = TrainerError(
                "kerasfleet met an error that it did not foresee.",
                "Please report this, with the output of fleet_doctor().",
            )
            unforeseen.__cause__, cause = cause, unforeseen
        traceback.clear_frames(cause.__traceback__)
        self.error = self.error or cause
        self.status = self.status or Status.FAILED

    def wind_down(self, team: Team, job: Job | None) -> Routine[None]:
        """After an early ending, brings the model to the last step that can be had."""
        if team.size > 1:
            yield from self._together(team, job.engine if job else None)
        elif job is not None:
            yield from self._alone(job.engine)
        if job is not None:
            job.engine.update_model()

    def conclude(self, team: Team, job: Job | None) -> Routine[None]:
        self._sentinel.saving = True
        try:
            if job is not None:
                job.save(self.status or Status.FAILED)
        except Exception as cause:
            self.status = self.status if self._sentinel.signal else Status.FAILED
            self.note(cause)
        self._sentinel.saving = False
        if team.size > 1 and team.whole:
            # None leaves before the checkpoint is written: a scheduler may then end the rest.
            try:
                histories = yield from team.gather(job.history if job else [])
            except Stop:
                return
            if job is not None:
                longest = max(histories, key=len)
                job.history[:] = longest

    def _alone(self, engine: Engine) -> Routine[None]:
        """After a failure, the batches before it are still trained. Otherwise they are left."""
        supervisor = engine.supervisor
        while supervisor.alive and engine.has_steps_in_flight():
            patient, before = self.status is Status.FAILED, self.status
            try:
                yield from engine.poll(0)
                if patient or supervisor.halt():
                    yield from engine.barrier()
                break
            except (Stop, Exception) as cause:
                self.note(cause)
                # Told again, it gives up the step in flight for the last snapshot.
                if not isinstance(cause, Stop) or (not patient and self.status is before):
                    break

    def _together(self, team: Team, engine: Engine | None) -> Routine[None]:
        """All steps that the workers have agreed on are trained: no trainer can skip one alone."""
        team.leave(self._own_alarm(team))
        try:
            yield from team.wait(lambda: team.alarm is not None or not team.whole)
            self._adopt(team)
            able = engine is not None and engine.supervisor.alive
            if engine is not None:
                engine.supervisor.may_restart = False
                engine.snapshots.abandon()
                engine.program.state.changes()  # Those that no round has shared will be undone.
                able &= self.status is Status.FAILED or engine.supervisor.watchdog.warm
            if team.whole and all((yield from team.gather(able))):
                assert engine is not None
                if engine.has_steps_in_flight():
                    yield from engine.barrier()
        except (Stop, Exception) as cause:
            team.whole = False
            self._adopt(team)
            self.note(cause)

    def _own_alarm(self, team: Team) -> Alarm | None:
        if self.status is None:
            return None
        if (number := self._sentinel.signal) is not None:
            text = f"got {signal.Signals(number).name}."
            return Alarm(team.rank, Status.PREEMPTED.value, text, signal=number)
        if self.status is Status.INTERRUPTED:
            return Alarm(team.rank, self.status.value, "was interrupted.")
        error = self.error
        reason = f"{error.message} {error.__cause__ or ''}".strip() if error else self._reason
        return Alarm(
            team.rank, self.status.value, f"failed: {reason}", error.kind if error else "generator"
        )

    def _adopt(self, team: Team) -> None:
        """Unless this worker has a reason of its own, it ends as the first to end did."""
        if (alarm := team.alarm) is None:
            return
        text = f"Worker {alarm.rank + 1} of {team.size} {alarm.text}"
        if self.status is None:
            self.status = Status(alarm.status)
            if alarm.signal is not None:
                self._sentinel.take(alarm.signal)
            if alarm.kind:
                self.error = FleetError(
                    text, "This worker's model holds the steps that all had made."
                )
                self.error.kind = alarm.kind
        if self.error is None:
            self._notices.inform_once("cluster", f"{text.splitlines()[0]} All stop.", topic="alarm")
