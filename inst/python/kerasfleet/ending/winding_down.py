"""The work of each phase after the job's: catching up with the trainer, saving and leaving."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable

from kerasfleet.cluster.team import Alarm, Alarmed, Team
from kerasfleet.ending.ending import Ending
from kerasfleet.ending.states import PEER_EVENTS, Event, Phase
from kerasfleet.ending.watcher import Watcher
from kerasfleet.engine.engine import Engine
from kerasfleet.errors import DrawError, FleetError, TrainerError
from kerasfleet.jobs.job import Job
from kerasfleet.notices import Notices
from kerasfleet.routines import Routine, Status

_REASONS = {Status.INTERRUPTED: "was interrupted.", Status.STOPPED: "reached its time limit."}


class WindingDown:
    """`job` is None if the run ended before it had one."""

    def __init__(
        self, ending: Ending, watcher: Watcher, team: Team, job: Job | None, notices: Notices
    ) -> None:
        self._ending = ending
        self._watcher = watcher
        self._team = team
        self._job = job
        self._notices = notices

    def run(self) -> Routine[None]:
        if self._ending.state.winds_down:
            yield from self._catch_up()
        elif self._ending.state.status not in (Status.COMPLETED, Status.STOPPED):
            # Several events have come at once, and left no time to catch up.
            self._team.give_up()
            if self._job is not None:
                self._job.engine.update_model()
        self._save()
        if self._team.size > 1 and self._team.is_complete:
            with contextlib.suppress(Alarmed):
                yield from _while(lambda: self._ending.state.phase is Phase.LEAVING, self._leave())
        self._ending.take(Event.DONE)

    def _catch_up(self) -> Routine[None]:
        ending, engine = self._ending, self._job.engine if self._job else None
        work = self._together(engine) if self._team.size > 1 else self._alone(engine)
        try:
            yield from _while(lambda: ending.state.winds_down, work)
        except Alarmed:
            pass  # A worker is gone, so no further step can be had.
        except TrainerError as error:
            # A run that was halting anyway keeps its reason.
            if ending.state.phase is Phase.HALTING:
                self._notices.inform("incident", f"{error.message} The last snapshot is kept.")
            else:
                ending.fail(error)
        except Exception as error:
            ending.fail(error)
        if ending.state.winds_down:
            ending.take(Event.DONE)
        if engine is not None:
            engine.update_model()

    def _save(self) -> None:
        try:
            if self._job is not None:
                self._job.note_snapshot()
                self._job.save()
        except Exception as error:
            self._ending.fail(error)
        else:
            self._ending.take(Event.DONE)

    def _leave(self) -> Routine[None]:
        """No worker leaves before the checkpoint is written: a scheduler may then end the rest."""
        histories = yield from self._team.gather(self._job.history if self._job else [])
        if self._job is not None:
            self._job.adopt_history(max(histories, key=len))

    def _alone(self, engine: Engine | None) -> Routine[None]:
        if engine is None:
            return
        if not (engine.activity.has_trainer and engine.activity.has_steps_in_flight):
            return
        yield from engine.poll(wait=False)
        engine.request_snapshot()
        draining = engine.wait_for_snapshot()
        yield from _while(lambda: self._ending.state.phase is Phase.DRAINING, draining)
        if engine.activity.awaits_snapshot and engine.halt():
            yield from engine.wait_for_snapshot(may_restart=False)

    def _together(self, engine: Engine | None) -> Routine[None]:
        """All steps that the workers have agreed on are trained: no trainer can skip one alone."""
        team = self._team
        if alarm := self._own_alarm():
            team.raise_alarm(alarm)
        try:
            with contextlib.suppress(Alarmed):  # The first alarm is just what is awaited.
                yield from team.wait(lambda: team.alarm is not None or not team.is_complete)
            self._adopt_alarm()
            able = False
            if engine is not None:
                engine.prepare_to_end_together()
                is_worth_it = (
                    self._ending.state.status is Status.FAILED or engine.activity.has_run_a_step
                )
                able = engine.activity.has_trainer and is_worth_it
            if team.is_complete and all((yield from team.gather(able))):
                assert engine is not None
                if engine.activity.has_steps_in_flight:
                    engine.request_snapshot()
                    yield from engine.wait_for_snapshot(may_restart=False)
        except BaseException:  # That includes the closing of this routine, when time has run out.
            team.give_up()
            self._adopt_alarm()
            raise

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


def _while(condition: Callable[[], bool], routine: Routine[None]) -> Routine[None]:
    """Runs a routine that only waits, and drops it as soon as `condition` fails."""
    with contextlib.closing(routine):
        while condition() and (request := next(routine, None)) is not None:
            yield request
