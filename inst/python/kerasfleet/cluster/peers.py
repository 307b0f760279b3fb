"""All that a cluster adds to a run's steps. `Peers` is the form for one machine, and adds nothing.

`team.py` says what a round is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

from kerasfleet.arrays.values import Copies
from kerasfleet.batches.batch import Batch
from kerasfleet.cluster.agreement import insist_on_same, settings_facts
from kerasfleet.cluster.batches import ClusterBatches
from kerasfleet.cluster.data import insist_on_same_arrays
from kerasfleet.cluster.team import Team, Then
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.program.facts import model_facts
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import ArgumentError, ModelError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine, at_once
from kerasfleet.r_protocol.settings import Settings
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.sources.stream import Stream
from kerasfleet.wire.protocol import Kind

_STOP_FLAGS = ("stop_training", "stop_evaluating")  # A prediction joins no cluster.

T = TypeVar("T")
Values = dict[str, Copies]
Until = Callable[[Callable[[], bool]], Routine[None]]


@dataclass(frozen=True)
class Share:
    """This worker's part in the next steps."""

    batch: Batch
    rows: int  # of each batch, or 0 if `batch` is only a spare row
    traced_for: Batch  # what the step must be traced for


@dataclass(frozen=True)
class Steps:
    """The steps that a worker offers to submit, or that all workers have agreed on."""

    all_rows: tuple[int, ...]  # the rows of each worker's batches
    count: int
    plan: str  # as in `protocol.Step`
    snapshot: bool  # whether a snapshot is to follow the steps


def peers_for(team: Team, program: Program, until: Until, notices: Notices) -> Peers:
    """`until` waits for a condition, and looks after this worker's trainer meanwhile."""
    return Peers(program) if team.size == 1 else _ClusterPeers(program, team, until, notices)


class Peers:
    has_whole_batches = True  # whether this worker has all the rows of each step
    may_skip_snapshots = True  # whether this worker may decide, by its own clock, to go without one

    def __init__(self, program: Program) -> None:
        self._program = program

    def agree_on_call(
        self,
        settings: Settings,
        streams: Sequence[Stream],
        devices: Sequence[str],
        callbacks: Callbacks,
    ) -> Routine[None]:
        """Checks that all workers make the same call, and divides the data among them."""
        return at_once(None)

    def from_first_worker(
        self, value: T, pack: Callable[[T], Any], unpack: Callable[[Any], T]
    ) -> Routine[T]:
        """The first worker's `value`. Where it has to travel, `pack` makes it plain data."""
        return at_once(value)

    def gather(self, value: Any) -> Routine[list[Any]]:
        """Offers `value` to all workers, and returns what each has offered."""
        return at_once([value])

    def begin_pass(self, stream: Stream, epoch: int, step: int) -> Routine[int | None]:
        """Returns the number of steps at which the pass ends, if that is known."""
        return at_once(stream.steps)

    def share(
        self, stream: Stream, kind: Kind, batch: Batch | None, must_know_end: bool
    ) -> Routine[Share | None]:
        """`batch` is None if this worker's data has ended. The result is None if all data has.

        Without `must_know_end`, that end may only show when the steps are agreed on.
        """
        if batch is None:
            return at_once(None)
        batch = self._program.as_taken(kind, batch)
        return at_once(Share(batch, batch.rows, batch.first()))

    def agree_on_steps(self, own: Steps, submit: Callable[[Steps], None]) -> Routine[None]:
        """All workers `submit` the same number of steps, unless none of them has any rows."""
        submit(own)
        return at_once(None)

    def values_of_first_worker(self, values: Values) -> Routine[Values]:
        """The values of variables from which all workers start."""
        return at_once(values)

    def share_changes(
        self, changes: Values, rebuilt: bool, assign: Callable[[Values], None]
    ) -> Routine[bool]:
        """All workers `assign` what any worker's callbacks have changed, and stop if any has.

        Returns whether any worker's callbacks have `rebuilt` its model's steps.
        """
        assign(changes)
        return at_once(rebuilt)


class _ClusterPeers(Peers):
    has_whole_batches = may_skip_snapshots = False

    def __init__(self, program: Program, team: Team, until: Until, notices: Notices) -> None:
        super().__init__(program)
        self._team = team
        self._until = until
        self._notices = notices
        self._batches = ClusterBatches(self.gather)

    def agree_on_call(
        self,
        settings: Settings,
        streams: Sequence[Stream],
        devices: Sequence[str],
        callbacks: Callbacks,
    ) -> Routine[None]:
        team, program = self._team, self._program
        model = {"the backend": program.backend.title} | model_facts(program.model, program.dialect)
        own = settings_facts(settings, streams, devices), model, callbacks.needs()
        all_settings, models, needs = zip(*(yield from team.gather(own)), strict=True)
        insist_on_same(all_settings, ArgumentError, "settings")
        insist_on_same(models, ModelError, "models")
        callbacks.join(needs, first=team.rank == 0)
        for stream in streams:
            yield from insist_on_same_arrays(stream, team.gather)
            if stream.source.divisible:
                stream.source.divide(team.rank, team.size)

    def from_first_worker(
        self, value: T, pack: Callable[[T], Any], unpack: Callable[[Any], T]
    ) -> Routine[T]:
        first, *_ = yield from self.gather(None if self._team.rank else pack(value))
        return unpack(first)

    def gather(self, value: Any, then: Then = lambda _: None) -> Routine[list[Any]]:
        values: list[Any] = []

        def complete(offers: list[Any]) -> None:
            values.extend(offers)
            then(offers)

        self._team.offer(value, complete)
        yield from self._until(lambda: bool(values))
        return values

    def begin_pass(self, stream: Stream, epoch: int, step: int) -> Routine[int | None]:
        # Each worker knows only the length of its own data, so a cluster goes on to the end.
        limit = stream.steps if stream.steps_given else None
        yield from self._batches.begin(stream, epoch, step, limit)
        return limit

    def share(
        self, stream: Stream, kind: Kind, batch: Batch | None, must_know_end: bool
    ) -> Routine[Share | None]:
        rows, batch = batch.rows if batch else 0, batch and self._final(stream, kind, batch)
        if (batch := (yield from self._batches.fill(stream, batch, must_know_end))) is None:
            return None
        if not self._program.backend.exact_shapes:
            return Share(batch, rows, batch.first())
        if (joined := (yield from self._batches.joined(batch, rows))) is None:
            return None
        return Share(batch if rows else joined.take(slice(1)), rows, joined)

    def agree_on_steps(self, own: Steps, submit: Callable[[Steps], None]) -> Routine[None]:
        def decide(offers: list[Any]) -> None:
            all_rows, counts, plans, snapshots = zip(*offers, strict=True)
            if len(set(plans)) > 1:
                raise ModelError(
                    "The workers' steps do not exchange the same values at this batch.",
                    "Give all the same model, and batches with the same parts.",
                )
            if any(all_rows):
                submit(Steps(all_rows, min(compress(counts, all_rows)), own.plan, any(snapshots)))

        yield from self.gather((*own.all_rows, own.count, own.plan, own.snapshot), decide)

    def values_of_first_worker(self, values: Values) -> Routine[Values]:
        facts = {f"variable {k}": f"{v[0].dtype.name} {v[0].shape}" for k, v in values.items()}
        offers = yield from self.gather((facts, None if self._team.rank else values))
        insist_on_same([theirs for theirs, _ in offers], ModelError, "models")
        return {key: tuple(copies) for key, copies in offers[0][1].items()}

    def share_changes(
        self, changes: Values, rebuilt: bool, assign: Callable[[Values], None]
    ) -> Routine[bool]:
        """If two workers have changed one variable, the earlier worker's value holds."""
        model = self._program.model
        flags = [flag for flag in _STOP_FLAGS if getattr(model, flag, False)]

        def apply(offers: list[Any]) -> None:
            assign({k: tuple(v) for theirs, *_ in reversed(offers) for k, v in theirs.items()})
            for flag in _STOP_FLAGS:
                if ranks := [rank for rank, (_, theirs, _) in enumerate(offers) if flag in theirs]:
                    setattr(model, flag, True)
                    text = f"Worker {ranks[0] + 1} has a callback that set `{flag}`, so all stop."
                    self._notices.inform_once("cluster", text, topic=flag)

        offers = yield from self.gather((changes, flags, rebuilt), apply)
        return any(theirs for *_, theirs in offers)

    def _final(self, stream: Stream, kind: Kind, batch: Batch) -> Batch:
        """The workers compare their batches before they trace, so none may be adapted later."""
        if batch.adaptation is not None:
            fixed_rows = stream.source.fixed_rows
            without_pending_calls(lambda: self._program.try_out(kind, batch.first(), fixed_rows))
        return replace(self._program.as_taken(kind, batch), adaptation=None)
