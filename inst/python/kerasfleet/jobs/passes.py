"""One pass over a stream: an epoch's training, a validation, an evaluation or a prediction."""

from __future__ import annotations

import enum
import math
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

from kerasfleet.batches.labels import first_bad_label
from kerasfleet.cluster.peers import Share, Steps
from kerasfleet.engine.context import RunContext
from kerasfleet.jobs.bundler import Bundler
from kerasfleet.jobs.tally import Tally
from kerasfleet.program.backend import Traced
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.program.onlookers import is_blind
from kerasfleet.r_protocol.errors import BatchError
from kerasfleet.r_protocol.requests import ShowProgress
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming.rebuilds import Rebuilds
from kerasfleet.resuming.trail import Trail
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.stream import Stream
from kerasfleet.supervisor.events import SnapshotReady
from kerasfleet.supervisor.timekeeper import Stopwatch
from kerasfleet.wire.protocol import Kind, Read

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
    offset: int = 0  # from the driver's count of steps to `step`
    bundler: Bundler = field(init=False)  # made as the pass begins
    begun: int = 0  # the steps whose beginning the callbacks have been told of
    awaits_hook: bool = False  # whether the callbacks have yet to hear of the last step's end
    update: Update = Update.MODEL
    ran_out: bool = False  # whether the data of every worker has ended
    logs: dict[str, Any] = field(default_factory=dict)
    shown_logs: dict[str, Any] = field(default_factory=dict)  # those in the progress bar
    step_seconds: float | None = None


class Passes:
    """`run` makes a pass. A job that acts on snapshots calls `begin`, `advance` and `end`."""

    def __init__(
        self, context: RunContext, callbacks: Callbacks, rebuilds: Rebuilds, tally: Tally
    ) -> None:
        self.tracing_seconds = 0.0  # time spent on tracing while the trainer had to wait
        self.trail: Trail | None = None  # set only if a checkpoint may need a trail
        self._program, self._driver, self._mirror = context.program, context.driver, context.mirror
        self._peers, self._notices = context.peers, context.notices
        self._tally = tally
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
            yield from self._mirror.push_changes(self._rebuilds.take(), self.are_callbacks_blind())
            self._callbacks.seconds += time.monotonic() - began

    def are_callbacks_blind(self) -> bool:
        return all(is_blind(callback, self._program) for callback in self._callbacks.all)

    def run(self, this: Pass) -> Routine[None]:
        yield from self.begin(this)
        while (yield from self.advance(this)):
            pass
        yield from self.end(this)

    def begin(self, this: Pass) -> Routine[None]:
        stream = this.stream
        self._tally.progress, self._driver.times.stopwatch = None, Stopwatch()
        this.bundler = Bundler(stream, this.epoch, self.trail)
        yield from stream.begin(this.epoch)
        this.limit = yield from self._peers.begin_pass(stream, this.epoch, this.step)
        if self.trail is not None:
            self.trail.begin(stream, this.epoch, this.step)

    def advance(self, this: Pass) -> Routine[bool]:
        """Waits a moment, submits a bundle or ends a step. Returns whether the pass goes on.

        After a snapshot has come, it returns before any more of the user's code runs.
        """
        if this.kind is Kind.TRAIN and self._tally.has_stopped:
            return False
        if this.awaits_hook:
            return (yield from self._end_batch(this))
        left = sys.maxsize if this.limit is None else this.limit - this.step
        if left <= 0:
            return False
        room = self._driver.room_for(this.kind)
        has_snapshot = yield from self._poll(this, wait=not room)
        if has_snapshot or not room:
            return True
        return (yield from self._step(this, min(room, left)))

    def wait_for_steps(self, this: Pass) -> Routine[None]:
        """Waits for all that was submitted, and makes the pass's `update`."""
        if this.update is Update.MODEL:
            yield from self.catch_up(this)
        elif this.update is Update.SNAPSHOT:
            self._driver.snapshots.request(Read())
            yield from self._wait_for_answers(this)
            self._mirror.update_metrics_and_scalars()
        else:
            self._driver.snapshots.request_metrics()
            yield from self._wait_for_answers(this)

    def end(self, this: Pass) -> Routine[None]:
        """A pass that has diverged ends with the model as it was before the bad step."""
        yield from self.wait_for_steps(this)
        has_stopped = this.kind is Kind.TRAIN and self._tally.has_stopped
        if has_stopped:
            self._mirror.update_model()
            this.step, this.awaits_hook = self._driver.steps_held + this.offset, False
            if self._tally.bad_step is not None:
                return
            yield from self.call("on_train_batch_end", this.step - 1, self._mirror.logs())
            self._program.model.stop_training = True
        this.step_seconds = self._driver.times.stopwatch.step_seconds
        if this.step:
            this.logs = self._mirror.logs(at_end=True)
        if self.trail is not None:
            in_lock_step = this.kind.value in self._callbacks.lock_step
            self.trail.end(this.stream, this.step, this.ran_out and not has_stopped, in_lock_step)
        yield from this.stream.end()

    def catch_up(self, this: Pass, last: bool = False) -> Routine[None]:
        """Waits for all that was submitted, and brings the session's model up to date.

        After the `last` time, no step may be submitted.
        """
        self._driver.snapshots.request(Read(last=last))
        yield from self._wait_for_answers(this)
        self._mirror.update_model()

    def _wait_for_answers(self, this: Pass) -> Routine[None]:
        while self._driver.snapshots.is_waiting:
            yield from self._poll(this, wait=True)

    def _tells_each_step(self, this: Pass) -> bool:
        """Whether callbacks must hear of a step's end before the next step begins.

        callback_terminate_on_nan() needs that only if the trainer cannot watch the loss for it.
        """
        wants_loss = this.kind is Kind.TRAIN and self._callbacks.watches_for_nan
        is_lock_step = this.kind.value in self._callbacks.lock_step
        return is_lock_step or (wants_loss and not self._program.sums_its_loss())

    def _step(self, this: Pass, most: int) -> Routine[bool]:
        """Submits the next batch, or a bundle of up to `most`. Returns whether there was one."""
        lock_step, count = this.kind.value in self._callbacks.lock_step, 0
        batch = yield from this.bundler.take(this.step, 1 if self._tells_each_step(this) else most)
        share = yield from self._peers.share(this.stream, this.kind, batch, lock_step)
        if share is not None:
            if lock_step:
                this.begun = this.step + 1
                yield from self.call(f"on_{this.kind.value}_batch_begin", this.step, {})
            traced, share = yield from self._traced_for(this, share)
            if this.kind is Kind.TRAIN and self._driver.divergences.has_stopped:
                return True  # The event that says why is on its way.
            share = self._with_good_labels(this, traced, share)
            count = yield from self._submit(this, traced, share)
        if share is None or not count:
            this.ran_out = True
            return False
        this.step += count
        this.bundler.put_back(share.batch.after(count))
        if self._tells_each_step(this):
            this.awaits_hook = True
            yield from self.catch_up(this)
        return True

    def _submit(self, this: Pass, traced: Traced, share: Share) -> Routine[int]:
        """Submits as many batches as each worker with rows has. Returns that number, or 0."""
        count, driver, step = 0, self._driver, traced.step

        def submit(steps: Steps) -> None:
            nonlocal count
            count, rows = steps.count, (share.rows, steps.all_rows)
            batch, dtypes = share.batch.first(count), traced.signature.dtypes
            driver.submit(step, batch, dtypes, rows, this.counted, steps.snapshot)

        own = Steps((share.rows,), share.batch.count, step.plan, driver.snapshots.due())
        yield from self._peers.agree_on_steps(own, submit)
        return count

    def _traced_for(self, this: Pass, share: Share) -> Routine[tuple[Traced, Share]]:
        """Finds or traces the step for a batch. Tracing may show that the batch must be adapted."""
        program, stream = self._program, this.stream
        is_first, began = not program.steps, time.monotonic()
        try:
            if (traced := program.find(this.kind, share.traced_for)) is not None:
                return traced, share
            fixed_rows = stream.source.fixed_rows
            traced = yield from self._mirror.trace_for(this.kind, share.traced_for, fixed_rows)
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
        program, logs = self._program, self._mirror.logs()
        if last := self._tally.predictions[-1:]:
            logs = program.dialect.prediction_logs(program.predictions(last))
        yield from self.call(f"on_{this.kind.value}_batch_end", this.step - 1, logs)
        # What the callbacks have changed belongs to this step, so a checkpoint must have it too.
        this.awaits_hook, self._tally.needs_record = False, True
        return not getattr(program.model, _STOP_FLAGS[this.kind], False)

    def _poll(self, this: Pass, wait: bool) -> Routine[bool]:
        """Acts on the driver's events. Returns whether a snapshot has come."""
        events = yield from self._driver.poll(wait)
        self._tally.take(events)
        if time.monotonic() >= self._progress_at:
            self._progress_at = time.monotonic() + _PROGRESS_SECONDS
            self._show_progress(this)
        return any(isinstance(event, SnapshotReady) for event in events)

    def _show_progress(self, this: Pass) -> None:
        reading, self._tally.progress = self._tally.progress, None
        if reading is not None:
            self._program.state.write(reading.values)
            this.shown_logs = self._program.logs(reading)
        step, stream = max(0, this.step - self._driver.backlog), this.stream
        logs = this.shown_logs
        self._notices.show(ShowProgress(stream.name, this.epoch + 1, step, stream.steps, logs))
