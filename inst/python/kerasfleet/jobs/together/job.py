"""Builds every member, trains them pack by pack, and hands them to R."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.backends.choose import backend_of
from kerasfleet.batches.batch import Batch
from kerasfleet.batches.checks import values_of
from kerasfleet.engine.context import RunContext
from kerasfleet.jobs.job import Job
from kerasfleet.jobs.together.builds import USE_MAP, Build, Builds, Group
from kerasfleet.jobs.together.member import Member, Plan
from kerasfleet.jobs.together.pack import Packs
from kerasfleet.jobs.together.store import Store
from kerasfleet.program.checks import check_model
from kerasfleet.program.dialects import Keras2, dialect_of
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import ArgumentError, FleetError, ModelError
from kerasfleet.r_protocol.requests import Call, Print, ShowProgress, Wait
from kerasfleet.r_protocol.routines import Routine, Status
from kerasfleet.resuming.outputs import made_up_outputs
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.wire.protocol import Kind

_MOST_BYTES = 2 << 30  # of all members' weights
_PROGRESS_SECONDS = 0.2


class Together(Job):
    """The run's own model is that of the first build. The trainer never has its variables."""

    kind, name = Kind.TRAIN, "training"
    joins_cluster = False

    def __init__(self, context: RunContext) -> None:
        assert context.settings.members is not None
        self._wanted, self._data = context.settings.members, context.settings.data.value
        super().__init__(context)
        self._members: dict[Member, Build] = {}  # in the order of the result's rows
        self._outputs: dict[Member, Array | None] = {}  # see `made_up_outputs`
        self._running: Sequence[Member] = ()
        self._store: Store | None = None
        self._saved_at, self._shown_at = time.monotonic(), -math.inf
        self._finished = self._finished_epochs = self._all_epochs = 0

    def run(self) -> Routine[Status]:
        if self.settings.checkpoint is not None:
            self._store = Store(self.settings.checkpoint, partial(self.notices.warn, "checkpoint"))
        else:
            self.driver.start()
        packs = Packs(self.context, self.tally, self._after_epoch)
        yield from self._build_all(packs)
        waiting: dict[Group, list[Member]] = {}
        for member, build in self._members.items():
            self._all_epochs += member.plan.epochs
            if self._store is not None:
                self._store.restore(member, build)
                yield Wait()
            if member.predictions is None:
                waiting.setdefault(build.group, []).append(member)
            else:
                self._note_finished(member)
        if self._store is not None:
            self._resume(self._store, has_work=bool(waiting))
        for group, members in waiting.items():
            yield from packs.load(group)
            while members:
                self._running = members[: packs.width]
                yield from packs.train(self._running)
                yield from self._finish(packs, [its for its in self._running if its.status])
                members[: packs.width] = self._running
        return Status.COMPLETED

    def save(self) -> None:
        self._write(self._running)
        self._saved_at = time.monotonic()

    def what_is_kept(self) -> tuple[str, ...]:
        kept = f"{self._finished} member(s) are finished, which `fit_report()$members` has."
        return (kept + " To go on, run this call again." * bool(self._store),)

    def close(self) -> None:
        del self._wanted, self._data  # R's memory is freed on R's thread.
        if self._store is not None:
            self._store.close()
        super().close()

    def result(self) -> dict[str, Any]:
        finished = [
            self._for_r(member, build) | {"number": number}
            for number, (member, build) in enumerate(self._members.items(), 1)
            if member in self._outputs
        ]
        batches = (
            len(m.logs) * -(-len(m.plan.training) // m.plan.batch_size) for m in self._members
        )
        names = {"names": json.dumps(vars(self.names))}
        designs = [build.design | names for build in dict.fromkeys(self._members.values())]
        return {"steps": sum(batches), "value": {"members": finished, "designs": designs}}

    def _build_all(self, packs: Packs) -> Routine[None]:
        """R orders the builds by run, so the first run shows how large all the weights will be."""
        wanted, builds, size = self._wanted, Builds(self._read), 0
        folds = [[np.array(rows, np.int32, ndmin=1) for rows in fold] for fold in wanted.folds]
        stops_at_nan = self.settings.control.on_nan == "stop"
        runs = len(wanted.builds) // max(its["row"] for its in wanted.builds)
        for number, its in enumerate(wanted.builds, 1):
            model = (
                self.model
                if number == 1
                else (yield Call(partial(wanted.build, number), "`build`"))
            )
            if number > 1 and model is self.model:
                raise ModelError("`build` returned the same model twice, and must make a new one.")
            others = its["seed"], its["epochs"], its["batch_size"], self.settings.data.shuffle
            plans = [
                Plan(training, held, *others, wanted.patience, stops_at_nan)
                for training, held in folds
            ]
            try:
                build = without_pending_calls(partial(self._add, builds, model, plans))
            except FleetError as error:
                if len(wanted.builds) > runs:
                    error.hints += (f"This is the model for row {its['row']} of `grid`.",)
                raise
            self._members |= {Member(plan, build.values, build.values): build for plan in plans}
            size += len(plans) * sum(build.values[key].nbytes for key in build.weight_keys)
            if size * (runs if its["seed"] == wanted.builds[0]["seed"] else 1) > _MOST_BYTES:
                text = f"The members' weights would take more than {_MOST_BYTES >> 30} GB in all."
                raise ArgumentError(text, "Use fewer settings, folds or runs.", USE_MAP)
            self._show("Models", number, len(wanted.builds), {})
            if number == 1 and self.driver.has_trainer:
                yield from packs.compile_ahead(build.group, build.values)
            yield from packs.poll(wait=False)
            yield Wait()

    def _add(self, builds: Builds, model: Any, plans: Sequence[Plan]) -> Build:
        has_folds = bool(len(plans[0].validation))
        check_model(model, [Kind.TRAIN, *[Kind.TEST, Kind.PREDICT] * has_folds])
        if isinstance(dialect_of(model), Keras2) or hasattr(model, "preprocess_samples"):
            text = "fit_together() takes no model of Keras 2, nor one with `preprocess_samples()`."
            raise ModelError(text, USE_MAP)
        build = builds.add(self.program.for_member(model, backend_of(model), plans[0].seed), plans)
        tests = (traced for traced in build.group.program.steps if traced.step.kind is Kind.TEST)
        if self._wanted.patience is not None and "loss" not in next(tests).logs.by_name:
            raise ModelError("`patience` goes by `val_loss`, but `test_step` returns no `loss`.")
        return build

    def _read(self, program: Program, kind: Kind) -> Batch:
        values = self._data[:1] if kind is Kind.PREDICT else self._data
        return self.reader(self.name, kind, program).all_data(values)

    def _resume(self, store: Store, has_work: bool) -> None:
        store.begin(self._wanted.seed)
        if begun := sum(bool(member.logs or member.status) for member in self._members):
            text = (
                f"The checkpoint has {self._finished} of the {len(self._members)} members finished"
            )
            others = f", and {begun - self._finished} begun." if begun > self._finished else "."
            self.notices.inform("resumed", text + others)
        if has_work:
            self.driver.start()

    def _write(self, members: Sequence[Member]) -> None:
        if self._store is not None:
            with self.context.writing:
                for member in members:
                    self._store.write(member)

    def _finish(self, packs: Packs, members: Sequence[Member]) -> Routine[None]:
        for member in members:
            self._average_weights(member)
        for member, predictions in zip(members, (yield from packs.predict(members)), strict=True):
            keys = self._members[member].weight_keys
            member.values, member.kept = {}, {key: np.array(member.kept[key]) for key in keys}
            member.predictions = list(map(values_of, predictions))
            self._note_finished(member)
        self._write(members)
        self._running = [member for member in self._running if not member.status]
        if self.settings.verbose == 2:
            self.notices.post(Print("stdout", f"Members {self._finished}/{len(self._members)}\n"))

    def _average_weights(self, member: Member) -> None:
        """As at the end of a fit. Early stopping then restores the weights from before that."""
        program = self._members[member].group.program
        method, base = "finalize_variable_values", program.dialect.keras.optimizers.Optimizer
        optimizer = program.model.optimizer
        may_change = optimizer.use_ema or getattr(type(optimizer), method) is not getattr(
            base, method
        )
        if may_change and member.plan.patience is None and member.logs:
            program.state.write({key: (value,) for key, value in member.values.items()})
            program.dialect.finish_training(program.model)
            member.kept = {
                key: np.array(its) for key, (its,) in program.state.read(member.values).items()
            }

    def _note_finished(self, member: Member) -> None:
        build, self._outputs[member] = self._members[member], None
        if build.model is not None:
            build.model.set_weights([member.kept[key] for key in build.weight_keys])
            self._outputs[member] = without_pending_calls(partial(made_up_outputs, build.model))
        self._finished += 1
        self._finished_epochs += member.plan.epochs

    def _after_epoch(self) -> None:
        if time.monotonic() > self._saved_at + self.settings.control.checkpoint_every:
            self.save()
        epochs = sum(m.plan.epochs if m.status else len(m.logs) for m in self._running)
        logs = {"members finished": self._finished, "left": len(self._members) - self._finished}
        self._show("Epochs", self._finished_epochs + epochs, self._all_epochs, logs)

    def _show(self, what: str, done: int, total: int, logs: dict[str, Any]) -> None:
        if self.settings.verbose == 1 and time.monotonic() > self._shown_at + _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            self.notices.show(ShowProgress(what, 0, done, total, logs))

    def _for_r(self, member: Member, build: Build) -> dict[str, Any]:
        predictions = member.predictions or None
        steps = (its for its in build.group.program.steps if its.step.kind is Kind.PREDICT)
        return {
            "status": member.status,
            "epoch": member.epoch,
            "history": dict(sorted(member.history().items())),
            "weights": bytearray().join(member.kept[key].tobytes() for key in build.weight_keys),
            "predictions": predictions and next(steps).pack_predictions(predictions),
            "outputs": self._outputs[member],
        }
