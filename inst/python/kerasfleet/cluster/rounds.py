"""What the workers decide together while their trainers run. `team.py` says what a round is."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

from kerasfleet.cluster.agreement import insist_on_same
from kerasfleet.cluster.team import Team, Then
from kerasfleet.errors import ModelError
from kerasfleet.notices import Notices
from kerasfleet.routines import Routine
from kerasfleet.values import Copies

_STOP_FLAGS = ("stop_training", "stop_evaluating")  # A prediction joins no cluster.


class Rounds:
    """`until` waits for a condition, and looks after this worker's trainer meanwhile."""

    def __init__(
        self, team: Team, until: Callable[[Callable[[], bool]], Routine[None]], notices: Notices
    ) -> None:
        self._team = team
        self._until = until
        self._notices = notices

    def gather(self, value: Any, then: Then = lambda _: None) -> Routine[list[Any]]:
        values: list[Any] = []

        def complete(offers: list[Any]) -> None:
            values.extend(offers)
            then(offers)

        self._team.offer(value, complete)
        yield from self._until(lambda: bool(values))
        return values

    def agree_on_steps(
        self,
        rows: int,
        count: int,
        plan: str,
        snapshot: bool,
        take: Callable[[tuple[int, ...], int, bool], None],
    ) -> Routine[None]:
        """This worker has `count` batches of so many `rows`. Unless none has any, all `take` some.

        `take` gets each worker's rows, the number of steps, and whether any worker wants a
        `snapshot` after them.
        """

        def decide(offers: list[Any]) -> None:
            all_rows, counts, plans, snapshots = zip(*offers, strict=True)
            if len(set(plans)) > 1:
                raise ModelError(
                    "The workers' steps do not exchange the same values at this batch.",
                    "Give all the same model, and batches with the same parts.",
                )
            if any(all_rows):
                take(all_rows, min(compress(counts, all_rows)), any(snapshots))

        yield from self.gather((rows, count, plan, snapshot), decide)

    def values_of_first_worker(self, values: dict[str, Copies]) -> Routine[dict[str, Copies]]:
        """All start from these. Their own must have the same types and shapes."""
        facts = {f"variable {k}": f"{v[0].dtype.name} {v[0].shape}" for k, v in values.items()}
        offers = yield from self.gather((facts, None if self._team.rank else values))
        insist_on_same([theirs for theirs, _ in offers], ModelError, "models")
        return {key: tuple(copies) for key, copies in offers[0][1].items()}

    def share_changes(
        self,
        model: Any,
        changes: dict[str, Copies],
        rebuilt: bool,
        assign: Callable[[dict[str, Copies]], None],
    ) -> Routine[bool]:
        """Has all `assign` what any worker's callbacks have changed, and stop if any has.

        If two have changed a variable, the earlier worker's value holds. Returns whether any
        has `rebuilt` its model's steps.
        """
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
