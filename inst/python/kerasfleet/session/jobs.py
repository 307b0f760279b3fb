"""What a fit, an evaluation and a prediction have in common; and the last two."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from kerasfleet.batches.conform import Conformer
from kerasfleet.errors import ArgumentError, BatchError, ModelError
from kerasfleet.program.facts import model_facts
from kerasfleet.program.layout import overrides
from kerasfleet.protocol import Kind
from kerasfleet.routines import Routine, Status
from kerasfleet.session.agreement import insist_on_same, settings_facts
from kerasfleet.session.callbacks import Callbacks
from kerasfleet.session.engine import Engine
from kerasfleet.session.notices import Notices
from kerasfleet.session.passes import Pass, Passes
from kerasfleet.session.rebuilds import Rebuilds
from kerasfleet.session.settings import Settings
from kerasfleet.sources import choose
from kerasfleet.sources.preprocessing import preprocessing_of
from kerasfleet.sources.reader import Reader
from kerasfleet.sources.stream import Stream

_NOTICEABLE_SECONDS = 2.0
_METHODS = {Kind.TRAIN: "fit", Kind.TEST: "evaluate", Kind.PREDICT: "predict"}
_ADVICE = {
    "generator": "Make batches in parallel, with `batch_source(fn, n, workers = 4)`.",
    "indexed": "Give batch_source() more `workers`.",
    "arrays": "A larger `batch_size` will be faster.",
    "dataset": "Try `num_parallel_calls` in dataset_map(), dataset_cache() or dataset_prefetch(); "
    "for R code, `batch_source(fn, n, workers = 4)`.",
}


class Job:
    kind: Kind
    name: str
    joins_cluster = True

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        notices: Notices,
        writing: AbstractContextManager[object],
    ) -> None:
        """While a checkpoint is written inside `writing`, no signal ends the process."""
        self.engine = engine
        self.settings = settings
        self.notices = notices
        self.model = engine.program.model
        self.callbacks = Callbacks(settings.callbacks, engine.program.dialect.keras.callbacks)
        self.rebuilds = Rebuilds(engine.program, self.callbacks, self.kind)
        self.passes = Passes(engine, self.callbacks, self.rebuilds, notices, settings.verbose)
        self.history: list[tuple[int, dict[str, Any]]] = []  # each finished epoch's logs
        self.streams: list[Stream] = []
        self._warn_of_own_methods()
        self.open_stream(self.name, self.kind, settings.data)

    def _warn_of_own_methods(self) -> None:
        """A model that preprocesses overrides them just for that, which is done here too."""
        kinds = [self.kind, Kind.TEST] if self.settings.validation else [self.kind]
        methods = (_METHODS[kind] for kind in kinds)
        own = [f"`{m}()`" for m in methods if overrides(self.model, self.engine.program.dialect, m)]
        if own and preprocessing_of(self.model) is None:
            self.notices.warn(
                "override",
                f"The model has its own {' and '.join(own)}, which "
                f"{_METHODS[self.kind]}_distributed() does not call. Move that code into a "
                "callback, a step, or a `preprocess_samples()` method if it prepares the data.",
            )

    def reader(self, name: str, kind: Kind) -> Reader:
        layout = self.engine.program.layout(kind)
        conformer = Conformer(layout, self.settings.control.allow_na, self.notices.warn)
        return Reader(name, conformer, kind is Kind.PREDICT, preprocessing_of(self.model))

    def open_stream(self, name: str, kind: Kind, data: choose.Data) -> Stream:
        self.streams.append(choose.open_stream(kind, data, self.reader(name, kind)))
        if self.streams[-1].source.in_background:
            self.engine.slice = 0.001  # Each call of R from a dataset waits for a slice to end.
        return self.streams[-1]

    def meet_the_others(self) -> Routine[None]:
        """Checks that a cluster's workers are about the same thing, and divides the data."""
        engine, team = self.engine, self.engine.team
        if team.size == 1:
            return
        settings = settings_facts(self.settings, self.streams, engine.supervisor.devices)
        model = model_facts(self.model, engine.program.dialect)
        offers = yield from team.gather((settings, model, self.callbacks.needs()))
        all_settings, models, needs = zip(*offers, strict=True)
        insist_on_same(all_settings, ArgumentError, "settings")
        insist_on_same(models, ModelError, "models")
        self.callbacks.join(needs, first=team.rank == 0)
        for stream in self.streams:
            if stream.source.divisible:
                stream.source.divide(team.rank, team.size)

    def run(self) -> Routine[Status]:
        raise NotImplementedError

    def save(self) -> None:
        """Called at any ending, once the model holds the last snapshot."""

    def close(self) -> None:
        for stream in self.streams:
            stream.source.close()

    def result(self) -> dict[str, Any]:
        raise NotImplementedError

    def params(self) -> dict[str, Any]:
        verbose, epochs = self.settings.verbose, self.settings.epochs
        return {"verbose": verbose, "epochs": epochs, "steps": self.streams[0].steps}

    def input_seconds(self) -> float:
        """The trainer waited for input whenever it was idle and nothing else went on."""
        idle = self.engine.supervisor.effort.idle
        return max(0.0, idle - self.callbacks.seconds - self.passes.tracing_seconds)

    def advise_on_input(self) -> None:
        waiting, computing = self.input_seconds(), self.engine.supervisor.effort.computing
        if waiting > max(_NOTICEABLE_SECONDS, computing) and self.notices.shows_progress:
            advice = _ADVICE.get(self.settings.data.kind, _ADVICE["generator"])
            self.notices.inform_once(
                "input",
                f"The devices have waited {waiting:.1f} s for batches, and computed for "
                f"{computing:.1f} s. {advice}",
                topic="input",
            )

    def check_not_empty(self, done: Pass) -> None:
        if not done.step and not done.stream.drawn:
            raise BatchError(
                f"The {done.stream.name} data ended before its first batch.",
                "A generator returns NULL only to end an epoch.",
            )

    def warn_if_short(self, done: Pass, consequence: str = "") -> bool:
        promised = done.stream.steps_given and not done.stream.capped
        short = done.ran_out and (not done.step or promised)
        if short:
            of = f" of {done.stream.steps}" if promised else ""
            self.notices.warn(
                "exhausted",
                f"The {done.stream.name} data ran out after {done.step}{of} steps. {consequence}",
            )
        return short

    def evaluate(self, this: Pass) -> Routine[None]:
        self.model.stop_evaluating = False
        yield from self.passes.call("on_test_begin", {})
        self.engine.reset_metrics()
        yield from self.passes.run(this)
        self.check_not_empty(this)
        self.warn_if_short(this)
        yield from self.passes.call("on_test_end", dict(this.logs))


class Evaluation(Job):
    kind, name = Kind.TEST, "evaluation"
    _logs: dict[str, Any] | None = None

    def run(self) -> Routine[Status]:
        self.engine.start()
        yield from self.callbacks.attach(self.model, self.params())
        this = Pass(self.kind, self.streams[0])
        yield from self.evaluate(this)
        self._logs = this.logs
        self.notices.show("pass", steps=this.step, logs=this.logs)
        return Status.STOPPED if self.model.stop_evaluating else Status.COMPLETED

    def result(self) -> dict[str, Any]:
        return {"value": self._logs}


class Prediction(Job):
    kind, name = Kind.PREDICT, "prediction"
    joins_cluster = False  # Each worker gets the predictions for what it passes.
    _pass: Pass | None = None

    def run(self) -> Routine[Status]:
        self.engine.start()
        yield from self.callbacks.attach(self.model, self.params())
        self.model.stop_predicting = False
        yield from self.passes.call("on_predict_begin", {})
        this = self._pass = Pass(self.kind, self.streams[0])
        yield from self.passes.run(this)
        self.check_not_empty(this)
        self.warn_if_short(this)
        yield from self.passes.call("on_predict_end", {})
        self.notices.show("pass", steps=this.step, logs={})
        return Status.STOPPED if self.model.stop_predicting else Status.COMPLETED

    def result(self) -> dict[str, Any]:
        entries = self._pass.entries if self._pass else []
        batches = [entry.result for entry in entries if isinstance(entry.result, tuple)]
        if not batches:
            return {"value": None}
        outputs = [_join(parts) for parts in zip(*batches, strict=True)]
        return {"value": self.engine.program.predictions(outputs)}


def _join(parts: tuple[Any, ...]) -> Any:
    """One array, or a list of rows where their shapes differ from batch to batch."""
    if len({part.shape[1:] for part in parts}) > 1:
        return [row for part in parts for row in part]
    return np.concatenate(parts)
