"""A model as the steps that have been traced from it, and their state."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.batches.batch import Batch, Layout, Signature
from kerasfleet.batches.leaves import show_shape
from kerasfleet.errors import BatchError, FleetError, ModelError
from kerasfleet.program import graphs
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.export import Export, export
from kerasfleet.program.layout import layout_of
from kerasfleet.program.state import State
from kerasfleet.program.trace import MetricLog, Target, Trace, Tracer
from kerasfleet.protocol import Kind, Reading, Step, Variable
from kerasfleet.values import Array, Role


@dataclass(frozen=True)
class Traced:
    """A step, and what the session needs in order to read its outputs."""

    step: Step
    signature: Signature
    logs: dict[str, MetricLog | int]
    prediction: Any
    has_norms: bool
    random: bool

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


def _reason(error: Exception) -> str:
    text = re.sub(r"\x1b\[\d+m", "", str(error)).split("Arguments received by")[0]
    return " ".join(text.split())[:600]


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
        self.seed_keys: set[str] = set()
        self._warn = warn
        stateful = [x for x in self.dialect.layers(model) if getattr(x, "stateful", False) is True]
        self._fixed_rows = bool(stateful)
        if stateful and target.several_replicas:
            raise ModelError(
                f"Layer `{stateful[-1].name}` is a stateful RNN, whose state cannot be split by "
                "rows over replicas.",
                "Use `devices = 1`.",
            )

    def layout(self, kind: Kind) -> Layout:
        return layout_of(self.model, self.dialect, kind)

    def find(self, kind: Kind, batch: Batch) -> Traced | None:
        return next(
            (t for t in self.steps if t.step.kind is kind and t.signature.accepts(batch)), None
        )

    def trace_for(self, kind: Kind, batch: Batch) -> Traced:
        """Traces a step for a batch that no step takes yet."""
        types = batch.types
        if self._fixed_rows:
            types = tuple(replace(t, shape=(batch.rows, *t.shape[1:])) for t in types)
        exact = Signature(batch.structure, types)
        floated = exact.floated(self.dialect.keras.backend.floatx())
        # Code that was written for doubles may reject R's integers.
        attempt = self._try(kind, exact)
        if isinstance(attempt, Exception) and floated != exact:
            retry = self._try(kind, floated)
            attempt = attempt if isinstance(retry, Exception) else retry
        if isinstance(attempt, Exception):
            raise self._blame(attempt, kind, batch) from attempt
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

    def logs(self, reading: Reading, at_end: bool = False) -> dict[str, Any]:
        """A step's logs, from the metrics' state in the session and the step's outputs."""
        if reading.step is None:
            return {}
        logs = {}
        for name, source in self.steps[reading.step].logs.items():
            if isinstance(source, int):
                logs[name] = reading.outputs[source]
            else:
                result = source.metric.result()
                logs[name] = result if source.key is None else result[source.key]
        # Like Keras, prefer the metrics of the whole pass to a last batch's values.
        if at_end and any(isinstance(s, int) for s in self.steps[reading.step].logs.values()):
            metrics = self.model.get_metrics_result()
            logs = metrics if metrics.keys() == logs.keys() else logs
        arrays = {name: np.asarray(value) for name, value in logs.items()}
        return self.dialect.order_logs(
            {name: float(a.item()) if a.size == 1 else a for name, a in arrays.items()}
        )

    def predictions(self, arrays: list[Array]) -> Any:
        return tf.nest.pack_sequence_as(self.steps[0].prediction, arrays)

    def loss_key(self) -> str | None:
        """The variable in which the loss of an epoch is summed, if there is one."""
        source = self.steps[0].logs.get("loss")
        total = getattr(source.metric, "total", None) if isinstance(source, MetricLog) else None
        return None if total is None else self.state.key_of(total)

    def _try(self, kind: Kind, signature: Signature) -> tuple[Signature, Trace] | Exception:
        try:
            return signature, self._tracer.trace(kind, signature)
        except FleetError:
            raise
        except Exception as error:
            return error

    def _blame(self, error: Exception, kind: Kind, batch: Batch) -> FleetError:
        """Whether a trace failed because of the batch or of the model."""
        reason = _reason(error)
        shapes = ", ".join(show_shape(array.shape) for array in batch.arrays)
        about_shapes = re.search(r"[Ss]hape|[Dd]imension|[Rr]ank|structure", reason)
        if batch.doubt and about_shapes:
            return BatchError(batch.doubt)
        if "None values not supported" in reason and len(batch.arrays) == 1:
            return BatchError("It has no `y`, which the model's loss needs.")
        if self.steps and not any(traced.signature.accepts(batch) for traced in self.steps):
            before = ", ".join(show_shape(t.shape) for t in self.steps[0].signature.types)
            return BatchError(f"Its arrays have shapes {shapes}, but the model expects {before}.")
        if "is incompatible with the layer" in reason:
            return BatchError(f"Its arrays have shapes {shapes}, which the model rejects.")
        return ModelError(f"The model's {kind.value} step could not be traced.")

    def _add(self, kind: Kind, signature: Signature, trace: Trace) -> Traced:
        for key, variable in self.state.declared_variables().items():
            self.state.add(variable, key)
        exported = export(trace, len(self.steps), kind, signature, self.state, self._statistics())
        self._seed_generators(trace.notes.seed_generators)
        raw_random = graphs.raw_random_ops(exported.op_types)
        self._warn_of(exported, raw_random)
        random = bool(raw_random or trace.notes.seed_generators)
        self.steps.append(
            Traced(exported.step, signature, trace.logs, trace.prediction, trace.has_norms, random)
        )
        return self.steps[-1]

    def _statistics(self) -> set[str]:
        keys = {
            self.state.key_of(variable)
            for layer in self.dialect.layers(self.model)
            if isinstance(layer, self.dialect.keras.layers.BatchNormalization)
            and not getattr(layer, "synchronized", False)
            for variable in layer.non_trainable_weights
            if layer.trainable
        }
        self.state.roles.update(dict.fromkeys(keys, Role.AVERAGED))
        return keys

    def _seed_generators(self, generators: list[Any]) -> None:
        """Applies `seed` to the generators that were given none of their own."""
        optimizer = getattr(self.model, "optimizer", None)
        for generator in generators:
            if (key := self.state.key_of(generator.state)) in self.seed_keys:
                continue
            self.seed_keys.add(key)
            if self._seed is not None and generator.get_config()["seed"] is None:
                first = np.random.default_rng([self._seed, len(self.seed_keys)]).integers(10**9)
                # Counting on from the steps so far, a second fit draws new masks.
                generator.state.assign([first, int(optimizer.iterations) if optimizer else 0])

    def _warn_of(self, exported: Export, raw_random: list[str]) -> None:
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
        if exported.odd_metrics:
            self._warn(
                "state",
                f"The metric variable `{exported.odd_metrics[0]}` is not a running sum, but the "
                "replicas' copies are added up, so that metric will differ from one device's.",
            )
