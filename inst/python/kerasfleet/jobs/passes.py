"""One pass over a stream: an epoch's training, a validation, an evaluation or a prediction."""

from __future__ import annotations

import enum
import math
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

from kerasfleet.batches.labels import first_bad_label
from kerasfleet.cluster.peers import Share
from kerasfleet.errors import BatchError
from kerasfleet.jobs.bundler import Bundler
from kerasfleet.jobs.callbacks import Callbacks
from kerasfleet.jobs.context import RunContext
from kerasfleet.jobs.rebuilds import Rebuilds
from kerasfleet.jobs.trail import Trail
from kerasfleet.program.backend import Traced
from kerasfleet.program.onlookers import is_blind
from kerasfleet.protocol import Kind
from kerasfleet.requests import ShowProgress
from kerasfleet.routines import Routine
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.stream import Stream
from kerasfleet.supervisor.replay import Entry

_STOP_FLAGS = {
    Kind.TRAIN: "stop_training",
    Kind.TEST: "stop_evaluating",
    Kind.PREDICT: "stop_predicting",
}
_PROGRESS_SECONDS = 0.2


class Update(enum.Enum):
    """What the end of a pass brings up to date. It always brings the metrics."""

    MODEL = enum.auto()  # the snapshot, and all of the session's model
    SNAPSHOT = enum.auto()  # the snapshot, and the model's single numbers
    METRICS = enum.auto()  # nothing else


@dataclass
class Pass:
    """`counted` passes are what the user called for, as opposed to a fit's validation."""

    kind: Kind
    stream: Stream
    epoch: int = 0
    step: int = 0  # batches submitted in this epoch, earlier runs included
    counted: bool = True
    limit: int | None = None  # the step at which the pass ends, if that is known
    offset: int = 0  # from the engine's count of steps to `step`
    bundler: Bundler = field(init=False)  # made as the pass begins
    begun: int = 0  # the steps whose beginning the callbacks have been told of
    awaits_hook: bool = False  # whether the callbacks have yet to hear of the last step's end
    update: Update = Update.MODEL
    ran_out: bool = False  # whether the data of every worker has ended
    entries: list[Entry] = field(default_factory=list)  # kept for predictions only
    logs: dict[str, Any] = field(default_factory=dict)
    step_seconds: float | None = None


class Passes:
    """`run` makes a pass. A job that acts on snapshots calls `begin`, `advance` and `end`."""

    def __init__(self, context: RunContext, callbacks: Callbacks, rebuilds: Rebuilds) -> None:
        self.tracing_seconds = 0.0  # time spent on tracing while the trainer had to wait
        self.trail: Trail | None = None  # set only if a checkpoint may need a trail
        self._program, self._engine = context.program, context.engine
        self._notices = context.notices
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        self._checked: set[object] = set()  # the arrays whose labels have all been looked at
        self._progress_at = 0.0 if context.settings.verbose == 1 else math.inf

    def call(self, hook: str, *args: Any) -> Routine[None]:
        """Runs one hook of the callbacks, and sends what it changed to the trainer."""
        for callback in self._callbacks.all:
            yield from self._callbacks.call(callback, hook, *args)
            self._rebuilds.note_changes(callback, hook, args)
        if hook in self._callbacks.hooks:
            began = time.monotonic()
            yield from self._engine.push_changes(self._rebuilds.take(), self.are_callbacks_blind())
            self._callbacks.seconds += time.monotonic() - began

    def are_callbacks_blind(self) -> bool:
        return all(is_blind(callback, self._program) for callback in self._callbacks.all)

    def run(self, this: Pass) -> Routine[None]:
        yield from self.begin(this)
        while (yield from self.advance(this)):
            pass
        yield from self.end(this)

    def begin(self, this: Pass) -> Routine[None]:
        engine, stream = self._engine, this.stream
        engine.begin_pass()
        this.bundler = Bundler(stream, this.epoch, self.trail)
        yield from stream.begin(this.epoch)
        this.limit = yield from engine.peers.begin_pass(stream, this.epoch, this.step)
        if self.trail is not None:
            self.trail.begin(stream, this.epoch, this.step)

    def advance(self, this: Pass) -> Routine[bool]:
        """Waits a moment, submits a bundle or ends a step. Returns whether the pass goes on.

        After a snapshot has come, it returns before any more of the user's code runs.
        """
        if self._has_diverged(this):
            return False
        if this.awaits_hook:
            return (yield from self._end_batch(this))
        left = sys.maxsize if this.limit is None else this.limit - this.step
        if left <= 0:
            return False
        room = self._engine.room_for(this.kind)
        has_snapshot = yield from self._poll(this, wait=not room)
        if has_snapshot or not room:
            return True
        if self._engine.activity.guard_tripped:
            yield from self._take_snapshot(this)  # The step may be a bad one, and be left out.
            return not self._engine.activity.guard_tripped
        return (yield from self._step(this, min(room, left)))

    def wait_for_steps(self, this: Pass) -> Routine[None]:
        """Waits for all that was submitted, and makes the pass's `update`."""
        if this.update is Update.MODEL:
            yield from self.catch_up(this)
        elif this.update is Update.SNAPSHOT:
            yield from self._take_snapshot(this)
            self._engine.update_metrics_and_scalars()
        else:
            yield from self._engine.update_metrics(lambda: self._poll(this, wait=True))

    def end(self, this: Pass) -> Routine[None]:
        """A pass that has diverged ends with the model as it was before the bad step."""
        yield from self.wait_for_steps(this)
        activity = self._engine.activity
        if self._has_diverged(this):
            self._engine.update_model()
            this.step, this.awaits_hook = activity.steps_held + this.offset, False
            return
        this.step_seconds = activity.step_seconds
        if activity.guard_tripped:  # The loss is NaN, and the trainer has skipped the later steps.
            this.step = activity.steps_done + this.offset
            logs = self._program.logs(activity.latest)
            yield from self.call("on_train_batch_end", this.step - 1, logs)
        if this.step:
            this.logs = self._program.logs(activity.latest, at_end=True)
        if self.trail is not None:
            in_lock_step = this.kind.value in self._callbacks.lock_step
            self.trail.end(this.stream, this.step, this.ran_out, in_lock_step)
        yield from this.stream.end()

    def catch_up(self, this: Pass, last: bool = False) -> Routine[None]:
        """Waits for all that was submitted, and brings the session's model up to date."""
        yield from self._take_snapshot(this, last)
        self._engine.update_model()

    def _has_diverged(self, this: Pass) -> bool:
        return this.kind is Kind.TRAIN and self._engine.activity.bad_step is not None

    def _take_snapshot(self, this: Pass, last: bool = False) -> Routine[None]:
        self._engine.request_snapshot(last)
        while self._engine.activity.awaits_snapshot:
            yield from self._poll(this, wait=True)

    def _step(self, this: Pass, most: int) -> Routine[bool]:
        """Submits the next batch, or a bundle of up to `most`. Returns whether there was one."""
        lock_step = this.kind.value in self._callbacks.lock_step
        guarded = this.kind is Kind.TRAIN and self._callbacks.watches_for_nan and not lock_step
        # In lock-step or under the guard, any step may be the last.
        batch = yield from this.bundler.take(this.step, 1 if lock_step or guarded else most)
        share = yield from self._engine.peers.share(this.stream, this.kind, batch, lock_step)
        entry = guard = None
        if share is not None:
            if lock_step:
                this.begun = this.step + 1
                yield from self.call(f"on_{this.kind.value}_batch_begin", this.step, {})
            traced, share = yield from self._traced_for(this, share)
            share = self._with_good_labels(this, traced, share)
            guard = self._program.loss_key() if guarded else None
            entry = yield from self._engine.submit(traced, share, this.counted, guard)
        if share is None or entry is None:
            this.ran_out = True
            return False
        this.step += entry.batches
        this.bundler.put_back(share.batch.after(entry.batches))
        if this.kind is Kind.PREDICT:
            this.entries.append(entry)
        if lock_step or (guarded and guard is None):
            this.awaits_hook = True
            yield from self.catch_up(this)
        return True

    def _traced_for(self, this: Pass, share: Share) -> Routine[tuple[Traced, Share]]:
        """Finds or traces the step for a batch. Tracing may show that the batch must be adapted."""
        program, stream = self._program, this.stream
        is_first, began = not program.steps, time.monotonic()
        try:
            if (traced := program.find(this.kind, share.traced_for)) is not None:
                return traced, share
            fixed_rows = stream.source.fixed_rows
            traced = yield from self._engine.trace_for(this.kind, share.traced_for, fixed_rows)
            self.tracing_seconds += 0 if is_first else time.monotonic() - began
            return traced, replace(share, batch=program.as_taken(this.kind, share.batch))
        except BatchError as error:
            count = share.batch.count + this.bundler.kept_batches
            raise stream.about_latest(error, count) from error.__cause__

    def _with_good_labels(self, this: Pass, traced: Traced, share: Share) -> Share:
        """The batches before the first label that is out of range. If there are none, it raises."""
        stream, batch = this.stream, share.batch
        if not traced.labels:
            return share
        if isinstance(source := stream.source, Arrays) and source.is_plain_data:
            if (stream.name, traced.labels) not in self._checked:
                self._checked.add((stream.name, traced.labels))
                all_data = self._program.as_taken(this.kind, source.all_data)
                if bad := first_bad_label(all_data, traced.labels):
                    error = bad.error(all_data.rows)
                    text = f"The {stream.name} data cannot be used. {error.message}"
                    raise BatchError(text, *error.hints)
            return share
        if not share.rows or (bad := first_bad_label(batch, traced.labels)) is None:
            return share
        if not (good := bad.row // batch.rows):
            raise stream.about_latest(
                bad.error(batch.rows), batch.count + this.bundler.kept_batches
            )
        this.bundler.put_back(batch.after(good))
        return replace(share, batch=batch.first(good))

    def _end_batch(self, this: Pass) -> Routine[bool]:
        """Tells the callbacks of the last step's end. Returns whether the pass goes on."""
        program = self._program
        logs = program.logs(self._engine.activity.latest)
        if this.entries and isinstance(predictions := this.entries[-1].result, tuple):
            logs = program.dialect.prediction_logs(program.predictions([predictions]))
        yield from self.call(f"on_{this.kind.value}_batch_end", this.step - 1, logs)
        this.awaits_hook = False
        return not getattr(program.model, _STOP_FLAGS[this.kind], False)

    def _poll(self, this: Pass, wait: bool) -> Routine[bool]:
        """As `Engine.poll`, and moves the progress bar."""
        has_snapshot = yield from self._engine.poll(wait)
        if time.monotonic() >= self._progress_at:
            self._progress_at = time.monotonic() + _PROGRESS_SECONDS
            step, stream = max(0, this.step - self._engine.activity.backlog), this.stream
            logs = self._engine.running_logs()
            self._notices.show(ShowProgress(stream.name, this.epoch + 1, step, stream.steps, logs))
        return has_snapshot
