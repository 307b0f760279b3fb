"""A run as R drives it: one request at a time, to an ending that keeps the work."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Mapping
from typing import Any

from kerasfleet.errors import FleetError, TrainerError
from kerasfleet.feed.store import Feed
from kerasfleet.program.program import Program, check_model
from kerasfleet.program.trace import Target
from kerasfleet.routines import Call, Draw, Request, Routine, Status, Stop, Wait
from kerasfleet.session import report
from kerasfleet.session.engine import Engine
from kerasfleet.session.fit import Fit
from kerasfleet.session.jobs import Evaluation, Job, Prediction
from kerasfleet.session.notices import Notices
from kerasfleet.session.placement import place
from kerasfleet.session.sentinel import Sentinel
from kerasfleet.session.settings import Control, Settings
from kerasfleet.sources.choose import Data
from kerasfleet.supervisor.replay import ReplayLog
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.supervisor.watchdog import Watchdog

_JOBS: dict[str, type[Job]] = {"fit": Fit, "evaluate": Evaluation, "predict": Prediction}
_PATIENCE = 60.0  # seconds before a silent generator or callback is named
_PREEMPTION_SECONDS = 6.0  # for the step in flight; the rest of 10 s is the checkpoint's


class Run:
    """R calls `advance` until it says "done", and `stop` for an interrupt or a failed draw."""

    def __init__(self, job: str, model: Any, arguments: Mapping[str, Any]) -> None:
        validation = arguments.get("validation")
        self._settings = Settings(
            **{
                **arguments,
                "control": Control(**arguments["control"]),
                "data": Data(**arguments["data"]),
                "validation": validation and Data(**validation),
            }
        )
        self._notices = Notices()
        self._sentinel = Sentinel(self._settings.control.step_timeout or _PATIENCE)
        self._routine: Routine[None] | None = self._main(_JOBS[job], model)
        self._request: Request | None = None
        self._delivered = True
        self._answer: Any = None
        self._thrown: BaseException | None = None
        self._job: Job | None = None
        self._status: Status | None = None
        self._error: FleetError | None = None
        self._slow: set[str] = set()
        self._began = time.monotonic()

    def advance(self, batch: Any = None) -> dict[str, Any]:
        """Takes the answer to the last request, and returns the next thing for R to do."""
        if self._sentinel.activity is not None:
            self._note_duration(*self._sentinel.activity)
            self._sentinel.activity = None
        if self._sentinel.signal is not None:
            self._heed_scheduler()
        if self._routine is not None and (self._delivered or self._thrown):
            answer = batch if isinstance(self._request, Draw) else self._answer
            self._resume(self._routine, answer)
        if self._notices.waiting:
            return self._notices.waiting.popleft()
        self._delivered = True
        match self._request:
            case Draw(name=name):
                self._sentinel.activity = f"the {name} generator", time.monotonic()
                return {"what": "draw", **vars(self._request)}
            case Call(name=name):
                self._sentinel.activity = name, time.monotonic()
                return {"what": "call"}
            case Wait(name, since) if name:
                self._note_duration(name, since)
        return {"what": "wait" if self._routine else "done"}

    def call(self) -> None:
        assert isinstance(self._request, Call)
        try:
            self._answer = self._request.function()
        except Exception as error:
            self._thrown = error

    def stop(self, status: str, reason: str = "") -> None:
        if self._sentinel.signal is None and self._routine is not None:
            self._thrown = Stop(Status(status), reason)

    def outcome(self) -> dict[str, Any]:
        outcome = report.describe(self._job, self._status or Status.FAILED, self._began)
        if self._error is not None:
            outcome["error"] = self._error.describe()
        outcome["signal"] = self._sentinel.signal
        # Nothing that holds R's memory may wait for the collector, which runs on any thread.
        self._job = self._error = None
        del self._settings
        return outcome

    def _resume(self, routine: Routine[None], answer: Any) -> None:
        thrown, self._thrown, self._answer = self._thrown, None, None
        self._delivered = False
        try:
            if self._request is None and thrown is not None:
                self._request = next(routine)  # It cannot catch before it has begun.
            self._request = routine.throw(thrown) if thrown else routine.send(answer)
        except StopIteration:
            self._routine = self._request = None

    def _heed_scheduler(self) -> None:
        overdue = time.monotonic() > self._sentinel.signalled_at + _PREEMPTION_SECONDS
        if self._routine is not None and (self._status is not Status.PREEMPTED or overdue):
            self._thrown = Stop(Status.PREEMPTED)

    def _note_duration(self, name: str, since: float) -> None:
        seconds = time.monotonic() - since
        if seconds > self._sentinel.patience and name not in self._slow:
            self._slow.add(name)
            self._notices.inform("slow", f"The trainer had to wait {seconds:.0f} s for {name}.")

    def _main(self, job_class: type[Job], model: Any) -> Routine[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._sentinel.watching())
                yield Wait()
                self._job = self._open(job_class, model, stack)
                self._status = yield from self._job.run()
            except (Stop, KeyboardInterrupt, Exception) as cause:
                self._ended_by(cause)
                if self._job is not None:
                    yield from self._keep_the_work(self._job.engine)
            if self._job is not None:
                self._save(self._job)

    def _open(self, job_class: type[Job], model: Any, stack: contextlib.ExitStack) -> Job:
        settings, control = self._settings, self._settings.control
        check_model(model, job_class.kind)
        feed = stack.enter_context(contextlib.closing(Feed()))
        recovery = place(model, settings, feed.fds, self._notices)
        watchdog = Watchdog(control.step_timeout, control.startup_timeout)
        supervisor = Supervisor(recovery, watchdog, ReplayLog(feed.release))
        stack.callback(supervisor.close)
        devices = supervisor.devices
        target = Target(len(devices) > 1, devices[0].startswith("GPU"), control.step_reduction)
        program = Program(model, target, settings.seed, self._notices.warn)
        engine = Engine(program, supervisor, feed, settings, self._notices)
        return stack.enter_context(contextlib.closing(job_class(engine, settings, self._notices)))

    def _ended_by(self, cause: BaseException) -> None:
        if isinstance(cause, Stop | KeyboardInterrupt):
            status = cause.status if isinstance(cause, Stop) else Status.INTERRUPTED
            self._status = Status.PREEMPTED if self._sentinel.signal else status
            return
        if not isinstance(cause, FleetError):
            unforeseen = TrainerError(
                "kerasfleet met an error that it did not foresee.",
                "Please report this, with the output of fleet_doctor().",
            )
            unforeseen.__cause__, cause = cause, unforeseen
        traceback.clear_frames(cause.__traceback__)
        self._error = self._error or cause
        self._status = self._status or Status.FAILED

    def _keep_the_work(self, engine: Engine) -> Routine[None]:
        """After a failure, the batches before it are still trained. Otherwise they are left."""
        supervisor = engine.supervisor
        while supervisor.alive and engine.has_steps_in_flight():
            patient, before = self._status is Status.FAILED, self._status
            try:
                yield from engine.poll(0)
                if patient or supervisor.halt():
                    yield from engine.barrier()
                break
            except (Stop, Exception) as cause:
                self._ended_by(cause)
                # Told again, it gives up the step in flight for the last snapshot.
                if not isinstance(cause, Stop) or (not patient and self._status is before):
                    break
        engine.update_model()

    def _save(self, job: Job) -> None:
        self._sentinel.saving = True
        try:
            job.save(self._status or Status.FAILED)
        except Exception as cause:
            self._status = self._status if self._sentinel.signal else Status.FAILED
            self._ended_by(cause)
