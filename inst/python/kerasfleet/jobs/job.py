"""What a fit, an evaluation and a prediction have in common."""

from __future__ import annotations

from typing import Any

from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.names import Naming
from kerasfleet.engine.context import RunContext
from kerasfleet.jobs.passes import Pass, Passes
from kerasfleet.jobs.tally import Tally
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.program.layout import fitted_names
from kerasfleet.program.program import Program
from kerasfleet.program.state import updates_so_far
from kerasfleet.r_protocol.errors import BatchError
from kerasfleet.r_protocol.routines import Routine, Status
from kerasfleet.r_protocol.settings import Data
from kerasfleet.resuming import first_weights
from kerasfleet.resuming.rebuilds import Rebuilds
from kerasfleet.sources import choose
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.sources.preprocessing import preprocessing_of
from kerasfleet.sources.randomness import Randomness, of_r
from kerasfleet.sources.reader import Reader
from kerasfleet.sources.stream import Stream
from kerasfleet.supervisor.timekeeper import NOTICEABLE_SECONDS
from kerasfleet.wire.protocol import Kind

_TOLD_OF_POSITIONS = "kerasfleet_told_of_positions"  # an attribute of a model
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

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.program, self.driver, self.mirror = context.program, context.driver, context.mirror
        self.tally = Tally(context)
        self.settings, self.notices = context.settings, context.notices
        self.model = self.program.model
        self.callbacks = Callbacks(self.settings.callbacks, self.program.dialect.keras.callbacks)
        self.rebuilds = Rebuilds(self.program, self.callbacks, self.kind)
        self.passes = Passes(context, self.callbacks, self.rebuilds, self.tally)
        self.streams: list[Stream] = []
        shared = self.program.backend.random_streams()
        if stream := self.settings.r_state.random_stream:
            shared["r"] = of_r(*stream)
        self.randomness = Randomness(self.program.dialect.seed_methods(), shared)
        self.names = fitted_names(self.model).copy()
        self._had_steps = updates_so_far(self.model) > 0
        self.open_stream(self.name, self.kind, self.settings.data)

    @property
    def history(self) -> list[tuple[int, dict[str, Any]]]:
        """The number and the logs of each finished epoch."""
        return []

    def adopt_history(self, history: list[tuple[int, dict[str, Any]]]) -> None:
        """Takes another worker's history, which may have an epoch that this worker did not end."""

    def reader(self, name: str, kind: Kind, program: Program | None = None) -> Reader:
        def inform(label: str, text: str) -> None:
            self.notices.inform_once("names", f"In the {name} data: {text}", f"{name} {label}")

        layout = (program or self.program).layout(kind)
        naming = Naming(layout, self.names, kind is Kind.TRAIN, inform, self._note_lack_of_names)
        conformer = Conformer(layout, self.settings.control.allow_na, self.notices.warn, naming)
        preprocessing = preprocessing_of(self.model, self.program.backend, self.randomness)
        return Reader(name, conformer, kind is Kind.PREDICT, preprocessing)

    def _note_lack_of_names(self, label: str, what: str) -> None:
        """Keras's file of a model has no place for the names, so a loaded model has lost them."""
        if _TOLD_OF_POSITIONS in vars(self.model) or not self._is_trained():
            return
        vars(self.model)[_TOLD_OF_POSITIONS] = True
        self.notices.inform(
            "names",
            f"This model is trained, but does not know the names of its {what}, as after "
            f"load_model(). So it takes the {what} of `{label}` by position, as Keras does. They "
            "must be in the order in which it was trained on them.",
        )

    def _is_trained(self) -> bool:
        """In a fit, a model whose optimizer is new is about to learn its names."""
        if self._had_steps or self.kind is Kind.TRAIN:
            return self._had_steps
        last = list(first_weights.judged_weights(self.program))[-1:]
        values = ((first_weights.value_of(weight, self.program), its) for _, weight, its in last)
        return not last or any(first_weights.was_set(*pair, self.program) for pair in values)

    def open_stream(self, name: str, kind: Kind, data: Data) -> Stream:
        self.streams.append(
            choose.open_stream(kind, data, self.reader(name, kind), self.driver.host.lasting_array)
        )
        return self.streams[-1]

    def agree_with_workers(self) -> Routine[None]:
        return self.context.peers.agree_on_call(
            self.settings, self.streams, self.driver.devices, self.callbacks
        )

    def build_for_callbacks(self, epoch: int = 0, step: int = 0) -> Routine[None]:
        """Builds what Keras builds before it calls a callback. The pass is to begin at `step`.

        A callback may prepare the source. So no batch is drawn early from the user's code, unless
        some layer is yet to be built.
        """
        if not (self.callbacks.all and self.program.backend.builds_first) or self.program.steps:
            return
        stream, batch = self.streams[0], None
        is_built = all(layer.built for layer in self.program.dialect.layers(self.model))
        if stream.source.is_plain_data or not is_built:
            batch = yield from stream.peek(epoch, step)
        if batch is not None or is_built:
            without_pending_calls(lambda: self.program.build(self.kind, batch))
        self.rebuilds.start_from(self.rebuilds.history)

    def run(self) -> Routine[Status]:
        raise NotImplementedError

    def note_snapshot(self) -> None:
        """Notes the latest snapshot for a checkpoint, if it is new. Only R's thread calls this."""

    def save(self) -> None:
        """Called at any ending, once the model holds the last snapshot."""

    def what_is_kept(self) -> tuple[str, ...]:
        """After `save`, hints for the error of a trainer that is lost."""
        return ()

    def close(self) -> None:
        for stream in self.streams:
            stream.close()

    def result(self) -> dict[str, Any]:
        raise NotImplementedError

    def params(self) -> dict[str, Any]:
        verbose, epochs = self.settings.verbose, self.settings.epochs
        return {"verbose": verbose, "epochs": epochs, "steps": self.streams[0].steps}

    def snapshot_seconds(self) -> float:
        """The time that the session has spent on writing snapshots to the model or to disk."""
        return self.mirror.seconds

    def input_seconds(self) -> float:
        """The trainer's idle time, less that for its host, callbacks, tracing and snapshots."""
        times = self.driver.times
        idle = times.idle - sum(times.causes_of_idling().values()) - self.snapshot_seconds()
        return max(0.0, idle - self.callbacks.seconds - self.passes.tracing_seconds)

    def advise_on_input(self) -> None:
        waiting, computing = self.input_seconds(), self.driver.times.computing
        if advice := self.driver.times.advice():
            self.notices.inform_once("link", advice, topic="host")
        if waiting > max(NOTICEABLE_SECONDS, computing) and self.notices.is_first_worker:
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
        self.mirror.reset_metrics()
        yield from self.passes.run(this)
        self.check_not_empty(this)
        self.warn_if_short(this)
        yield from self.passes.call("on_test_end", dict(this.logs))
