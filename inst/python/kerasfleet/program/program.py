"""A model as the steps that have been traced from it, and their state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.batches.batch import Batch, Layout, Signature
from kerasfleet.errors import FleetError, ModelError
from kerasfleet.program import graphs
from kerasfleet.program.blame import blame
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.export import Export, export
from kerasfleet.program.layout import layout_of
from kerasfleet.program.logs import LogSources, MetricLog, as_numbers
from kerasfleet.program.rows.check import FIXED_ROWS_HINT, Check, needs_check
from kerasfleet.program.rows.normalisation import Statistics
from kerasfleet.program.state import State
from kerasfleet.program.trace import Target, Trace, Tracer
from kerasfleet.protocol import Kind, Reading, Step, Variable, Xla
from kerasfleet.values import Array, Role


@dataclass(frozen=True)
class Traced:
    """A step, and what the session needs in order to read its outputs."""

    step: Step
    signature: Signature
    logs: LogSources
    prediction: Any
    classes: frozenset[int]  # the number of them, for each output whose targets are labels
    normalises_by_replica: bool

    @property
    def keys(self) -> list[str]:
        return [captured.key for captured in self.step.captures if isinstance(captured, Variable)]


def check_model(model: Any, kind: Kind) -> None:
    dialect = dialect_of(model)
    dialect.check()
    if kind is not Kind.PREDICT and not dialect.is_compiled(model):
        raise ModelError("The model is not compiled.", "Call compile() on it first.")
    if getattr(model, "run_eagerly", False):
        raise ModelError(
            "The model is compiled with `run_eagerly = TRUE`, but replicas run a traced graph.",
            "Compile it without that, or debug it with fit().",
        )


class Program:
    def __init__(
        self, model: Any, target: Target, seed: int | None, warn: Callable[[str, str], None]
    ) -> None:
        self.model = model
        self.dialect = dialect_of(model)
        self.state = State(model, self.dialect)
        self.steps: list[Traced] = []
        self._target = target
        self._tracer = Tracer(model, self.dialect, target)
        self._seed = seed
        self._seeded: dict[int, Any] = {}  # seed generators, by id()
        self._unchecked: dict[int, Trace] = {}  # by the step's number
        self._held: Batch | None = None  # a single row, which cannot be split by itself
        self._warn = warn
        stateful = [x for x in self.dialect.layers(model) if getattr(x, "stateful", False) is True]
        self._fixed_rows = bool(stateful)
        if stateful and target.several_replicas:
            raise ModelError(
                f"Layer `{stateful[-1].name}` is a stateful RNN, whose state cannot be split by "
                "rows over replicas.",
                "Use `devices = 1`.",
            )

    @property
    def xla(self) -> Xla:
        """What the model asks for. Only a single replica gets it."""
        return self.dialect.xla(self.model)

    def layout(self, kind: Kind) -> Layout:
        return layout_of(self.model, self.dialect, kind)

    def find(self, kind: Kind, batch: Batch) -> Traced | None:
        return next(
            (t for t in self.steps if t.step.kind is kind and t.signature.accepts(batch)), None
        )

    def trace_for(self, kind: Kind, batch: Batch) -> Traced:
        """Traces a step for a batch that no step takes yet."""
        types = batch.types
        fixed = tuple(replace(t, shape=(batch.rows, *t.shape[1:])) for t in types)
        if self._fixed_rows:
            types = fixed
        exact = Signature(batch.structure, types)
        attempt = self._try(kind, exact)
        # Code that was written for floatx may reject R's integers or NumPy's doubles.
        for recast in exact.recast(batch, self.dialect.keras.backend.floatx()):
            if isinstance(attempt, Exception):
                retry = self._try(kind, recast)
                attempt = attempt if isinstance(retry, Exception) else retry
        if isinstance(attempt, Exception):
            with_rows = Signature(batch.structure, fixed)
            return self._add(kind, *self._with_fixed_rows(kind, with_rows, batch, attempt))
        # The model takes two sizes on an axis: one more trace may serve for all.
        for earlier in reversed(self.steps):
            if earlier.step.kind is kind and earlier.signature.resembles(batch):
                wide = self._try(kind, earlier.signature.widened(batch))
                attempt = attempt if isinstance(wide, Exception) else wide
                break
        return self._add(kind, *attempt)

    def trace_signature(self, kind: Kind, signature: Signature) -> Traced:
        attempt = self._try(kind, signature)
        if isinstance(attempt, Exception):
            raise ModelError(f"The model's {kind.value} step could not be traced.") from attempt
        return self._add(kind, *attempt)

    def forget_steps(self) -> list[tuple[Kind, Signature]]:
        """Starts afresh from the model as it now is. Returns what the steps were traced for."""
        signatures = [(traced.step.kind, traced.signature) for traced in self.steps]
        self.steps.clear()
        self.state.clear()
        self._unchecked.clear()
        return signatures

    def awaits_check(self, traced: Traced) -> bool:
        return traced.step.number in self._unchecked

    def check(self, traced: Traced, batch: Batch) -> None:
        """Warns if the replicas' step does not agree with an unsplit one on these rows."""
        pairs = zip(batch.arrays, traced.signature.dtypes, strict=True)
        if batch.rows == 1:
            held, self._held = self._held, replace(batch, arrays=tuple(a.copy() for a, _ in pairs))
            if held is None or [a.shape for a in held.arrays] != [a.shape for a in batch.arrays]:
                return
            joined = map(np.concatenate, zip(held.arrays, batch.arrays, strict=True))
            pairs = zip(joined, traced.signature.dtypes, strict=True)
        arrays = [a if dtype == "string" else a.astype(dtype, copy=False) for a, dtype in pairs]
        trace, step, self._held = self._unchecked.pop(traced.step.number), traced.step, None
        if traced.normalises_by_replica or self._target.gpu:
            # The check runs on the CPU, and must not take a replica's own statistics for a fault.
            moving = Statistics.MOVING if traced.normalises_by_replica else self._target.statistics
            target = replace(self._target, gpu=False, statistics=moving)
            trace = Tracer(self.model, self.dialect, target).trace(step.kind, traced.signature)
            step = export(
                trace, 0, step.kind, traced.signature, self.state, self._statistics()
            ).step
        assert trace.replicas is not None
        splitting = trace.replicas.splitting
        graph, values, sums = trace.function.graph, self.state.known, splitting.combiner.sums
        if finding := Check(graph, step.captures, values, splitting.claims, sums).run(arrays):
            self._warn(finding.kind, finding.text)

    def logs(self, reading: Reading, at_end: bool = False) -> dict[str, Any]:
        """A step's logs, from the metrics' state in the session and the step's outputs."""
        if reading.step is None:
            return {}
        sources = self.steps[reading.step].logs
        # Like Keras, prefer the metrics of the whole pass to a last batch's values.
        if at_end and any(isinstance(source, int) for source in sources.by_name.values()):
            metrics = self.model.get_metrics_result()
            if metrics.keys() == sources.returned:
                return self.dialect.order_logs(as_numbers(metrics))
        logs = as_numbers(sources.values(reading.outputs))
        was_nested = sources.returned != logs.keys()  # Keras sorts before it flattens.
        return logs if was_nested else self.dialect.order_logs(logs)

    def epoch_logs(self, training: dict[str, Any], validation: dict[str, Any]) -> dict[str, Any]:
        order = self.dialect.order_logs
        prefixed = order({f"val_{name}": value for name, value in validation.items()})
        was_nested = list(training) != list(order(training))
        return training | prefixed if was_nested else order(training | prefixed)

    def predictions(self, arrays: list[Array]) -> Any:
        return tf.nest.pack_sequence_as(self.steps[0].prediction, arrays)

    def loss_key(self) -> str | None:
        """The variable in which the loss of an epoch is summed, if there is one."""
        source = self.steps[0].logs.by_name.get("loss")
        total = getattr(source.metric, "total", None) if isinstance(source, MetricLog) else None
        return None if total is None else self.state.key_of(total)

    def _try(self, kind: Kind, signature: Signature) -> tuple[Signature, Trace] | Exception:
        try:
            return signature, self._tracer.trace(kind, signature)
        except FleetError:
            raise
        except Exception as error:
            return error

    def _with_fixed_rows(
        self, kind: Kind, fixed: Signature, batch: Batch, error: Exception
    ) -> tuple[Signature, Trace]:
        """The last try after an `error`: the model's code may need to know the number of rows."""
        attempt = self._try(kind, fixed)
        if isinstance(attempt, Exception):
            raise blame(
                self.model,
                self.layout(kind),
                kind,
                batch,
                [traced.signature for traced in self.steps],
                lambda signature: not isinstance(self._try(kind, signature), Exception),
            ) from error
        if self._target.several_replicas:
            raise ModelError(
                "The model needs a fixed number of rows, so its batches cannot be split over "
                "replicas.",
                FIXED_ROWS_HINT,
            ) from error
        return attempt

    def _add(self, kind: Kind, signature: Signature, trace: Trace) -> Traced:
        for key, variable in self.state.declared_variables().items():
            self.state.add(variable, key)
        exported = export(trace, len(self.steps), kind, signature, self.state, self._statistics())
        self._seed_generators(trace.notes.seed_generators)
        replicas = trace.replicas
        self._warn_of(exported, replicas.metrics.inexact if replicas else [])
        is_first = all(traced.step.kind is not kind for traced in self.steps)
        waiting = any(self.steps[number].step.kind is kind for number in self._unchecked)
        if replicas and (is_first or waiting) and needs_check(replicas.splitting.claims):
            self._unchecked[exported.step.number] = trace
        by_replica = replicas is not None and replicas.normalisation.uses_own_rows
        classes = frozenset(trace.notes.classes)
        step = exported.step if replicas else replace(exported.step, xla=self.xla)
        self.steps.append(
            Traced(step, signature, trace.logs, trace.prediction, classes, by_replica)
        )
        return self.steps[-1]

    def _statistics(self) -> set[str]:
        keys = {
            self.state.key_of(variable)
            for layer in self.dialect.layers(self.model)
            if isinstance(layer, self.dialect.keras.layers.BatchNormalization)
            and not getattr(layer, "synchronized", False)
            and self._target.statistics is not Statistics.WHOLE
            for variable in layer.non_trainable_weights
            if layer.trainable
        }
        self.state.roles.update(dict.fromkeys(keys, Role.AVERAGED))
        return keys

    def _seed_generators(self, generators: list[Any]) -> None:
        """Applies `seed` to the generators that were given none of their own."""
        optimizer = getattr(self.model, "optimizer", None)
        for generator in generators:
            if id(generator) in self._seeded:
                continue
            self._seeded[id(generator)] = generator
            if self._seed is not None and generator.get_config()["seed"] is None:
                first = np.random.default_rng([self._seed, len(self._seeded)]).integers(10**9)
                # Counting on from the steps so far, a second fit draws new masks.
                generator.state.assign([first, int(optimizer.iterations) if optimizer else 0])

    def _warn_of(self, exported: Export, inexact_metrics: list[str]) -> None:
        raw_random = graphs.raw_random_ops(exported.op_types)
        if raw_random and (self._target.several_replicas or self._seed is not None):
            self._warn(
                "random",
                f"The model draws from raw TensorFlow random ops ({', '.join(raw_random)}). "
                "Seeded ones give every replica the same noise, and neither `seed` nor a restart "
                "repeats them. Use Keras 3's random_*() functions with a seed generator.",
            )
        if exported.local_state:
            self._warn(
                "state",
                f"Each replica updates `{exported.local_state[0]}` from its own rows, so it will "
                "differ from one device's. The model gets the replicas' average.",
            )
        if inexact_metrics:
            self._warn(
                "state",
                f"The metric `{inexact_metrics[0]}` will differ from one device's. It is no plain "
                "sum over rows, and cannot be given the whole batch: it is updated inside control "
                "flow, from text, or from values other than its arguments.",
            )
        elif exported.odd_metrics:
            self._warn(
                "state",
                f"The metric variable `{exported.odd_metrics[0]}` is not a running sum, but the "
                "replicas' copies are added up, so that metric will differ from one device's.",
            )
