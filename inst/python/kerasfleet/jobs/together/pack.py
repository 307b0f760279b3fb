"""Has the trainer run one pack after another, and tells each member how its epochs have ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kerasfleet.arrays.values import Array, Copies, Role
from kerasfleet.batches.batch import Batch
from kerasfleet.batches.checks import values_of
from kerasfleet.engine.context import RunContext
from kerasfleet.jobs.tally import Tally
from kerasfleet.jobs.together.builds import Group
from kerasfleet.jobs.together.member import Member, Values, schedule
from kerasfleet.program import packs
from kerasfleet.program.watching import with_watched_variables
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.wire.protocol import LEAST_LOSS_SCALE, Kind, Read, Step, Variable

_NO_ROWS = np.zeros(0, np.int32)
_LEAST_SECONDS = 0.5  # for which a pack trains before its members change
_MOST_IDLE_BYTES = 1 << 28  # of the variables of earlier groups, which the trainer still has


class Packs:
    """`on_epoch` is called whenever some members have ended one."""

    def __init__(self, context: RunContext, tally: Tally, on_epoch: Callable[[], None]) -> None:
        self.width = 0  # the members in each pack of the present group
        self._driver, self._roles = context.driver, context.program.state.roles
        self._tally, self._on_epoch = tally, on_epoch
        self._loaded: dict[str, Variable] = {}  # all that the trainer has
        self._group: Group | None = None  # whose steps were loaded last
        self._count = 0  # of the steps that have been loaded
        self._steps: dict[tuple[Kind, int], Step] = {}
        self._own: dict[str, Variable] = {}  # by a member's key: its variable for the whole pack
        self._logs: dict[str, Variable] = {}  # by their names
        self._awaited: Sequence[Member | None] = ()  # whose epoch the next snapshot ends

    def load(self, group: Group) -> Routine[None]:
        if group is self._group:
            return
        self._group = group
        driver, program = self._driver, group.program
        member_bytes = program.backend.member_bytes(group.training.step)
        each = packs.members_per_device(member_bytes, driver.devices[0].startswith("GPU"))
        self.width, self._steps, self._own, self._logs = each * len(driver.devices), {}, {}, {}
        self._watching = with_watched_variables(group.training, program.model, program.state)
        if sum(v.type.nbytes for v in self._loaded.values() if v.per_row) > _MOST_IDLE_BYTES:
            driver.clear()
            self._loaded.clear()
        for (kind, rows), (traced, tables) in group.steps.items():
            step = traced.for_pack(packs.packed(traced.step, self.width, rows, tables))
            self._steps[kind, rows] = step = replace(step, number=self._count)
            self._count += 1
            variables = [each for each in step.captures if isinstance(each, Variable)]
            self._own |= zip(traced.keys, variables, strict=False)
            logs = packs.log_variables(traced.step, self.width)
            for name, place in traced.logs.by_name.items():
                assert isinstance(place, int)
                self._logs["val_" * (kind is Kind.TEST) + name] = logs[place]
            new = {each.key: each for each in variables if each.key not in self._loaded}
            self._loaded |= new
            self._roles |= dict.fromkeys(new, Role.SHARED)
            driver.load(step, 0)
            zeros = {
                v.key: np.zeros([size or 0 for size in v.type.shape], v.type.dtype) for v in logs
            }
            driver.assign({k: (its,) for k, its in (tables | zeros).items() if k in new})
            yield Wait()

    def compile_ahead(self, group: Group, values: Values) -> Routine[None]:
        """Runs each step with every member sitting out, while the session traces other models."""
        yield from self.load(group)
        self._assign([values])
        for (_, rows), step in self._steps.items():
            self._submit(step, np.full((1, self.width, rows), -1, np.int32))

    def train(self, members: Sequence[Member]) -> Routine[None]:
        """Returns soon after some of the members have ended, so that others can take their places.

        Each epoch is submitted before the last one's snapshot has come, so no device waits.
        """
        assert self._group
        pause_at = time.monotonic() + _LEAST_SECONDS
        self._assign([member.values for member in members])
        resets = self._stacked([self._group.resets])
        epochs = [len(member.logs) for member in members]
        while not all(member.status for member in members):
            if any(member.status for member in members) and time.monotonic() > pause_at:
                break
            pairs = list(zip(members, epochs, strict=True))
            active = [m if not m.status and e < m.plan.epochs else None for m, e in pairs]
            orders = {
                Kind.TRAIN: [
                    m.plan.training_order(e) if m else _NO_ROWS
                    for m, e in zip(active, epochs, strict=True)
                ],
                Kind.TEST: [m.plan.validation if m else _NO_ROWS for m in active],
            }
            for kind, rows in orders.items():
                if any(map(len, rows)):
                    self._driver.assign(dict(resets))
                    yield from self._run(kind, rows, lambda: all(m.status for m in members))
            while self._awaited:
                yield from self.poll(wait=True)
            if any(member and not member.status for member in active):
                self._awaited, epochs = active, [epoch + 1 for epoch in epochs]
                self._driver.snapshots.request(Read())
        while self._awaited:
            yield from self.poll(wait=True)

    def predict(self, members: Sequence[Member]) -> Routine[list[list[Array]]]:
        """Each member's predictions for its validation rows, with the values that it has kept."""
        size, rows = members[0].plan.batch_size, [member.plan.validation for member in members]
        self._tally.predictions.clear()  # Any that are there come from `compile_ahead`.
        if batches := -(-max(map(len, rows)) // size):
            self._assign([member.kept for member in members])
            yield from self._run(Kind.PREDICT, [np.resize(its, batches * size) for its in rows])
        self._driver.snapshots.request(Read())
        while self._driver.snapshots.pending:
            yield from self.poll(wait=True)
        runs, self._tally.predictions = self._tally.predictions, []
        outputs = (
            np.concatenate([a for run in its for a in run]) for its in zip(*runs, strict=True)
        )
        by_member = [its.reshape(batches, self.width, *its.shape[1:]) for its in outputs]
        return [
            [np.concatenate(its[:, place])[: len(own)] for its in by_member]
            for place, own in enumerate(rows)
        ]

    def _stacked(self, values: Sequence[Mapping[str, Array]]) -> dict[str, Copies]:
        """The places that no member has get the first one's values."""
        values = [*values, *[values[0]] * (self.width - len(values))]
        own = ((key, its.key) for key, its in self._own.items() if key in values[0])
        return {stacked: (np.stack([its[key] for its in values]),) for key, stacked in own}

    def _assign(self, values: Sequence[Values]) -> None:
        self._driver.assign(self._stacked(values))

    def _run(
        self, kind: Kind, orders: Sequence[Array], is_over: Callable[[], bool] = lambda: False
    ) -> Routine[None]:
        assert self._group
        for run in schedule(orders, self._group.batch_size, self.width):
            step = self._steps[kind, run.shape[2]]
            while len(run) and not is_over():
                if count := self._driver.room_for(kind, step.number):
                    self._submit(step, run[:count])
                    run = run[count:]
                yield from self.poll(wait=not count)

    def _submit(self, step: Step, run: Array) -> None:
        bundle = Batch(0, (np.concatenate(run),), step.batch, count=len(run))
        self._driver.submit(step, bundle, ["int32"], (self.width, (self.width,)), True, False)

    def poll(self, wait: bool) -> Routine[None]:
        self._tally.take((yield from self._driver.poll(wait)))
        if self._awaited and not self._driver.snapshots.pending:
            self._end_epoch()
            self._on_epoch()

    def _end_epoch(self) -> None:
        snapshot, members, self._awaited = self._driver.snapshots.as_read(), self._awaited, ()
        values = {key: snapshot[its.key][0] for key, its in self._own.items()}
        logs = {name: snapshot[its.key][0] for name, its in self._logs.items()}
        is_finite = np.ones(self.width, bool)
        for key in self._watching.watched:
            is_finite &= np.isfinite(values_of(values[key])).reshape(self.width, -1).all(axis=1)
        if self._watching.scale:
            is_finite &= values[self._watching.scale] >= LEAST_LOSS_SCALE
        for place, member in enumerate(members):
            if member and not member.status:
                own = member.values | {key: its[place, ...] for key, its in values.items()}
                own_logs = {name: np.array(its[place]) for name, its in logs.items()}
                member.end_epoch(own, own_logs, bool(is_finite[place]))
