"""A fit: epochs of training and validation, with callbacks and checkpoints around them."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Role
from kerasfleet.checkpoint.record import Position, Stage
from kerasfleet.engine.context import RunContext
from kerasfleet.jobs.divergence_report import DivergenceReport, largest_in
from kerasfleet.jobs.job import Job
from kerasfleet.jobs.passes import Pass, Update
from kerasfleet.program.inspection import inspect_step
from kerasfleet.program.layout import keep_fitted_names
from kerasfleet.program.onlookers import has_plain_metrics
from kerasfleet.program.state import updates_so_far
from kerasfleet.program.watching import loss_scale_of
from kerasfleet.r_protocol.errors import DivergenceError
from kerasfleet.r_protocol.requests import Call, ShowEpoch
from kerasfleet.r_protocol.routines import Routine, Status
from kerasfleet.resuming import first_weights
from kerasfleet.resuming.checkpointing import Checkpointer, Progress
from kerasfleet.resuming.passing_over import PassingOver
from kerasfleet.sources import choose
from kerasfleet.sources.arrays import Arrays
from kerasfleet.wire.protocol import Kind


class Fit(Job):
    kind, name = Kind.TRAIN, "training"

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        settings = context.settings
        self._training = self.streams[0]
        self._validation = None
        if settings.validation is not None and settings.validation.kind == "split":
            reader = self.reader("validation", Kind.TEST)
            self._validation = choose.split_off(
                self._training, settings.validation, settings.validation_split, reader
            )
            self.streams.append(self._validation)
        elif settings.validation is not None:
            self._validation = self.open_stream("validation", Kind.TEST, settings.validation)
        # NumPy's stream, like Keras's own shuffling, follows set_random_seed() and is not R's.
        seed = int(np.random.randint(2**31 - 1)) if settings.seed is None else settings.seed
        self._progress = Progress(
            Position(settings.initial_epoch), seed, settings.epochs, self.names
        )
        self._checkpointer = Checkpointer(context, self.callbacks, self.rebuilds, self.randomness)
        self._passing_over: PassingOver | None = None
        self._pass: Pass | None = None  # the latest pass over the training data
        self._ran_out = False
        self._first_updates = 0  # the optimizer's updates before this call's first step
        self._divergence: DivergenceReport | None = None  # once its batch has been looked into
        self._steps_by_epoch: dict[int, int] = {}  # this call's steps up to each epoch's end
        self._series: dict[str, list[Any]] = {}  # each metric's values, as Keras's History has them

    @property
    def history(self) -> list[tuple[int, dict[str, Any]]]:
        return self._progress.logs

    def adopt_history(self, history: list[tuple[int, dict[str, Any]]]) -> None:
        self._progress.logs = history

    def run(self) -> Routine[Status]:
        settings, model = self.settings, self.model
        callbacks, own = self.callbacks, (self._progress.seed, settings.checkpoint is not None)
        is_lock_step = self.kind.value in callbacks.lock_step
        self.driver.divergences.stops_at_bad_loss = callbacks.watches_for_nan and not is_lock_step
        # In a cluster, the first worker's seed and checkpoint hold for all.
        (self._progress.seed, has_checkpoint), *_ = yield from self.context.peers.gather(own)
        if has_checkpoint:
            yield from self._resume()
        progress = self._progress
        for _, logs in progress.logs:
            self._extend_series(logs)
        for stream in self.streams:
            position = progress.position if stream is self._training else None
            stream.source.start_at(progress.seed, settings.initial_epoch, position)
        progress.stopped &= settings.epochs <= progress.epochs
        progress.epochs = settings.epochs
        if self._work_left():
            self.driver.start()
            yield from self.build_for_callbacks(progress.position.epoch, progress.position.step)
        self._checkpointer.prepare_callbacks()
        model.stop_training = False
        model.history = self.callbacks.builtin.History()
        if settings.checkpoint is not None:
            first_weights.note_checkpoint(model.history)
        yield from self.callbacks.attach(model, self.params())
        yield from self.passes.call("on_train_begin", {})
        yield from self._checkpointer.begin_training(self._work_left())
        self._first_updates = updates_so_far(model)
        while self._work_left():
            yield from self._epoch()
        if self._pass is not None and self.driver.has_steps_in_flight:
            yield from self.passes.catch_up(self._pass, last=True)
        elif self._pass is not None and self._pass.update is not Update.MODEL:
            self.mirror.update_model()
        # The checkpoint is from before the last hooks, so a call that loads it runs them again.
        self._checkpointer.write_before_end()
        if self._pass is not None:
            yield from self._insist_on_any_update(self._pass)
        if progress.logs:
            self.program.dialect.finish_training(model)
        model.history.history = self._series
        model.history.epoch = [epoch for epoch, _ in progress.logs]
        model.history.params = self.params()
        yield from self.passes.call("on_train_end", progress.logs[-1][1] if progress.logs else {})
        self._checkpointer.note_final_weights()
        return Status.STOPPED if progress.stopped or self._ran_out else Status.COMPLETED

    def note_snapshot(self) -> None:
        this, progress, steps_held = self._pass, self._progress, self.driver.steps_held
        if this is None or not self.tally.needs_record:
            return
        self.tally.needs_record = False
        self._tell_of_skipped_steps()
        if steps_held:  # A fit that has trained nothing leaves no names behind.
            keep_fitted_names(self.model, self.names)
        if progress.position.stage is Stage.TRAINING:
            step = steps_held + this.offset
            progress.position = self._position(this.epoch, step, Stage.TRAINING)
            progress.awaits_hook = this.awaits_hook
            # If callbacks have begun a step that was not taken, the last mark holds.
            if step >= max(1, this.begun):
                self._checkpointer.mark(progress, steps_held)
                self._checkpointer.write_soon(at_epoch_end=False)

    def snapshot_seconds(self) -> float:
        return super().snapshot_seconds() + self._checkpointer.writer.seconds

    def save(self) -> None:
        self.callbacks.close_files()
        self._forget_lost_epochs()
        self._checkpointer.write(last=True)

    def what_is_kept(self) -> tuple[str, ...]:
        held, position = self.driver.steps_held, self._progress.position
        if not (steps := self._progress.earlier_steps + held):
            return ("The model is as it was before this call.",)
        epochs = self._progress.logs[-1][0] + 1 if self._progress.logs else position.epoch
        kept = f"The model holds {steps} step(s), and {epochs} epoch(s) are finished."
        if lost := self.driver.steps_done - held:
            kept += f" The {lost} step(s) since its last snapshot are lost."
        if folder := self.settings.checkpoint:
            return kept, f"The checkpoint in {folder} has the same. To go on, run this call again."
        return kept, (
            "There is no checkpoint, so keep the model with save_model(). To go on, fit it with "
            f"`initial_epoch = {epochs + 1}`."
        )

    def close(self) -> None:
        self._checkpointer.close()
        super().close()

    def result(self) -> dict[str, Any]:
        logs, divergence = self._progress.logs, self._report_divergence()
        return {
            "divergence": divergence and divergence.for_r(),
            "params": self.params(),
            "epochs": [e + 1 for e, _ in logs],
            "logs": [_with_matrices(x) for _, x in logs],
        }

    def _resume(self) -> Routine[None]:
        self.passes.trail, self.randomness.is_watching = self._checkpointer.trail, True
        if resumed := (yield from self._checkpointer.resume(self.streams, self._progress.seed)):
            self.names.update(resumed.names)
            keep_fitted_names(self.model, self.names)
            self._progress = replace(resumed, names=self.names)

    def _extend_series(self, logs: dict[str, Any]) -> None:
        for name, value in _with_matrices(logs).items():
            self._series.setdefault(name, []).append(value)

    def _forget_lost_epochs(self) -> None:
        """An ending that had to make do with an earlier snapshot has lost the epochs since."""
        progress, held = self._progress, self.driver.steps_held
        kept = [each for each in progress.logs if self._steps_by_epoch.get(each[0], 0) <= held]
        if len(kept) < len(progress.logs):
            progress.logs = kept
            self._series.clear()
            for _, logs in kept:
                self._extend_series(logs)

    def _update_after(self, epoch: int) -> Update:
        """What the end of this epoch's training must bring up to date."""
        has_checkpoints = self.settings.checkpoint is not None
        if not self.context.peers.may_skip_snapshots or self._may_look_at_model(epoch):
            return Update.MODEL
        if self.driver.snapshots.is_costly() and not self._checkpointer.writer.is_wanted():
            return Update.METRICS
        return Update.MODEL if has_checkpoints else Update.SNAPSHOT

    def _may_look_at_model(self, epoch: int) -> bool:
        """Whether any code may do so, from the end of this epoch's training to that of the next."""
        program = self.program
        if any(stream.source.may_see_model for stream in self.streams):
            return True
        if self._validation is not None and self._validates(epoch):
            # A trace sees the model. And a resumed fit repeats a validation from its first state.
            tests = [traced.step for traced in program.steps if traced.step.kind is Kind.TEST]
            roles = {program.state.roles[key] for step in tests for key in step.writes}
            if not tests or roles - {Role.SUMMED}:
                return True
        return not (self.passes.are_callbacks_blind() and has_plain_metrics(program))

    def _work_left(self) -> bool:
        progress = self._progress
        return progress.position.epoch < progress.epochs and not (progress.stopped or self._ran_out)

    def _epoch(self) -> Routine[None]:
        progress, began = self._progress, time.monotonic()
        epoch = progress.position.epoch
        if self._checkpointer.is_resuming:
            resuming = self._checkpointer.resume_epoch(self.streams, self._begin_epoch)
            self._passing_over = yield from resuming
        else:
            yield from self._begin_epoch()
        trained = yield from self._train(epoch)
        if not trained.step:
            return
        validation_logs = {}
        if self._validation is not None and self._validates(epoch):
            if self._passing_over is not None:
                yield from self._passing_over.validation_passes()
            validated = Pass(Kind.TEST, self._validation, epoch, counted=False)
            validated.update = trained.update
            yield from self.evaluate(validated)
            validation_logs = validated.logs
        self._steps_by_epoch[epoch] = steps = self.driver.steps_done
        logs = self.program.epoch_logs(trained.logs, validation_logs)
        if not progress.logs and self.callbacks.appends_to_a_log:
            self._checkpointer.write()  # A fit that starts afresh would log this epoch again.
        try:
            yield from self.passes.call("on_epoch_end", epoch, logs)
        finally:
            progress.logs.append((epoch, {k: np.asarray(v).tolist() for k, v in logs.items()}))
        self._extend_series(progress.logs[-1][1])
        self.model.history.history = self._series
        progress.position = self._position(epoch + 1, 0, Stage.START)
        progress.stopped = bool(self.model.stop_training)
        self._checkpointer.mark(progress, steps)
        self._checkpointer.write_soon(at_epoch_end=True)
        self.advise_on_input()
        seconds = time.monotonic() - began
        logs = progress.logs[-1][1]
        self.notices.show(ShowEpoch(epoch + 1, trained.step, seconds, trained.step_seconds, logs))

    def _begin_epoch(self) -> Routine[None]:
        position = self._progress.position
        self.mirror.reset_metrics()
        yield from self.passes.call("on_epoch_begin", position.epoch, {})
        if position.stage is not Stage.START:
            # The hooks have run for this epoch before, and the checkpoint has what they did.
            yield from self._checkpointer.restore()

    def _train(self, epoch: int) -> Routine[Pass]:
        progress = self._progress
        this = self._pass = Pass(Kind.TRAIN, self._training, epoch, progress.position.step)
        this.awaits_hook = progress.awaits_hook and this.kind.value in self.callbacks.lock_step
        progress.awaits_hook = False
        if progress.position.stage is Stage.VALIDATING:
            this.logs = self.mirror.logs(at_end=True)
            return this
        this.offset = this.step - self.driver.steps_done
        self.tally.needs_record = False
        progress.position = self._position(epoch, this.step, Stage.TRAINING)
        with self._training.in_epoch(epoch):
            yield from self.passes.begin(this)
            while (yield from self.passes.advance(this)):
                self._checkpointer.note_computation()
                self.note_snapshot()
            self.note_snapshot()
            this.update = self._update_after(epoch)
            yield from self.passes.end(this)
            self.note_snapshot()
            if self.tally.bad_step is not None:
                yield from self._stop_at_bad_step(this)
                return this
            self._tell_of_bad_loss(this)
            self.check_not_empty(this)
            stops = not this.step or not self._training.source.restarts
            short = self.warn_if_short(this, "The fit stops here." if stops else "")
        self._ran_out = short and stops
        if this.step:
            progress.position = self._position(epoch, this.step, Stage.VALIDATING)
            self._checkpointer.mark(progress, self.driver.steps_done)
        return this

    def _report_divergence(self) -> DivergenceReport | None:
        bad, this, source = self.tally.bad_step, self._pass, self._training.source
        if self._divergence or bad is None or this is None:
            return self._divergence
        arrays, in_data, largest = bad.arrays, None, None
        if arrays and isinstance(source, Arrays) and source.is_plain_data:
            in_data = source.rows_of(this.epoch, bad.number - 1 + this.offset)
            largest = largest_in(source.all_data.arrays)
        return DivergenceReport(
            this.epoch + 1,
            self._progress.earlier_steps + bad.number,
            self.program.steps[bad.traced].signature.structure,
            arrays,
            in_data,
            self.driver.divergences.has_used_up_scale,
            largest,
        )

    def _explain(self, report: DivergenceReport) -> Routine[DivergenceError]:
        if report.arrays:
            look = partial(inspect_step, self.program, report.structure, report.arrays)
            finding = yield Call(look, "the search for the first value that is not finite")
            report = replace(report, finding=finding)
        self._divergence = report
        if report.has_used_up_scale:  # Otherwise a fit on mended data would learn nothing.
            loss_scale_of(self.model).assign(self.model.optimizer.initial_scale)
        has_checkpoint = self.settings.checkpoint is not None and report.step > 1
        return report.error(self.settings.control.on_nan == "skip", has_checkpoint)

    def _stop_at_bad_step(self, this: Pass) -> Routine[None]:
        """Raises, unless callback_terminate_on_nan() is to end the fit as it would under fit()."""
        self._checkpointer.write_for_good()
        report = self._report_divergence()
        assert report is not None
        error = yield from self._explain(report)
        if not self.callbacks.watches_for_nan:
            raise error
        self.notices.inform("divergence", " ".join([error.message, *error.hints]))
        logs = self.mirror.logs(at_end=True) if this.step else {}
        this.logs, this.step = logs | {"loss": math.nan}, this.step + 1
        yield from self.passes.call("on_train_batch_end", this.step - 1, this.logs)
        self.model.stop_training = True

    def _insist_on_any_update(self, this: Pass) -> Routine[None]:
        """A short fit may end before its scale is used up. No scale mends a loss of NaN or Inf."""
        is_watched = self.settings.control.on_nan != "continue" and not self._divergence
        if not is_watched or self.callbacks.watches_for_nan or loss_scale_of(self.model) is None:
            return
        is_hopeless = not np.isfinite(this.logs.get("loss", 0)).all()
        if not (is_hopeless and updates_so_far(self.model) == self._first_updates):
            return
        step = self._progress.earlier_steps + self.driver.steps_held
        report = DivergenceReport(this.epoch + 1, step, 0, (), has_used_up_scale=True)
        source = self._training.source
        if (
            isinstance(source, Arrays)
            and source.is_plain_data
            and self.context.peers.has_whole_batches
        ):
            rows = source.rows_of(this.epoch, this.step - 1)
            batch = self.program.as_taken(Kind.TRAIN, source.all_data.take(rows))
            arrays = tuple(map(np.array, batch.arrays, (each.dtype for each in batch.types)))
            report = replace(report, structure=batch.structure, arrays=arrays, in_data=rows)
        raise (yield from self._explain(report))

    def _tell_of_bad_loss(self, this: Pass) -> None:
        """If the user's own `train_step` sums up the loss, only its epoch is known."""
        bad, when = self.tally.bad_loss, f"in epoch {this.epoch + 1}"
        if bad is not None and bad.is_last:
            return  # callback_terminate_on_nan() has told the user.
        if bad is not None:
            when = f"at step {self._progress.earlier_steps + bad.number}, {when}"
        elif (
            self.settings.control.on_nan == "continue"
            or self._divergence
            or np.isfinite(this.logs.get("loss", 0)).all()
        ):
            return
        self.notices.inform_once(
            "divergence",
            f"The loss was not finite {when}, though the weights have stayed finite. The fit goes "
            "on, and the history has that loss.",
            topic="loss",
        )

    def _tell_of_skipped_steps(self) -> None:
        if skipped := self.tally.skipped:
            self.notices.inform_once(
                "divergence",
                f"Step {self._progress.earlier_steps + skipped[0]} was left out, since it made the "
                "weights not finite. `fit_report()$incidents` has every such step.",
                topic="skipped",
            )

    def _position(self, epoch: int, step: int, stage: Stage) -> Position:
        return self._training.source.position(epoch, step, stage)

    def _validates(self, epoch: int) -> bool:
        every = self.settings.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every


def _with_matrices(logs: dict[str, Any]) -> dict[str, Any]:
    """Logs are kept as a checkpoint's JSON has them, in which a matrix is a list of lists."""
    return {name: np.array(value) if np.ndim(value) > 1 else value for name, value in logs.items()}
