"""The work of each phase after the job's: catching up with the trainer, saving and leaving."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from kerasfleet.ending.ending import Ending
from kerasfleet.ending.states import Event, Phase
from kerasfleet.jobs.job import Job
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine, Status, at_once
from kerasfleet.wire.protocol import Read


class WindingDown:
    """This is for one machine, and `together.py` has a cluster's.

    `job` is None if the run ended before it had one.
    """

    def __init__(self, ending: Ending, notices: Notices) -> None:
        self._ending = ending
        self._notices = notices

    def run(self, job: Job | None) -> Routine[None]:
        state = self._ending.state
        is_early = state.winds_down or state.status not in (Status.COMPLETED, Status.STOPPED)
        if state.winds_down:
            yield from self._catch_up(job)
        elif is_early:  # Several events have come at once, and left no time to catch up.
            self._do_without_last_steps()
        try:
            if job is not None:
                job.tally.take(job.driver.take_events())
                if is_early:
                    job.mirror.update_model()
                job.note_snapshot()
                job.save()
                if isinstance(error := self._ending.state.error, TrainerError):
                    error.hints += job.what_is_kept()
        except Exception as failure:
            self._ending.fail(failure)
        else:
            self._ending.take(Event.DONE)
        yield from self._leave(job)
        self._ending.take(Event.DONE)

    def _catch_up(self, job: Job | None) -> Routine[None]:
        ending = self._ending
        try:
            yield from only_while(lambda: ending.state.winds_down, self._fetch_last_steps(job))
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

    def _fetch_last_steps(self, job: Job | None) -> Routine[None]:
        if job is None or not (job.driver.has_trainer and job.driver.has_steps_in_flight):
            return
        driver = job.driver
        yield from driver.listen(wait=False)
        driver.snapshots.request(Read())
        draining = driver.wait_for_snapshot()
        yield from only_while(lambda: self._ending.state.phase is Phase.DRAINING, draining)
        if driver.snapshots.pending and driver.halt():
            yield from driver.wait_for_snapshot(may_restart=False)

    def _do_without_last_steps(self) -> None:
        pass

    def _leave(self, job: Job | None) -> Routine[None]:
        return at_once(None)


def only_while(condition: Callable[[], bool], routine: Routine[None]) -> Routine[None]:
    """Runs a routine that only waits, and drops it as soon as `condition` fails."""
    with contextlib.closing(routine):
        while condition() and (request := next(routine, None)) is not None:
            yield request
