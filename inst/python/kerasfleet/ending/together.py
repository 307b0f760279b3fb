"""How the workers of a cluster wind down: all at one step, and for the first one's reason."""

from __future__ import annotations

import contextlib
import signal

from kerasfleet.cluster.team import Alarm, Alarmed, Team
from kerasfleet.ending.ending import Ending
from kerasfleet.ending.states import PEER_EVENTS, Phase
from kerasfleet.ending.watcher import Watcher
from kerasfleet.ending.winding_down import WindingDown, only_while
from kerasfleet.jobs.job import Job
from kerasfleet.r_protocol.errors import DrawError, FleetError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine, Status
from kerasfleet.wire.protocol import Read

_REASONS = {Status.INTERRUPTED: "was interrupted.", Status.STOPPED: "reached its time limit."}


class WindingDownTogether(WindingDown):
    def __init__(self, ending: Ending, notices: Notices, watcher: Watcher, team: Team) -> None:
        super().__init__(ending, notices)
        self._watcher = watcher
        self._team = team

    def _fetch_last_steps(self, job: Job | None) -> Routine[None]:
        """All steps that the workers have agreed on are trained: no trainer can skip one alone."""
        team = self._team
        if alarm := self._own_alarm():
            team.raise_alarm(alarm)
        try:
            with contextlib.suppress(Alarmed):  # The first alarm is just what is awaited.
                yield from team.wait(lambda: team.alarm is not None or not team.is_complete)
            self._adopt_alarm()
            is_able = job is not None and self._prepare(job)
            if team.is_complete and all((yield from team.gather(is_able))):
                assert job is not None
                if job.driver.has_steps_in_flight:
                    job.driver.snapshots.request(Read())
                    yield from job.driver.wait_for_snapshot(may_restart=False)
        except BaseException as error:  # That includes this routine's closing, once time is up.
            team.give_up()
            self._adopt_alarm()
            if not isinstance(error, Alarmed):  # If a worker is gone, the last snapshot will do.
                raise

    def _prepare(self, job: Job) -> bool:
        """Drops what other workers may not know of. Returns whether a snapshot is worth a try."""
        job.driver.snapshots.abandon()
        # Callbacks may have changed this worker's model alone. `update_model` undoes known changes.
        job.program.state.changes()
        has_failed = self._ending.state.status is Status.FAILED
        return job.driver.has_trainer and (has_failed or job.driver.has_run_a_step)

    def _do_without_last_steps(self) -> None:
        self._team.give_up()

    def _leave(self, job: Job | None) -> Routine[None]:
        """No worker leaves before the checkpoint is written: a scheduler may then end the rest."""

        def share_history() -> Routine[None]:
            histories = yield from self._team.gather(job.history if job else [])
            if job is not None:
                job.adopt_history(max(histories, key=len))

        if self._team.is_complete:
            with contextlib.suppress(Alarmed):
                ending = self._ending
                yield from only_while(lambda: ending.state.phase is Phase.LEAVING, share_history())

    def _own_alarm(self) -> Alarm | None:
        state, rank = self._ending.state, self._team.rank
        if state.status is None:
            return None
        if (number := self._watcher.signal) is not None:
            text = f"got {signal.Signals(number).name}."
            return Alarm(rank, Status.PREEMPTED.value, text, signal=number)
        if state.status in _REASONS:
            return Alarm(rank, state.status.value, _REASONS[state.status])
        kind = state.error.kind if state.error else "generator"
        return Alarm(rank, state.status.value, f"failed: {state.reason}", kind)

    def _adopt_alarm(self) -> None:
        """Takes over the first ending worker's reason, unless this worker has its own."""
        if (alarm := self._team.alarm) is None:
            return
        text = f"Worker {alarm.rank + 1} of {self._team.size} {alarm.text}"
        if self._ending.state.status is None:
            error = FleetError(text, "This worker's model holds the steps that all had made.")
            error.kind = alarm.kind
            self._ending.take(PEER_EVENTS[Status(alarm.status)], error if alarm.kind else None)
            if alarm.signal is not None:
                self._watcher.take(alarm.signal)
        if isinstance(self._ending.state.error, DrawError | None):
            self._notices.inform_once("cluster", f"{text.splitlines()[0]} All stop.", topic="alarm")
