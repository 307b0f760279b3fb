"""Joins the program, the feed and the trainer: runs batches, and keeps the model in step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.cluster.team import Team, Then
from kerasfleet.errors import ModelError
from kerasfleet.feed.store import Feed
from kerasfleet.program.program import Program, Traced
from kerasfleet.protocol import Assign, Clear, Kind, Load, Run
from kerasfleet.routines import SLICE, Routine, Wait
from kerasfleet.session.agreement import insist_on_same
from kerasfleet.session.notices import Notices
from kerasfleet.session.restarts import Restarts
from kerasfleet.session.settings import Settings
from kerasfleet.session.snapshots import Snapshots
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.supervisor.diagnosis import Diagnosis, Fault
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.values import Copies, Role

_PREFETCH_SECONDS = 0.1
_PREFETCH_BYTES = 1 << 26
_PREFETCH_BATCHES = (4, 256)
_STOP_FLAGS = ("stop_training", "stop_evaluating")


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
        self.program = program
        self.supervisor = supervisor
        self.team = team
        self.snapshots = Snapshots(supervisor, feed, team, program.state.roles)
        self.slice = SLICE
        self.on_poll: Callable[[], None] = lambda: None
        self._restarts = Restarts(supervisor, team, settings.env, notices)
        self._feed = feed
        self._settings = settings
        self._notices = notices
        self._loaded: set[str] = set()
        self._batch_bytes = 1
        self._yielded_at = time.monotonic()

    def start(self) -> None:
        self._restarts.start()
        self._notices.tell("open")  # R starts its own workers now, if it has any.

    def gather(self, value: Any, then: Then = lambda _: None) -> Routine[list[Any]]:
        """A round of the team's, during which the trainer is looked after."""
        values: list[Any] = []

        def complete(offers: list[Any]) -> None:
            values.extend(offers)
            then(offers)

        self.team.offer(value, complete)
        yield from self.until(lambda: bool(values))
        return values

    def load(self, traced: Traced) -> Routine[None]:
        """Sends a new step to the trainer, with the variables that it does not have yet."""
        state = self.program.state
        new = set(traced.keys) - self._loaded
        values = state.read(key for key in state.roles if key in new or key not in state.known)
        if values and self.team.size > 1:
            values = yield from self._those_of_the_first_worker(values)
        self._loaded |= new
        self.supervisor.watchdog.state_bytes += sum(values[key][0].nbytes for key in new)
        self.supervisor.submit(Load(traced.step))
        self.assign({key: values[key] for key in new})

    def trace_again(
        self, signatures: Sequence[tuple[Kind, Signature]] | None = None
    ) -> Routine[None]:
        """Replaces the steps by those of the model as it now is. None may be in flight."""
        before = self.program.forget_steps()
        if before:
            self.supervisor.submit(Clear())
            self.supervisor.watchdog.state_bytes = 0
            self._loaded.clear()
        for kind, signature in before if signatures is None else signatures:
            trace = partial(self.program.trace_signature, kind, signature)
            yield from self.load(without_pending_calls(trace))

    def assign(self, values: Mapping[str, Copies]) -> None:
        if values := {key: copies for key, copies in values.items() if key in self._loaded}:
            self.supervisor.submit(Assign(values))

    def submit(
        self,
        traced: Traced,
        batch: Batch,
        rows: int,
        counted: bool = False,
        guard: str | None = None,
    ) -> Routine[Entry | None]:
        """Has all workers take a step, unless none has `rows`."""
        entries: list[Entry] = []

        def take_step(offers: list[Any]) -> None:
            counts, plans, snapshots = zip(*offers, strict=True)
            if len(set(plans)) > 1:
                raise ModelError(
                    "The workers' steps do not exchange the same values at this batch.",
                    "Give all the same model, and batches with the same parts.",
                )
            if not any(counts):
                return
            ticket = self._feed.put(batch.arrays, traced.signature.dtypes)
            self._batch_bytes = ticket.size
            run = Run(traced.step.number, ticket, rows, sum(counts), guard, counted)
            entries.append(self.supervisor.submit(run))
            if any(snapshots):
                self.snapshots.request()

        yield from self.gather((rows, traced.step.plan, self.snapshots.due()), take_step)
        if self.team.size > 1:  # A trainer that waits for its session would hold up the others.
            yield from self.until(lambda: not self.snapshots.pending)
        return entries[0] if entries else None

    def make_room(self) -> Routine[None]:
        """Waits until another batch is wanted."""
        supervisor = self.supervisor
        yield from self.poll(0)
        yield from self.until(
            lambda: supervisor.backlog < self._prefetch() and not supervisor.transferring
        )

    def barrier(self) -> Routine[None]:
        """Waits for all that was submitted, and brings the session's model up to date."""
        self.snapshots.request(resume=True)
        yield from self.until(lambda: not self.snapshots.pending)
        self.update_model()

    def has_steps_in_flight(self) -> bool:
        """Whether the trainer may hold steps that the snapshot lacks."""
        return any(entry.counted for entry in self.supervisor.log.entries)

    def update_model(self) -> None:
        state = self.program.state
        state.write(
            {
                key: copies
                for key, copies in self.supervisor.log.state().items()
                if len(copies) > 1 or copies[0] is not state.known[key]
            }
        )

    def push_changes(self, rebuilt: bool) -> Routine[None]:
        """Sends on what callbacks have done to the model. Among workers, the first prevails."""
        model, state = self.program.model, self.program.state
        flags = [flag for flag in _STOP_FLAGS if getattr(model, flag, False)]

        def push(offers: list[Any]) -> None:
            changes = {k: tuple(v) for theirs, *_ in reversed(offers) for k, v in theirs.items()}
            self.assign(changes)
            if self.team.size > 1:
                state.write(changes)
                self._heed_flags([theirs for _, theirs, _ in offers])

        offers = yield from self.gather((state.changes(), flags, rebuilt), push)
        if any(theirs for *_, theirs in offers):
            yield from self.trace_again()

    def reset_metrics(self) -> None:
        self.program.model.reset_metrics()
        self.assign(self.program.state.read(self.program.state.with_role(Role.SUMMED)))

    def until(self, ready: Callable[[], bool]) -> Routine[None]:
        while not ready():
            yield from self.poll(self.slice)

    def poll(self, timeout: float) -> Routine[None]:
        diagnosis = self._restarts.watch(timeout)
        while self.supervisor.printed:
            stream, text = self.supervisor.printed.pop(0)
            self._notices.tell("print", stream=stream, text=text)
        if diagnosis is not None:
            self.snapshots.retake()
            yield from self._restarts.recover(self._with_advice_on_labels(diagnosis))
        self.snapshots.collect()
        self.on_poll()
        if time.monotonic() > self._yielded_at + SLICE:
            self._yielded_at = time.monotonic()
            yield Wait()

    def _with_advice_on_labels(self, diagnosis: Diagnosis) -> Diagnosis:
        """Looks for labels that count from 1 in the batches that the trainer has failed on."""
        lowest, highest = [], set()
        for entry in self.supervisor.log.entries if diagnosis.fault is Fault.ERROR else ():
            if isinstance(run := entry.command, Run):
                traced = self.program.steps[run.step]
                for index in traced.signature.targets:
                    labels = self._feed.view(run.ticket, index)
                    if labels.dtype.kind in "fiu" and labels.max() in traced.classes:
                        lowest.append(labels.min())
                        highest.add(int(labels.max()))
        if not highest or min(lowest) < 1:
            return diagnosis
        count = min(highest)
        advice = (
            f"The labels seem to count from 1: they reach {count}, but Keras numbers {count} "
            f"classes from 0 to {count - 1}. Subtract 1, as in `as.integer(y) - 1L`."
        )
        return replace(diagnosis, advice=advice)

    def _prefetch(self) -> int:
        if self._settings.control.prefetch is not None:
            return self._settings.control.prefetch
        fewest, most = _PREFETCH_BATCHES
        by_time = _PREFETCH_SECONDS / (self.supervisor.step_seconds or 1)
        return int(max(fewest, min(most, by_time, _PREFETCH_BYTES / self._batch_bytes)))

    def _those_of_the_first_worker(self, values: dict[str, Copies]) -> Routine[dict[str, Copies]]:
        facts = {f"variable {k}": f"{v[0].dtype.name} {v[0].shape}" for k, v in values.items()}
        offers = yield from self.gather((facts, None if self.team.rank else values))
        insist_on_same([theirs for theirs, _ in offers], ModelError, "models")
        values = {key: tuple(copies) for key, copies in offers[0][1].items()}
        self.program.state.write(values)
        return values

    def _heed_flags(self, flags: list[list[str]]) -> None:
        for flag in _STOP_FLAGS:
            if ranks := [rank for rank, theirs in enumerate(flags) if flag in theirs]:
                setattr(self.program.model, flag, True)
                text = f"Worker {ranks[0] + 1} has a callback that set `{flag}`, so all stop."
                self._notices.inform_once("cluster", text, topic=flag)
