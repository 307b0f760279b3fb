"""A run as R drives it: one request at a time, to an ending that keeps the work."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kerasfleet.backends.choose import backend_of
from kerasfleet.bridge import report
from kerasfleet.cluster.gate import job_key
from kerasfleet.cluster.link import Link
from kerasfleet.cluster.membership import Cluster, find_cluster
from kerasfleet.cluster.team import Team
from kerasfleet.cluster.trust import insist_on_trust
from kerasfleet.ending.ending import Ending
from kerasfleet.ending.states import Event, Phase
from kerasfleet.ending.together import WindingDownTogether
from kerasfleet.ending.watcher import Watcher
from kerasfleet.ending.winding_down import WindingDown
from kerasfleet.engine.assembly import assemble
from kerasfleet.hosts.placement import refuse_launcher_in_cluster
from kerasfleet.jobs.fit import Fit
from kerasfleet.jobs.job import Job
from kerasfleet.jobs.rate_sweep import RateSweep
from kerasfleet.jobs.single_pass import Evaluation, Prediction
from kerasfleet.jobs.together.job import Together
from kerasfleet.program.backend import Backend
from kerasfleet.program.checks import check_model
from kerasfleet.r_protocol.errors import DrawError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.requests import Call, Draw, Finish, Request, Wait
from kerasfleet.r_protocol.routines import Routine, Status, Stop
from kerasfleet.r_protocol.settings import Settings
from kerasfleet.system import collector
from kerasfleet.wire.protocol import Kind

_JOBS: dict[str, type[Job]] = {
    "fit": Fit,
    "evaluate": Evaluation,
    "predict": Prediction,
    "sweep": RateSweep,
    "together": Together,
}
_PATIENCE = 60.0  # seconds before a message says which generator or callback is awaited


class Run:
    """R calls `advance` until it says "done", and `stop` for an interrupt or an error of R's."""

    def __init__(self, job: str, model: Any, arguments: Mapping[str, Any]) -> None:
        self._settings = Settings.from_r(arguments)
        self._notices = Notices()
        self._team = Team()
        control = self._settings.control
        self._ending = Ending()
        self._winding_down = WindingDown(self._ending, self._notices)
        self._watcher = Watcher(
            control.step_timeout or _PATIENCE,
            control.time_limit or math.inf,
            lambda: self._team.alarmed_at(),
            self._rescue,
        )
        self._routine: Routine[None] | None = self._main(_JOBS[job], model)
        self._request: Request | None = None
        self._delivered = True  # whether R has had `_request`, which notices may hold back
        self._answer: Any = None
        self._thrown: BaseException | None = None
        self._job: Job | None = None
        self._began = time.monotonic()

    def advance(self, batches: Sequence[Any] = (), failure: Any = None) -> dict[str, Any]:
        """Returns the next thing for R to do.

        After a `Draw`, R passes the `batches`, and the fields of a `DrawError` if one then failed.
        """
        if user_code := self._watcher.leave_user_code():
            self._note_duration(*user_code)
        if isinstance(self._request, Draw):
            self._request.into.extend([*batches, DrawError(**failure)] if failure else batches)
        if self._routine is not None and self._watcher.count_unreported_interrupt():
            self._take_interrupt()
        collector.catch_up()
        for event in self._watcher.events():
            self._take(event)
        if self._routine is not None and (self._delivered or self._thrown):
            self._resume(self._routine)
        if notice := self._notices.take():
            return notice.for_r()
        self._delivered = True
        match self._request:
            case Draw(name=name):
                self._enter_user_code(f"the {name} generator")
            case Call(name=name):
                self._enter_user_code(name)
            case Wait(name, since) if name:
                self._note_duration(name, since)
        return (self._request or Finish()).for_r()

    def call(self) -> None:
        assert isinstance(self._request, Call)
        try:
            self._answer = self._request.function()
        except Exception as error:
            if not self.is_interrupted():
                self._thrown = error

    def is_interrupted(self) -> bool:
        """Whether the next `advance` will end the run, so that an error is to be passed over.

        reticulate and other libraries can turn an interrupt that lands inside them into an error.
        """
        return self._watcher.has_unreported_interrupt()

    def stop(self, status: str, reason: str = "") -> None:
        if Status(status) is Status.FAILED:
            self._take(Event.ERROR, reason)
        elif self._watcher.report_interrupt():
            self._take_interrupt()

    def outcome(self) -> dict[str, Any]:
        state = self._ending.close()
        outcome = report.describe(self._job, state.status or Status.FAILED, self._began)
        if state.error is not None:
            outcome["error"] = state.error.describe()
        outcome["signal"] = None if self._watcher.is_nested else self._watcher.signal
        # R's memory must be freed here, on R's thread. Python's collector may run on any.
        self._job = None
        del self._settings
        return outcome

    def _resume(self, routine: Routine[None]) -> None:
        answer, thrown, self._answer, self._thrown = self._answer, self._thrown, None, None
        self._delivered = False
        try:
            if self._request is None and thrown is not None:
                self._request = next(routine)  # A routine cannot catch before it has begun.
            self._request = routine.throw(thrown) if thrown else routine.send(answer)
        except StopIteration:
            self._routine = self._request = None

    def _enter_user_code(self, name: str) -> None:
        collector.restore_threshold()
        self._watcher.enter_user_code(name)

    def _take(self, event: Event, reason: str = "") -> None:
        """Takes an event from outside the routine. The first one stops the job where it is."""
        if self._ending.state.phase is Phase.RUNNING:
            self._thrown = Stop()
            if event is Event.TIME_UP:
                seconds = self._settings.control.time_limit
                self._notices.inform("time_limit", f"The time limit of {seconds:g} s has passed.")
        self._ending.take(event, reason=reason)

    def _take_interrupt(self) -> None:
        if self._watcher.signal is None:
            self._take(Event.INTERRUPT)

    def _rescue(self) -> None:
        if self._job is not None:
            self._job.save()

    def _note_duration(self, name: str, since: float) -> None:
        if (seconds := time.monotonic() - since) > self._watcher.patience:
            text = f"The trainer had to wait {seconds:.0f} s for {name}."
            self._notices.inform_once("slow", text, topic=name)

    def _main(self, job_class: type[Job], model: Any) -> Routine[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(collector.protecting())
                stack.enter_context(self._watcher.watching())
                yield Wait()
                cluster, backend = find_cluster(self._settings.env), backend_of(model)
                if cluster and self._settings.control.cluster and job_class.joins_cluster:
                    refuse_launcher_in_cluster(self._settings.control)
                    insist_on_trust(cluster, backend, self._settings)
                    yield from self._join(cluster, stack)
                self._job = yield from self._open(job_class, model, backend, cluster, stack)
                yield from self._job.agree_with_workers()
                completed = (yield from self._job.run()) is Status.COMPLETED
                self._ending.take(Event.DONE if completed else Event.STOPPED)
            except Stop:
                self._ending.take(Event.ALARM)  # Any other cause has been taken already.
            except KeyboardInterrupt:
                self._watcher.report_interrupt()
                self._ending.take(Event.INTERRUPT if self._watcher.signal is None else Event.SIGNAL)
            except Exception as error:
                self._ending.fail(error)
            yield from self._winding_down.run(self._job)
        if self._watcher.owes_interrupt:
            yield Wait()  # R takes that interrupt here, and not in the user's next line.

    def _join(self, cluster: Cluster, stack: contextlib.ExitStack) -> Routine[None]:
        settings, control = self._settings, self._settings.control
        key = job_key(settings.env, settings.config_folder, cluster.job)
        self._team = Team(cluster, Link(cluster, key, control.worker_timeout), key)
        stack.callback(self._team.close)
        parts = self._ending, self._notices, self._watcher, self._team
        self._winding_down = WindingDownTogether(*parts)
        self._notices.is_first_worker = cluster.rank == 0
        yield from self._team.assemble(control.startup_timeout, self._notices.inform)

    def _open(
        self,
        job_class: type[Job],
        model: Any,
        backend: Backend,
        cluster: Cluster | None,
        stack: contextlib.ExitStack,
    ) -> Routine[Job]:
        settings, notices = self._settings, self._notices
        check_model(model, [job_class.kind, Kind.TEST] if settings.validation else [job_class.kind])
        context = yield from assemble(
            model, backend, settings, cluster, self._team, notices, self._watcher.writing, stack
        )
        return stack.enter_context(contextlib.closing(job_class(context)))
