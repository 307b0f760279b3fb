"""Joins the program, the feed and the trainer: runs batches, and keeps the model in step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.cluster.rounds import Rounds
from kerasfleet.cluster.team import Team
from kerasfleet.engine.labels import with_advice_on_labels
from kerasfleet.engine.restarts import Restarts
from kerasfleet.engine.snapshots import Snapshots
from kerasfleet.feed.store import Feed
from kerasfleet.notices import Notices
from kerasfleet.program.backend import Traced, UnsplittableError
from kerasfleet.program.program import Program
from kerasfleet.protocol import Assign, Clear, Kind, Load, Reading, RunStep
from kerasfleet.requests import OpenSources, Print, Wait
from kerasfleet.routines import SLICE, Routine
from kerasfleet.settings import Settings
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.supervisor.pacing import batches_ahead, batches_at_once
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Effort, Incident, Supervisor
from kerasfleet.values import Array, Copies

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
        self._in_cluster = team.size > 1
        self._rounds = Rounds(team, self._until, notices)
        self._snapshots = Snapshots(supervisor, feed, team, program.state.roles)
        self._snapshots.subscribe(self._drop_large_copy)  # First, so that no other keeps it alive.
        self._restarts = Restarts(supervisor, team, settings.env, notices)
        kinds = [data.kind for data in (settings.data, settings.validation) if data]
        self._slice = _DATASET_SLICE if "dataset" in kinds else SLICE
        self._at_polls: list[Callable[[], None]] = []
        self._loaded: set[str] = set()  # the keys of the variables that the trainer has
        self._last_runs: dict[Kind, RunStep] = {}
        self._yielded_at = time.monotonic()
        # A generator may call the model. With a seed, what it gets must not depend on timing.
        self._may_update_in_pass = settings.seed is None or settings.data.kind == "arrays"
        self.keeping_seconds = 0.0  # of the session's, on writing snapshots anywhere

    # What has happened so far

    @property
    def devices(self) -> tuple[str, ...]:
        return self._supervisor.devices

    @property
    def incidents(self) -> Sequence[Incident]:
        return self._supervisor.incidents

    @property
    def effort(self) -> Effort:
        return self._supervisor.effort

    @property
    def has_trainer(self) -> bool:
        return self._supervisor.alive

    @property
    def has_run_a_step(self) -> bool:
        """Whether the present trainer has."""
        return self._supervisor.warm

    @property
    def steps_held(self) -> int:
        """The steps of this call that are in the snapshot."""
        return self._supervisor.log.steps

    @property
    def steps_done(self) -> int:
        """The steps of this call that a trainer has run, whether or not a snapshot has them."""
        return self._supervisor.steps_done

    @property
    def backlog(self) -> int:
        return self._supervisor.backlog

    @property
    def step_seconds(self) -> float | None:
        """The time per step of the latest pass, apart from start-up."""
        return self._supervisor.stopwatch.step_seconds

    @property
    def guard_tripped(self) -> bool:
        """Whether the trainer has begun to skip this pass's batches; see `RunStep`."""
        return self._supervisor.guard_tripped

    @property
    def latest(self) -> Reading:
        """The outputs of the last step that is in the snapshot."""
        return self._snapshots.latest

    def has_steps_in_flight(self) -> bool:
        """Whether the trainer may hold steps that the snapshot lacks."""
        return any(run.counted for run in self._supervisor.log.runs())

    def snapshot(self) -> dict[str, Copies]:
        return self._supervisor.log.state()

    def running_logs(self) -> dict[str, Any]:
        """The logs as the trainer last told them, for a progress bar."""
        if (reading := self._supervisor.progress) is None:
            return {}
        self._program.state.write(reading.values)
        return self._program.logs(reading)

    def call_at_polls(self, function: Callable[[], None]) -> None:
        self._at_polls.append(function)

    def call_at_snapshots(self, function: Callable[[], None]) -> None:
        self._snapshots.subscribe(function)

    def announce_snapshot(self) -> None:
        """Calls those functions again, since the session has added to the snapshot."""
        self._snapshots.announce()

    def count_keeping(self, seconds: float) -> None:
        self.keeping_seconds += seconds

    # Running batches

    def start(self) -> None:
        self._restarts.start()
        self._notices.post(OpenSources())

    def lasting_array(self, shape: tuple[int, ...], dtype: str) -> Routine[Array | None]:
        return self._feed.lasting_array(shape, dtype)

    def begin_pass(self) -> None:
        self._supervisor.begin_pass()

    def make_room(self, kind: Kind) -> Routine[int]:
        """Waits until more batches are wanted. Returns how many may come in one bundle."""
        supervisor, last = self._supervisor, self._last_runs.get(kind)
        yield from self.poll(0)
        seconds = supervisor.step_seconds.get(last.step, 0) if last else 0
        size = max(1, last.ticket.size // last.batches) if last else 1
        ahead = self._prefetch or batches_ahead(seconds, size)
        count = batches_at_once(seconds, ahead)
        yield from self._until(
            lambda: supervisor.backlog + count <= ahead and not supervisor.transferring
        )
        return count

    def submit(self, traced: Traced, batch: Batch, counted: bool, guard: str | None) -> Entry:
        """On one machine. `RunStep` says what `counted` and `guard` mean."""
        entry = self._run_step(
            traced, batch, batch.rows, (batch.rows,), counted, guard, batch.count
        )
        if self._snapshots.due():
            self._snapshots.request()
        return entry

    def submit_together(
        self, traced: Traced, batch: Batch, rows: int, counted: bool, guard: str | None
    ) -> Routine[Entry | None]:
        """In a cluster. `rows` is 0 for a spare row. Returns None if no worker has any.

        Of a bundle, only as many batches are submitted as each worker with rows has.
        """
        entries: list[Entry] = []

        def take(all_rows: tuple[int, ...], count: int, snapshot: bool) -> None:
            agreed = batch.first(count)
            entries.append(self._run_step(traced, agreed, rows, all_rows, counted, guard, count))
            if snapshot:
                self._snapshots.request()

        offer = rows, batch.count, traced.step.plan, self._snapshots.due()
        yield from self._rounds.agree_on_steps(*offer, take)
        # A trainer whose snapshot is not read cannot go on, and would hold up the others.
        yield from self._until(lambda: not self._snapshots.pending)
        return entries[0] if entries else None

    def snapshot_by(self, moment: float) -> None:
        """Has a snapshot taken after the first step that is submitted from that time on."""
        self._snapshots.take_by(moment)

    def barrier(self) -> Routine[None]:
        """Waits for all that was submitted, and brings the session's model up to date."""
        self._snapshots.request(resume=True)
        yield from self._until(lambda: not self._snapshots.pending)
        self.update_model()

    def gather(self, value: Any) -> Routine[list[Any]]:
        """Offers `value` to all workers, and returns what each has offered."""
        return (yield from self._rounds.gather(value))

    def poll(self, timeout: float) -> Routine[None]:
        """Waits up to `timeout` for news of the trainer, and replaces it if it has failed."""
        diagnosis = self._restarts.watch(timeout)
        for stream, text in self._supervisor.take_printed():
            self._notices.post(Print(stream, text))
        if diagnosis is not None:
            runs = self._supervisor.log.runs()
            diagnosis = with_advice_on_labels(diagnosis, runs, self._program.steps, self._feed)
            self._snapshots.retake()
            yield from self._restarts.recover(diagnosis)
        self._snapshots.collect()
        for function in self._at_polls:
            function()
        if time.monotonic() > self._yielded_at + SLICE:
            self._yielded_at = time.monotonic()
            yield Wait()

    def halt(self) -> bool:
        """Has the trainer skip the batches that it has not begun. See `Supervisor.halt`."""
        return self._supervisor.halt()

    def prepare_to_end_together(self) -> None:
        """Gives up all that the other workers of a cluster may not know of."""
        self._supervisor.forbid_restarts()
        self._snapshots.abandon()
        self._program.state.changes()  # Once noted, `update_model` will undo them.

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
        if values and self._in_cluster:
            values = yield from self._rounds.values_of_first_worker(values)
            state.write(values)
        self._loaded |= new
        self._snapshots.expect(sum(state.known[key].nbytes for key in traced.step.writes))
        self._supervisor.stopwatch.skip()  # The time since the last answer went to tracing.
        self._supervisor.submit(Load(traced.step))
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
        self._write_and_assign(values)
        self._snapshots.start_from(latest)

    def update_model(self) -> None:
        """Writes the snapshot into the session's model."""
        state, began = self._program.state, time.monotonic()
        snapshot = self.snapshot()
        for key in list(snapshot):
            copies = snapshot.pop(key)  # Each is freed once the model has it.
            if len(copies) > 1 or copies[0] is not state.known[key]:
                state.write({key: copies})
                if len(copies) == 1:
                    self._supervisor.log.share(copies, (state.known[key],), key)
        self._snapshots.holds_large_copy = False
        self.count_keeping(time.monotonic() - began)

    def push_changes(self, rebuilt: bool) -> Routine[None]:
        """Sends on what callbacks have done to the model. They may have `rebuilt` its steps."""
        model, changes = self._program.model, self._program.state.changes()
        if self._in_cluster:
            assign = self._write_and_assign
            rebuilt = yield from self._rounds.share_changes(model, changes, rebuilt, assign)
        else:
            self._assign(changes)
        if rebuilt:
            yield from self.trace_again()

    def reset_metrics(self) -> None:
        self._assign(self._program.state.read_after_reset(self._program.model.reset_metrics))

    def _go_on_with_one_device(
        self, error: UnsplittableError, signatures: Sequence[tuple[Kind, Signature]] | None
    ) -> Routine[None]:
        """Replaces the trainer, and makes the steps anew as `trace_again` does."""
        if self._in_cluster:
            raise error
        if any(self._supervisor.log.runs()):
            yield from self.barrier()
        was_running = self._supervisor.alive
        self._supervisor.keep_to_one_device()
        self._program.aim_at_one_replica()
        text = " ".join([error.message, "So this call runs on one device.", *error.hints])
        self._notices.inform("one_device", text)
        yield from self.trace_again(signatures)
        if was_running:
            self._restarts.start()

    def _drop_large_copy(self) -> None:
        if self._snapshots.holds_large_copy and self._may_update_in_pass:
            self.update_model()

    def _write_and_assign(self, values: Mapping[str, Copies]) -> None:
        """The trainer gets the model's own arrays, so `update_model` will not write them again.

        That would set back a seed which only the preprocessing moves on.
        """
        state = self._program.state
        state.write(values)
        self._assign({k: its if len(its) > 1 else (state.known[k],) for k, its in values.items()})

    def _assign(self, values: Mapping[str, Copies]) -> None:
        if values := {key: copies for key, copies in values.items() if key in self._loaded}:
            self._supervisor.submit(Assign(values))

    def _run_step(
        self,
        traced: Traced,
        batch: Batch,
        rows: int,
        all_rows: tuple[int, ...],
        counted: bool,
        guard: str | None,
        count: int,
    ) -> Entry:
        ticket = self._feed.put(batch.arrays, traced.signature.dtypes, batch.count)
        run = RunStep(traced.step.number, ticket, rows, all_rows, guard, counted, count)
        self._last_runs[traced.step.kind] = run
        return self._supervisor.submit(run)

    def _until(self, ready: Callable[[], bool]) -> Routine[None]:
        while not ready():
            yield from self.poll(self._slice)
