"""Runs a model's own step symbolically, with the hooks in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import nn_ops

from kerasfleet.batches.batch import Signature, pack
from kerasfleet.errors import ModelError
from kerasfleet.program.collectives import Group
from kerasfleet.program.combining import Combiner
from kerasfleet.program.dialects import Keras3, private
from kerasfleet.program.hooks import Hooks, Notes, ReplicaHooks
from kerasfleet.program.layout import overrides
from kerasfleet.program.logs import LogSources, log_outputs
from kerasfleet.program.patching import hooked, replaced
from kerasfleet.program.rows.joins import ROWS
from kerasfleet.program.rows.normalisation import Statistics
from kerasfleet.program.rows.splitting import Plan, Splitting
from kerasfleet.program.scopes import ModelScope, outside_any_scope
from kerasfleet.protocol import Kind

_GROUP_FIELDS = len(fields(Group))
_TfFunction = type(tf.function(lambda: None))


def _call_inline(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    # TensorFlow swaps such a call for another implementation: cuDNN, for Keras 2's LSTM and GRU.
    if "api_implements" in private(function, "_attributes"):
        return original(function, *args, **kwargs)
    return function.python_function(*args, **kwargs)


@dataclass(frozen=True)
class Target:
    """What a model is traced for. `step_reduction` is what its own steps do over rows."""

    several_replicas: bool
    gpu: bool
    step_reduction: str = "auto"
    statistics: Statistics = Statistics.OWN
    deterministic: bool = False


@dataclass
class Trace:
    function: Any = None
    replicas: ReplicaHooks | None = None  # if there are several
    notes: Notes = field(default_factory=Notes)
    logs: LogSources = field(default_factory=LogSources)
    prediction: Any = None  # the structure of what predict_step returns
    custom: bool = False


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
            return self._until_settled(kind, signature, inline=self._target.several_replicas)
        except tf.errors.OperatorNotAllowedInGraphError:
            trace = self._until_settled(kind, signature, inline=False)
        replicas = trace.replicas
        if kind is Kind.TRAIN and replicas and not replicas.splitting.combiner.collectives.used:
            raise ModelError(
                "The step updates the weights inside a tf_function(), out of the replicas' reach.",
                "Take tf_function() off that code: the whole step is compiled anyway.",
            )
        return trace

    def _until_settled(self, kind: Kind, signature: Signature, inline: bool) -> Trace:
        """Traces again for as long as a trace finds something that it should have known."""
        plan = Plan()
        while True:
            known = plan.size
            trace = self._trace(kind, signature, inline, plan)
            if plan.size == known and not trace.notes.stale:
                return trace

    def _trace(self, kind: Kind, signature: Signature, inline: bool, plan: Plan) -> Trace:
        trace = Trace()
        trace.custom = overrides(self._model, self._dialect, f"{kind.value}_step") or (
            kind is not Kind.PREDICT and overrides(self._model, self._dialect, "compute_loss")
        )

        if kind is Kind.TRAIN and self._model.built and not trace.custom:
            self._scope.build_optimizer(self._model.optimizer, self._model.trainable_weights)

        def replica_step(*inputs: Any) -> list[Any]:
            group, batch = Group(*inputs[:_GROUP_FIELDS]), inputs[_GROUP_FIELDS:]
            if self._target.several_replicas:
                trace.replicas = self._replica_hooks(group, batch, trace.custom, plan)
            hooks = trace.replicas or Hooks(self._model, self._dialect, self._scope)
            trace.notes = hooks.notes
            with self._scope.tracing(), hooks.installed(), self._settings(inline):
                step = getattr(self._model, f"{kind.value}_step")
                result = step(pack(signature.structure, batch))
            if kind is Kind.PREDICT:
                return self._predictions(trace, result)
            if trace.replicas is None:
                return log_outputs(result, trace.logs, trace.notes.results, None)
            splitting = trace.replicas.splitting
            trace.replicas.metrics.note_used_results()
            outputs = log_outputs(result, trace.logs, trace.notes.results, splitting)
            combiner = splitting.combiner
            plan.exact_losses |= (
                trace.replicas.losses.seen and combiner.has_guessed and not combiner.sums
            )
            return outputs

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
        return trace

    def _replica_hooks(self, group: Group, batch: Any, custom: bool, plan: Plan) -> ReplicaHooks:
        reduction, statistics = self._target.step_reduction, self._target.statistics
        splitting = Splitting(Combiner(group, batch, custom and reduction == "sum"), plan)
        model, dialect = self._model, self._dialect
        return ReplicaHooks(model, dialect, self._scope, splitting, reduction, statistics)

    @contextlib.contextmanager
    def _settings(self, inline: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if inline:
                stack.enter_context(hooked(_TfFunction, "__call__", _call_inline))
            if self._target.gpu and self._target.deterministic:
                # Only the cross-entropies are told: unseeded random operations would refuse.
                private(private(nn_ops, "config"), "is_op_determinism_enabled")
                told = SimpleNamespace(is_op_determinism_enabled=lambda: True)
                stack.enter_context(replaced(nn_ops, "config", told))
            for layer in self._dialect.layers(self._model):
                # Keras would pick cuDNN by the session's devices, not the trainer's.
                if not self._target.gpu and getattr(layer, "use_cudnn", False):
                    stack.enter_context(replaced(layer, "use_cudnn", False))
            yield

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
        outputs = list(map(tf.convert_to_tensor, outputs))
        for output in outputs if trace.replicas else ():
            assert trace.replicas is not None
            trace.replicas.splitting.claim("What `predict_step` returns", output, ROWS)
        return outputs
