"""One pass over a stream: an epoch's training, a validation, an evaluation or a prediction."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

from kerasfleet.batches.batch import Batch
from kerasfleet.cluster.batches import ClusterBatches
from kerasfleet.errors import BatchError
from kerasfleet.jobs.callbacks import Callbacks
from kerasfleet.jobs.context import RunContext
from kerasfleet.jobs.rebuilds import Rebuilds
from kerasfleet.jobs.trail import Trail
from kerasfleet.program.backend import Traced
from kerasfleet.protocol import Kind
from kerasfleet.requests import ShowProgress
from kerasfleet.routines import Routine
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.sources.stream import Stream
from kerasfleet.supervisor.replay import Entry

_STOP_FLAGS = {
    Kind.TRAIN: "stop_training",
    Kind.TEST: "stop_evaluating",
    Kind.PREDICT: "stop_predicting",
}
_PROGRESS_SECONDS = 0.2


@dataclass
class Pass:
    """`counted` passes are what the user called for, as opposed to a fit's validation."""

    kind: Kind
    stream: Stream
    epoch: int = 0
    step: int = 0  # batches submitted in this epoch, earlier runs included
    counted: bool = True
    left_over: Batch | None = None  # of a bundle, since other workers had fewer batches
    begun: int = 0  # the steps whose beginning callbacks have been told of
    awaits_hook: bool = False  # whether they have yet to hear of the last one's end
    drained: bool = False  # whether this worker's data has ended
    ran_out: bool = False  # whether that of all workers has
    entries: list[Entry] = field(default_factory=list)  # kept for predictions only
    logs: dict[str, Any] = field(default_factory=dict)
    step_seconds: float | None = None


class Passes:
    def __init__(self, context: RunContext, callbacks: Callbacks, rebuilds: Rebuilds) -> None:
        self.tracing_seconds = 0.0  # after the first step, and so while the trainer waits
        self.trail: Trail | None = None  # if a checkpoint may need one
        self._program, self._engine = context.program, context.engine
        self._notices = context.notices
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        self._cluster = ClusterBatches(self._engine.gather) if context.team.size > 1 else None
        self._progress_at = 0.0
        self._current: Pass | None = None
        if context.settings.verbose == 1:
            self._engine.call_at_polls(self._show_progress)

    def call(self, hook: str, *args: Any) -> Routine[None]:
        """Runs one hook of the callbacks, and sends what it changed to the trainer."""
        for callback in self._callbacks.all:
            yield from self._callbacks.call(callback, hook, *args)
            self._rebuilds.note_changes(callback, hook, args)
        if hook in self._callbacks.hooks:
            began = time.monotonic()
            yield from self._engine.push_changes(self._rebuilds.take())
            self._callbacks.count_seconds(time.monotonic() - began)

    def run(self, this: Pass) -> Routine[None]:
        engine, stream = self._engine, this.stream
        first_step, steps_before = this.step, engine.steps_done
        engine.begin_pass()
        # Each worker knows only the length of its own data, so a cluster goes on to the end.
        limit = stream.steps if stream.steps_given or self._cluster is None else None
        self._current = this
        yield from stream.begin(this.epoch)
        if self._cluster is not None:
            yield from self._cluster.begin(stream, this.epoch, this.step, limit)
        if self.trail is not None:
            self.trail.begin(stream, this.epoch, this.step)
        goes_on = not this.awaits_hook or (yield from self._end_batch(this, None))
        while goes_on and (limit is None or this.step < limit):
            most = yield from engine.make_room(this.kind)
            most = most if limit is None else min(most, limit - this.step)
            goes_on = not engine.guard_tripped and (yield from self._step(this, most))
        yield from engine.barrier()
        self._current, this.step_seconds = None, engine.step_seconds
        if engine.guard_tripped:  # The loss is NaN, and the trainer has skipped the later batches.
            this.step = first_step + engine.steps_done - steps_before
            logs = self._program.logs(engine.latest)
            yield from self.call("on_train_batch_end", this.step - 1, logs)
        if this.step:
            this.logs = self._program.logs(engine.latest, at_end=True)
        if self.trail is not None:
            self.trail.end(stream, this.step, this.ran_out)
        yield from stream.end()

    def _step(self, this: Pass, most: int) -> Routine[bool]:
        """Submits the next batch, or a bundle of up to `most`. Returns whether the pass goes on."""
        engine, program = self._engine, self._program
        lock_step = this.kind.value in self._callbacks.lock_step
        guarded = this.kind is Kind.TRAIN and self._callbacks.watches_for_nan and not lock_step
        # In lock-step or under the guard, any step may be the last.
        batch = this.left_over or (yield from self._draw(this, 1 if lock_step or guarded else most))
        this.drained, rows = batch is None, batch.rows if batch else 0
        batch = batch and self._as_taken(this, batch)
        if self._cluster is not None:
            batch = yield from self._cluster.fill(this.stream, batch, must_know=lock_step)
        traced_for = batch and batch.first()
        if batch is not None and self._cluster is not None and program.backend.exact_shapes:
            traced_for = yield from self._cluster.whole(batch, rows)
            batch = batch if rows or traced_for is None else traced_for.take(slice(1))
        if batch is None or traced_for is None:
            this.ran_out = True
            return False
        if lock_step:
            this.begun = this.step + 1
            yield from self.call(f"on_{this.kind.value}_batch_begin", this.step, {})
        try:
            if (traced := program.find(this.kind, traced_for)) is None:
                traced = yield from self._trace(this, traced_for)
                batch = program.as_taken(this.kind, batch)
        except BatchError as error:
            raise this.stream.about_latest(error, batch.count) from error.__cause__
        guard = program.loss_key() if guarded else None
        entry: Entry | None
        if self._cluster is None:
            entry = engine.submit(traced, batch, this.counted, guard)
        else:
            entry = yield from engine.submit_together(traced, batch, rows, this.counted, guard)
        if entry is None:
            this.ran_out = True
            return False
        this.step += entry.batches
        this.left_over = batch.after(entry.batches)
        if this.kind is Kind.PREDICT:
            this.entries.append(entry)
        if lock_step or (guarded and guard is None):
            return (yield from self._end_batch(this, entry))
        return True

    def _draw(self, this: Pass, most: int) -> Routine[Batch | None]:
        stream, trail, batch = this.stream, self.trail, None
        if not this.drained:
            is_single = trail is not None and trail.needs_single_batch(stream, this.step)
            batch = yield from stream.draw(this.epoch, this.step, 1 if is_single else most)
        if trail is not None:
            yield from trail.note_draw(stream, this.epoch, this.step, batch is not None)
        return batch

    def _as_taken(self, this: Pass, batch: Batch) -> Batch:
        if self._cluster is None or batch.adaptation is None:
            return self._program.as_taken(this.kind, batch)
        # The workers compare their batches before they trace, so each batch must be final now.
        fixed_rows = this.stream.source.fixed_rows
        without_pending_calls(lambda: self._program.try_out(this.kind, batch.first(), fixed_rows))
        return replace(self._program.as_taken(this.kind, batch), adaptation=None)

    def _end_batch(self, this: Pass, entry: Entry | None) -> Routine[bool]:
        """Returns whether the pass goes on. There is no `entry` if an earlier run took the step."""
        this.awaits_hook = True
        yield from self._engine.barrier()
        logs = self._program.logs(self._engine.latest)
        if entry is not None and isinstance(entry.result, tuple):
            logs = self._program.dialect.prediction_logs(self._program.predictions([entry.result]))
        yield from self.call(f"on_{this.kind.value}_batch_end", this.step - 1, logs)
        this.awaits_hook = False
        self._engine.announce_snapshot()  # What the callbacks have changed belongs to this step.
        return not getattr(self._program.model, _STOP_FLAGS[this.kind], False)

    def _trace(self, this: Pass, batch: Batch) -> Routine[Traced]:
        first, began = not self._program.steps, time.monotonic()
        traced = yield from self._engine.trace_for(this.kind, batch, this.stream.source.fixed_rows)
        if not first:
            self.tracing_seconds += time.monotonic() - began
        return traced

    def _show_progress(self) -> None:
        this = self._current
        if this is None or time.monotonic() < self._progress_at:
            return
        self._progress_at = time.monotonic() + _PROGRESS_SECONDS
        step, stream = max(0, this.step - self._engine.backlog), this.stream
        logs = self._engine.running_logs()
        self._notices.show(ShowProgress(stream.name, this.epoch + 1, step, stream.steps, logs))
