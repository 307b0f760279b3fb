"""Runs a model's own step once, symbolically, with the hooks in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import tensorflow as tf

from kerasfleet.batches.batch import Signature, pack
from kerasfleet.errors import ModelError
from kerasfleet.program.collectives import Group
from kerasfleet.program.combining import Combiner, scaled
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.hooks import Hooks, Notes
from kerasfleet.program.layout import overrides
from kerasfleet.program.patching import hooked, replaced
from kerasfleet.program.scopes import ModelScope, outside_any_scope
from kerasfleet.protocol import Kind

_GROUP_FIELDS = len(fields(Group))
_TfFunction = type(tf.function(lambda: None))


def _call_inline(_original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    return function.python_function(*args, **kwargs)


@dataclass(frozen=True)
class Target:
    """What a model is traced for. `step_reduction` is what its own steps do over rows."""

    several_replicas: bool
    gpu: bool
    step_reduction: str = "auto"


@dataclass(frozen=True)
class MetricLog:
    """A log that is a metric's result. The session works it out from the summed state."""

    metric: Any
    key: str | None = None


@dataclass
class Trace:
    """A step's logs are metrics or outputs, by index. A last output may hold gradient norms."""

    function: Any = None
    combiner: Combiner | None = None
    notes: Notes = field(default_factory=Notes)
    logs: dict[str, MetricLog | int] = field(default_factory=dict)
    prediction: Any = None  # the structure of what predict_step returns
    custom: bool = False
    has_norms: bool = False


class Tracer:
    def __init__(self, model: Any, dialect: Keras3, target: Target) -> None:
        self._model = model
        self._dialect = dialect
        self._target = target
        self._scope = ModelScope(model, dialect)

    def trace(self, kind: Kind, signature: Signature) -> Trace:
        # A tf.function inside the step is inlined, or its cached graph would
        # bypass the hooks. One that relies on autograph cannot be.
        try:
            return self._trace(kind, signature, inline=self._target.several_replicas)
        except tf.errors.OperatorNotAllowedInGraphError:
            trace = self._trace(kind, signature, inline=False)
        if kind is Kind.TRAIN and trace.combiner and not trace.combiner.collectives.used:
            raise ModelError(
                "The step updates the weights inside a tf_function(), out of the replicas' reach.",
                "Take tf_function() off that code: the whole step is compiled anyway.",
            )
        return trace

    def _trace(self, kind: Kind, signature: Signature, inline: bool) -> Trace:
        trace = Trace()
        trace.custom = overrides(self._model, self._dialect, f"{kind.value}_step") or (
            kind is not Kind.PREDICT and overrides(self._model, self._dialect, "compute_loss")
        )

        if kind is Kind.TRAIN and self._model.built and not trace.custom:
            self._scope.build_optimizer(self._model.optimizer, self._model.trainable_weights)

        def replica_step(*inputs: Any) -> list[Any]:
            group, batch = Group(*inputs[:_GROUP_FIELDS]), inputs[_GROUP_FIELDS:]
            if self._target.several_replicas:
                sums = trace.custom and self._target.step_reduction == "sum"
                trace.combiner = Combiner(group, batch, sums)
            hooks = Hooks(self._model, self._dialect, self._scope, group, trace.combiner)
            trace.notes = hooks.notes
            with self._scope.tracing(), hooks.installed(), self._settings(inline):
                step = getattr(self._model, f"{kind.value}_step")
                result = step(pack(signature.structure, batch))
            if kind is Kind.PREDICT:
                return self._predictions(trace, result)
            return self._logs(trace, result) + self._norms(trace)

        specs = [tf.TensorSpec((), tf.int32)] * _GROUP_FIELDS
        specs += [tf.TensorSpec(type_.shape, type_.dtype) for type_ in signature.types]
        try:
            with outside_any_scope():
                function = tf.function(replica_step, autograph=False)
                trace.function = function.get_concrete_function(*specs)
        except Exception:
            if trace.notes.refusal is not None:
                raise trace.notes.refusal from None
            raise
        return self._trace(kind, signature, inline) if trace.notes.stale else trace

    @contextlib.contextmanager
    def _settings(self, inline: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if inline:
                stack.enter_context(hooked(_TfFunction, "__call__", _call_inline))
            for layer in self._dialect.layers(self._model):
                # Keras would pick cuDNN by the session's devices, not the trainer's.
                if not self._target.gpu and getattr(layer, "use_cudnn", False):
                    stack.enter_context(replaced(layer, "use_cudnn", False))
            yield

    def _logs(self, trace: Trace, result: Any) -> list[Any]:
        outputs: list[Any] = []
        by_name = self._dialect.logs_by_name(self._model)
        for name, value in result.items() if isinstance(result, dict) else ():
            sources = (MetricLog(m, key) for t, m, key in trace.notes.results if t is value)
            if source := next(sources, None):
                trace.logs[name] = source
            elif name in by_name:
                trace.logs[name] = MetricLog(by_name[name])
            else:
                value = tf.cast(value, tf.float32)
                value = value if value.shape.is_fully_defined() else tf.reduce_mean(value)
                trace.logs[name] = len(outputs)
                outputs.append(scaled(value, trace.combiner.weight) if trace.combiner else value)
        return outputs

    def _norms(self, trace: Trace) -> list[Any]:
        """What shows whether a step averages over rows, where that is in doubt."""
        notes = trace.notes
        trace.has_norms = (
            bool(notes.applied)
            and (trace.custom or notes.adds_losses)
            and not notes.has_summed_loss
            and self._target.step_reduction == "auto"
        )
        if not trace.has_norms:
            return []
        dense = (
            [tf.cast(tf.convert_to_tensor(g), tf.float32) for g in grads if g is not None]
            for grads in notes.applied
        )
        return [tf.stack([tf.linalg.global_norm(grads) for grads in dense])]

    @staticmethod
    def _predictions(trace: Trace, result: Any) -> list[Any]:
        trace.prediction = tf.nest.map_structure(lambda _: 0, result)
        outputs = tf.nest.flatten(result)
        for output in outputs:
            if isinstance(output, tf.RaggedTensor | tf.SparseTensor) or output.shape.rank == 0:
                raise ModelError(
                    "The model has a scalar, sparse or ragged output, which cannot be joined by "
                    "rows.",
                    "Make it a dense array with one row for each row of the input.",
                )
        return list(map(tf.convert_to_tensor, outputs))
