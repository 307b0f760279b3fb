"""Joins the program, the feed and the trainer: runs batches, and keeps the model in step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kerasfleet import bundles
from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.cluster.peers import ClusterPeers, Peers, Share, Steps
from kerasfleet.cluster.team import Team
from kerasfleet.engine.activity import Activity
from kerasfleet.engine.divergences import Divergences
from kerasfleet.engine.labels import with_advice_on_labels
from kerasfleet.engine.restarts import Restarts
from kerasfleet.engine.snapshots import Snapshots
from kerasfleet.feed.store import Feed
from kerasfleet.notices import Notices
from kerasfleet.program.backend import Traced, UnsplittableError
from kerasfleet.program.onlookers import has_plain_metrics
from kerasfleet.program.program import Program
from kerasfleet.program.watching import keys_to_watch, loss_scale_of
from kerasfleet.protocol import Assign, Clear, Kind, Load, Read, Reading, RunStep, Step
from kerasfleet.requests import OpenSources, Print, Wait
from kerasfleet.routines import SLICE, Routine, at_once
from kerasfleet.settings import Settings
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.values import Array, Copies, Role

_DATASET_SLICE = 0.001  # A dataset's call of R is only served when a wait ends.


class Engine:
    def __init__(
        self,
        program: Program,
        supervisor: Supervisor,
        feed: Feed,
        team: Team,
        settings: Settings,
        notices: Notices,
    ) -> None:
        self._program = program
        self._supervisor = supervisor
        self._feed = feed
        self._notices = notices
        self._prefetch = settings.control.prefetch
        self._has_later_epochs = settings.epochs - settings.initial_epoch > 1
        self._in_cluster = team.size > 1
        self.peers = (
            ClusterPeers(program, team, self._until, notices) if team.size > 1 else Peers(program)
        )
        self._on_nan = settings.control.on_nan
        self._divergences = Divergences(supervisor, feed, skips=self._on_nan == "skip")
        self._snapshots = Snapshots(supervisor, feed, team, program.state.roles, self._divergences)
        self._restarts = Restarts(supervisor, team, settings.env, notices)
        kinds = [data.kind for data in (settings.data, settings.validation) if data]
        self._slice = _DATASET_SLICE if "dataset" in kinds else SLICE
        self._loaded: set[str] = set()  # the keys of the variables that the trainer has
        self._last_runs: dict[Kind, tuple[int, int]] = {}  # the step's number, the batch's size
        self._yielded_at = time.monotonic()
        # A generator may call the model. With a seed, what it gets must not depend on timing.
        self._may_update_in_pass = settings.seed is None or settings.data.kind == "arrays"
        self._update_seconds = 0.0

    # What has happened so far

    @property
    def activity(self) -> Activity:
        supervisor, snapshots = self._supervisor, self._snapshots
        return Activity(
            devices=supervisor.devices,
            incidents=tuple(supervisor.incidents),
            effort=supervisor.effort,
            update_seconds=self._update_seconds,
            has_trainer=supervisor.alive,
            has_run_a_step=supervisor.watchdog.warm,
            has_steps_in_flight=supervisor.log.counted_runs > 0,
            steps_held=supervisor.log.steps,
            steps_done=supervisor.steps_done,
            backlog=supervisor.backlog,
            step_seconds=supervisor.stopwatch.step_seconds,
            guard_tripped=supervisor.guard_tripped,
            snapshot_cost=snapshots.cost,
            snapshots=snapshots.count,
            awaits_snapshot=bool(snapshots.pending),
            latest=snapshots.latest,
            skipped=self._divergences.skipped,
            bad_step=self._divergences.stopped_at,
            bad_loss_at=self._divergences.bad_loss_at,
        )

    def snapshot(self) -> dict[str, Copies]:
        return self._supervisor.log.state()

    def has_used_up_scale(self) -> bool:
        return self._divergences.has_used_up_scale

    def running_logs(self) -> dict[str, Any]:
        """The logs as the trainer last told them, for a progress bar."""
        if (reading := self._supervisor.progress) is None:
            return {}
        self._program.state.write(reading.values)
        return self._program.logs(reading)

    # Running batches

    def start(self) -> None:
        self._restarts.start()
        self._notices.post(OpenSources())

    def lasting_array(
        self, shape: tuple[int, ...], dtype: str, helps_nearby: bool
    ) -> Routine[Array | None]:
        """An `Allocate`. A far trainer keeps any array that a later epoch would send again."""
        helps_far = self._has_later_epochs and self._supervisor.launcher is not None
        if not (helps_nearby or helps_far):
            return at_once(None)
        return self._feed.lasting_array(shape, dtype, may_spill=helps_far)

    def begin_pass(self) -> None:
        self._supervisor.begin_pass()

    def room_for(self, kind: Kind) -> int:
        """How many batches may now come in one bundle. It is 0 while the trainer has enough."""
        supervisor, (step, size) = self._supervisor, self._last_runs.get(kind, (-1, 0))
        must_read_first = self.peers.must_read_snapshot_first or supervisor.is_spoilt
        must_wait = self._snapshots.pending and must_read_first
        if must_wait or supervisor.transferring:
            return 0
        seconds = supervisor.step_seconds.get(step, 0)
        delay = supervisor.launcher.delay if supervisor.launcher else 0
        return bundles.room(seconds, size, self._prefetch, supervisor.backlog, delay)

    def submit(
        self, traced: Traced, share: Share, counted: bool, guard: str | None
    ) -> Routine[Entry | None]:
        """Returns None if no worker has rows. `RunStep` says what `counted` and `guard` mean.

        Of a bundle, only as many batches are submitted as each worker with rows has.
        """
        step, entries = traced.step, []
        if step.kind is Kind.TRAIN and self._divergences.stopped_at:
            return None

        def submit(steps: Steps) -> None:
            batch = share.batch.first(steps.count)
            ticket = self._feed.put(batch.arrays, traced.signature.dtypes, batch.count)
            rows = share.rows, steps.all_rows
            run = RunStep(step.number, ticket, *rows, guard, counted, steps.count)
            self._last_runs[step.kind] = step.number, batch.size
            entries.append(self._supervisor.submit(run))
            if steps.snapshot:
                self._snapshots.request(Read(aside=not self._in_cluster))

        own = Steps((share.rows,), share.batch.count, step.plan, self._snapshots.due())
        yield from self.peers.agree_on_steps(own, submit)
        return entries[0] if entries else None

    def snapshot_by(self, moment: float) -> None:
        """Has a snapshot taken after the first step that is submitted from that time on."""
        self._snapshots.deadline = moment

    def request_snapshot(self, last: bool = False) -> None:
        """Asks for a snapshot of all that was submitted. Polls then bring it in.

        After the `last` one, no step may be submitted.
        """
        self._snapshots.request(Read(resume=True, last=last))

    def snapshot_is_costly(self) -> bool:
        return self._snapshots.is_costly()

    def update_metrics(self, poll: Callable[[], Routine[object]]) -> Routine[None]:
        """Waits for all that was submitted, and writes only the metrics into the model."""
        entry = self._supervisor.submit(Read(snapshot=False, resume=True))
        while not entry.done or self._snapshots.pending or entry.spoilt:
            if entry.done and not self._snapshots.pending:
                self.request_snapshot()  # That takes the trainer back to before the bad step.
            yield from poll()
        assert isinstance(entry.result, Reading)
        self._program.state.write(entry.result.values)
        if entry.result.step is not None:
            self._snapshots.latest = replace(entry.result, values={})

    def wait_for_snapshot(self, may_restart: bool = True) -> Routine[None]:
        while self._snapshots.pending:
            yield from self.poll(wait=True, may_restart=may_restart)

    def poll(self, wait: bool, may_restart: bool = True) -> Routine[bool]:
        """Takes in news of the trainer. Returns whether a snapshot has come.

        With `wait`, it waits a moment for news. A trainer that has failed is replaced, or without
        `may_restart` is an error.
        """
        snapshots, count = self._snapshots, self._snapshots.count
        diagnosis = self._restarts.watch(self._slice if wait else 0)
        for stream, text in self._supervisor.take_printed():
            self._notices.post(Print(stream, text))
        if diagnosis is not None:
            runs = self._supervisor.log.runs()
            diagnosis = with_advice_on_labels(diagnosis, runs, self._program.steps, self._feed)
            snapshots.retake()
            yield from self._restarts.recover(diagnosis, may_restart)
        snapshots.collect()
        if snapshots.holds_large_copy and self._may_update_in_pass:
            self.update_model()
        if time.monotonic() > self._yielded_at + SLICE:
            self._yielded_at = time.monotonic()
            yield Wait()
        return snapshots.count > count

    def halt(self) -> bool:
        """Has the trainer skip the batches that it has not begun. See `Supervisor.halt`."""
        return self._supervisor.halt()

    def prepare_to_end_together(self) -> None:
        """Gives up all that the other workers of a cluster may not know of."""
        self._snapshots.abandon()
        # Callbacks may have changed this worker's model alone. `update_model` undoes known changes.
        self._program.state.changes()

    # Keeping the session's model and the trainer's variables alike

    def trace_for(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Routine[Traced]:
        """As `Program.trace_for`, and sends the step to the trainer."""
        program, count = self._program, len(self._program.steps)
        try:
            traced = without_pending_calls(partial(program.trace_for, kind, batch, fixed_rows))
        except UnsplittableError as error:
            yield from self._go_on_with_one_device(error, None)
            return (yield from self.trace_for(kind, batch, fixed_rows))
        if len(program.steps) > count:
            yield from self.load(traced)
        return traced

    def load(self, traced: Traced) -> Routine[None]:
        """Sends a new step to the trainer, with the variables that it does not have yet."""
        state = self._program.state
        new = set(traced.keys) - self._loaded
        values = state.read(key for key in state.roles if key in new or key not in state.known)
        if values:
            values = self._write((yield from self.peers.values_of_first_worker(values)))
        self._loaded |= new
        self._snapshots.expect(sum(state.known[key].nbytes for key in traced.step.writes))
        self._supervisor.stopwatch.skip()  # The time since the last answer went to tracing.
        self._supervisor.submit(Load(self._watching(traced)))
        self._assign({key: values[key] for key in new})

    def trace_again(
        self, signatures: Sequence[tuple[Kind, Signature]] | None = None
    ) -> Routine[None]:
        """Replaces the steps by those of the model as it now is. None may be in flight."""
        before = self._program.forget_steps()
        if before:
            self._supervisor.submit(Clear())
            self._loaded.clear()
        signatures = before if signatures is None else signatures
        try:
            for kind, signature in signatures:
                trace = partial(self._program.trace_signature, kind, signature)
                yield from self.load(without_pending_calls(trace))
        except UnsplittableError as error:
            yield from self._go_on_with_one_device(error, signatures)

    def restore(self, values: Mapping[str, Copies], latest: Reading) -> None:
        """Puts a checkpoint's variables into the model and the trainer."""
        self.assign(values)
        self._snapshots.latest = latest

    def assign(self, values: Mapping[str, Copies]) -> None:
        """Sets variables in the model and in the trainer."""
        self._assign(self._write(values))

    def update_model(self) -> None:
        """Writes the snapshot into the session's model."""
        self._update_from(self.snapshot())
        self._snapshots.holds_large_copy = False

    def update_metrics_and_scalars(self) -> None:
        """Writes only these parts of the snapshot into the model. A learning rate is a scalar."""
        roles, parts = self._program.state.roles, self.snapshot().items()
        self._update_from(
            {k: its for k, its in parts if roles[k] is Role.SUMMED or not its[0].ndim}
        )

    def push_changes(self, rebuilt: bool, only_scalars: bool) -> Routine[None]:
        """Sends on what callbacks have done to the model. They may have `rebuilt` its steps."""
        changes = self._program.state.changes(only_scalars)
        if (yield from self.peers.share_changes(changes, rebuilt, self.assign)):
            yield from self.trace_again()

    def reset_metrics(self) -> None:
        program = self._program
        only_sums = has_plain_metrics(program)
        self._assign(program.state.read_after_reset(program.model.reset_metrics, only_sums))

    def _go_on_with_one_device(
        self, error: UnsplittableError, signatures: Sequence[tuple[Kind, Signature]] | None
    ) -> Routine[None]:
        """Replaces the trainer, and makes the steps anew as `trace_again` does."""
        if self._in_cluster:
            raise error
        if any(self._supervisor.log.runs()):
            self.request_snapshot()
            yield from self.wait_for_snapshot()
        self.update_model()  # The new steps start from the model, which may lag behind.
        was_running = self._supervisor.alive
        self._supervisor.keep_to_one_device()
        self._program.aim_at_one_replica()
        text = " ".join([error.message, "So this call runs on one device.", *error.hints])
        self._notices.inform("one_device", text)
        yield from self.trace_again(signatures)
        if was_running:
            self._restarts.start()

    def _watching(self, traced: Traced) -> Step:
        """A look at each step costs a small model some percent of its speed.

        So it is spared where a replay is sure to repeat the fault, and can look then.
        """
        program, supervisor, step = self._program, self._supervisor, traced.step
        if self._on_nan == "continue":
            return step
        watched = keys_to_watch(step, program.model, program.state)
        is_repeatable = supervisor.devices[0].startswith("CPU") and not step.raw_random
        each = supervisor.log.watches_each_step or not is_repeatable
        if not watched:
            return step
        scale, total = loss_scale_of(program.model), getattr(traced.loss_tracker, "total", None)
        scale, loss = ("" if its is None else program.state.key_of(its) for its in (scale, total))
        step = replace(step, watched=watched, watches_each_step=each, scale=scale, loss=loss)
        return self._divergences.watching(step)

    def _update_from(self, snapshot: dict[str, Copies]) -> None:
        state, began = self._program.state, time.monotonic()
        for key in list(snapshot):
            copies = snapshot.pop(key)  # Each is freed once the model has it.
            if len(copies) > 1 or copies[0] is not state.known[key]:
                state.write({key: copies})
                if len(copies) == 1:
                    self._supervisor.log.share(copies, (state.known[key],), key)
        self._update_seconds += time.monotonic() - began

    def _write(self, values: Mapping[str, Copies]) -> dict[str, Copies]:
        """Writes into the model what it lacks, and returns the values as the model's own arrays.

        `update_model` does not write those arrays again when they come back in a snapshot. Doing so
        would set back a seed which only the preprocessing moves on.
        """
        state = self._program.state
        state.write(
            {k: its for k, its in values.items() if its[1:] or its[0] is not state.known.get(k)}
        )
        return {k: its if its[1:] else (state.known[k],) for k, its in values.items()}

    def _assign(self, values: Mapping[str, Copies]) -> None:
        if values := {key: copies for key, copies in values.items() if key in self._loaded}:
            self._supervisor.submit(Assign(values))

    def _until(self, ready: Callable[[], bool]) -> Routine[None]:
        while not ready():
            yield from self.poll(wait=True)
