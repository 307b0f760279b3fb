"""One pass over a stream: an epoch's training, a validation, an evaluation or a prediction."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from kerasfleet.batches.batch import Batch
from kerasfleet.errors import BatchError
from kerasfleet.program.program import Traced
from kerasfleet.protocol import Kind, Xla
from kerasfleet.routines import Routine
from kerasfleet.session.callbacks import Callbacks
from kerasfleet.session.engine import Engine
from kerasfleet.session.lending import Lender
from kerasfleet.session.notices import Notices
from kerasfleet.session.rebuilds import Rebuilds
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.sources.stream import Stream
from kerasfleet.supervisor.replay import Entry

_STOP_FLAGS = {
    Kind.TRAIN: "stop_training",
    Kind.TEST: "stop_evaluating",
    Kind.PREDICT: "stop_predicting",
}
_PROGRESS_SECONDS = 0.2
_ABOUT_BATCH_NORM = (
    "Each replica's batch normalisation takes the statistics of its own rows, so the result "
    "differs from one device's. `fleet_control(sync_batch_norm = TRUE)` uses the whole batch's."
)
_ABOUT_XLA = "`jit_compile = TRUE` has no effect on several replicas: XLA is only used on one."


@dataclass
class Pass:
    """`counted` passes are what the user called for, as opposed to a fit's validation."""

    kind: Kind
    stream: Stream
    epoch: int = 0
    step: int = 0  # batches submitted in this epoch, earlier runs included
    counted: bool = True
    drained: bool = False  # whether this worker's data has ended
    ran_out: bool = False  # whether that of all workers has
    entries: list[Entry] = field(default_factory=list)  # kept for predictions only
    logs: dict[str, Any] = field(default_factory=dict)


class Passes:
    def __init__(
        self,
        engine: Engine,
        callbacks: Callbacks,
        rebuilds: Rebuilds,
        notices: Notices,
        verbose: int,
    ) -> None:
        self.tracing_seconds = 0.0
        self._engine = engine
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        self._notices = notices
        self._lender = Lender(engine)
        self._progress_at = 0.0
        self._current: Pass | None = None
        if verbose == 1:
            engine.on_poll = self._show_progress

    def call(self, hook: str, *args: Any) -> Routine[None]:
        """Runs one hook of the callbacks, and sends what it changed to the trainer."""
        for callback in self._callbacks.all:
            yield from self._callbacks.call(callback, hook, *args)
            self._rebuilds.look(callback, hook, args)
        if hook in self._callbacks.hooks:
            began = time.monotonic()
            yield from self._engine.push_changes(self._rebuilds.take())
            self._callbacks.seconds += time.monotonic() - began

    def run(self, this: Pass) -> Routine[None]:
        engine, stream, supervisor = self._engine, this.stream, self._engine.supervisor
        first_step, steps_before = this.step, supervisor.steps_done
        supervisor.progress, supervisor.halted = None, False
        # Each worker knows only the length of its own data, so a cluster goes on to the end.
        limit = stream.steps if stream.steps_given or engine.team.size == 1 else None
        self._current = this
        yield from stream.begin(this.epoch)
        while limit is None or this.step < limit:
            yield from engine.make_room()
            if supervisor.halted or not (yield from self._step(this)):
                break
        yield from engine.barrier()
        self._current = None
        if supervisor.halted:
            this.step = first_step + supervisor.steps_done - steps_before
            logs = engine.program.logs(engine.snapshots.latest)
            yield from self.call("on_train_batch_end", this.step - 1, logs)
        if this.step:
            this.logs = engine.program.logs(engine.snapshots.latest, at_end=True)
        yield from stream.end()

    def _step(self, this: Pass) -> Routine[bool]:
        """Draws one batch and submits it. Returns whether the pass goes on."""
        engine, program = self._engine, self._engine.program
        lock_step = this.kind.value in self._callbacks.lock_step
        guarded = this.kind is Kind.TRAIN and self._callbacks.watches_for_nan and not lock_step
        batch = None if this.drained else (yield from this.stream.draw(this.epoch, this.step))
        this.drained, rows = batch is None, batch.rows if batch else 0
        batch = yield from self._lender.fill(this.stream, batch)
        if batch is None or (lock_step and not any((yield from engine.gather(rows)))):
            this.ran_out = True
            return False
        if lock_step:
            yield from self.call(f"on_{this.kind.value}_batch_begin", this.step, {})
        traced = program.find(this.kind, batch) or (yield from self._trace(this, batch))
        if rows and program.awaits_check(traced):
            self._check(traced, batch)
        guard = program.loss_key() if guarded else None
        entry = yield from engine.submit(traced, batch, rows, this.counted, guard)
        if entry is None:
            this.ran_out = True
            return False
        this.step += 1
        if this.kind is Kind.PREDICT:
            this.entries.append(entry)
        if lock_step or (guarded and guard is None):
            yield from self._end_batch(this, entry)
            return not getattr(program.model, _STOP_FLAGS[this.kind], False)
        return True

    def _end_batch(self, this: Pass, entry: Entry) -> Routine[None]:
        engine = self._engine
        yield from engine.barrier()
        logs = engine.program.logs(engine.snapshots.latest)
        if isinstance(entry.result, tuple):
            logs = {"outputs": engine.program.predictions(list(entry.result))}
        yield from self.call(f"on_{this.kind.value}_batch_end", this.step - 1, logs)
        engine.snapshots.on_commit()  # What the callbacks have changed belongs to this step.

    def _trace(self, this: Pass, batch: Batch) -> Routine[Traced]:
        engine, began = self._engine, time.monotonic()
        first = not engine.program.steps
        try:
            traced = without_pending_calls(lambda: engine.program.trace_for(this.kind, batch))
        except BatchError as error:
            raise this.stream.about_latest(error) from error.__cause__
        yield from engine.load(traced)
        if not first:
            self.tracing_seconds += time.monotonic() - began
        if traced.normalises_by_replica:
            self._notices.inform_once_a_session("batch_norm", _ABOUT_BATCH_NORM)
        if engine.program.xla is Xla.ON and not traced.step.xla:
            self._notices.inform_once("xla", _ABOUT_XLA, topic="xla")
        return traced

    def _check(self, traced: Traced, batch: Batch) -> None:
        began = time.monotonic()
        without_pending_calls(lambda: self._engine.program.check(traced, batch))
        if self._engine.supervisor.watchdog.warm:
            self.tracing_seconds += time.monotonic() - began

    def _show_progress(self) -> None:
        this, supervisor = self._current, self._engine.supervisor
        if this is None or time.monotonic() < self._progress_at:
            return
        self._progress_at = time.monotonic() + _PROGRESS_SECONDS
        logs = {}
        if (reading := supervisor.progress) is not None:
            self._engine.program.state.write(reading.values)
            logs = self._engine.program.logs(reading)
        self._notices.show(
            "progress",
            phase=this.stream.name,
            epoch=this.epoch + 1,
            step=max(0, this.step - supervisor.backlog),
            steps=this.stream.steps,
            logs=logs,
        )
