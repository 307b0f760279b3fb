"""Runs a model's own step symbolically, with the hooks in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph.collectives import Group
from kerasfleet.backends.tensorflow.graph.patching import hooked
from kerasfleet.backends.tensorflow.rows.splitting import Plan, Splitting
from kerasfleet.backends.tensorflow.tracing.hooks import Hooks, Notes, ReplicaHooks
from kerasfleet.backends.tensorflow.tracing.logs import log_outputs
from kerasfleet.backends.tensorflow.tracing.scopes import ModelScope
from kerasfleet.backends.tensorflow.tracing.static_shapes import ShapeWatch
from kerasfleet.batches.batch import Signature, pack
from kerasfleet.batches.labels import Labels
from kerasfleet.program import keras_private
from kerasfleet.program.backend import Target, UnsplittableError
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.labels import noting_labels
from kerasfleet.program.layout import overrides
from kerasfleet.program.logs import LogSources, of_whole_pass
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.system.patching import replaced
from kerasfleet.wire.protocol import Kind

_GROUP_FIELDS = len(fields(Group))
_TfFunction = type(tf.function(lambda: None))


def _call_inline(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if private.has_other_implementations(function):
        return original(function, *args, **kwargs)
    return function.python_function(*args, **kwargs)


def _index_in(batch: Sequence[Any], tensor: Any) -> int | None:
    """Which of the batch's arrays has this tensor's values. Keras 2 casts them for a loss."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Cast", "ExpandDims", "Identity"):
        tensor = tensor.op.inputs[0]
    return next((index for index, array in enumerate(batch) if array is tensor), None)


@dataclass
class Trace:
    function: Any = None
    replicas: ReplicaHooks | None = None  # if there are several
    notes: Notes = field(default_factory=Notes)
    logs: LogSources = field(default_factory=LogSources)
    prediction: Any = None  # the structure of what predict_step returns
    labels: set[Labels] = field(default_factory=set)
    custom: bool = False

    def refusal(self) -> UnsplittableError | None:
        """Why the replicas may not share the step, or None if they may."""
        splitting = self.replicas.splitting if self.replicas else None
        return splitting.doubts.first(splitting.has_word) if splitting else None


class Tracing:
    def __init__(self, model: Any, dialect: Keras3, target: Target) -> None:
        self._model = model
        self._dialect = dialect
        self._target = target
        self._scope = ModelScope(model, dialect)

    def trace(self, kind: Kind, signature: Signature, watch: ShapeWatch | None = None) -> Trace:
        watch = watch or ShapeWatch()
        # A tf.function inside the step is inlined, or its cached graph would
        # bypass the hooks. One that relies on autograph cannot be.
        try:
            return self._until_settled(kind, signature, watch, inline=self._target.several_replicas)
        except tf.errors.OperatorNotAllowedInGraphError:
            return self._until_settled(kind, signature, watch, inline=False)

    def _until_settled(
        self, kind: Kind, signature: Signature, watch: ShapeWatch, inline: bool
    ) -> Trace:
        """Traces again for as long as a trace adds to the `Plan`, which the next one follows."""
        plan = Plan()
        while True:
            known = plan.size
            trace = self._trace(kind, signature, watch, inline, plan)
            if plan.size == known and not trace.notes.stale:
                return trace

    def _trace(
        self, kind: Kind, signature: Signature, watch: ShapeWatch, inline: bool, plan: Plan
    ) -> Trace:
        trace = Trace()
        trace.custom = overrides(self._model, self._dialect, f"{kind.value}_step") or (
            kind is not Kind.PREDICT and overrides(self._model, self._dialect, "compute_loss")
        )

        is_built = all(layer.built for layer in self._dialect.layers(self._model))
        if kind is Kind.TRAIN and is_built and not trace.custom:
            self._scope.build_optimizer(self._model.optimizer, self._model.trainable_weights)

        def replica_step(*inputs: Any) -> list[Any]:
            group, batch = Group(*inputs[:_GROUP_FIELDS]), inputs[_GROUP_FIELDS:]
            if self._target.several_replicas:
                trace.replicas = self._replica_hooks(group, batch, trace.custom, plan)
                trace.replicas.splitting.loss_log_weight = self._loss_log_weight(kind, group, watch)
            hooks = trace.replicas or Hooks(self._model, self._dialect, self._scope)
            trace.notes = hooks.notes
            watching = watch.watching(type(batch[0]))
            try:
                with self._scope.tracing(), hooks.installed(), self._settings(inline), watching:
                    step = getattr(self._model, f"{kind.value}_step")
                    index_of = partial(_index_in, batch)
                    with noting_labels(self._dialect.keras, index_of, trace.labels):
                        result = step(pack(signature.structure, batch))
                    if self._target.for_packs and trace.custom and kind is not Kind.PREDICT:
                        result = of_whole_pass(self._model, result)
                return self._outputs(kind, trace, result)
            finally:
                private.forget_custom_gradients(tf.compat.v1.get_default_graph())

        specs = [tf.TensorSpec((), tf.int32)] * _GROUP_FIELDS
        specs += [tf.TensorSpec(type_.shape, type_.dtype) for type_ in signature.types]
        with private.outside_any_scope():
            function = tf.function(replica_step, autograph=False)
            trace.function = function.get_concrete_function(*specs)
        return trace

    def _outputs(self, kind: Kind, trace: Trace, result: Any) -> list[Any]:
        """The graph's outputs, made from what the step has returned. This completes the proof."""
        replicas = trace.replicas
        if replicas is not None:
            replicas.metrics.note_used_results()
        if kind is Kind.PREDICT:
            outputs = self._predictions(trace, result)
        else:
            splitting = replicas.splitting if replicas else None
            results = () if self._target.for_packs else trace.notes.results
            outputs, trace.logs = log_outputs(result, results, splitting)
        if replicas is not None:
            splitting = replicas.splitting
            with self._scope.tracing():
                replicas.examine_effects()
            may_help = trace.custom and replicas.losses.seen and not splitting.combiner.sums
            splitting.plan.exact_losses |= may_help and bool(splitting.doubts)
        return outputs

    def _loss_log_weight(self, kind: Kind, group: Group, watch: ShapeWatch) -> Any:
        """Keras weights the logged loss of each output by the static rows, if it has them."""
        if not self._dialect.shows_first_rows(self._model, kind):
            return None  # All batches then have the same weight.
        return group.total if self._target.in_cluster else watch.rows

    def _replica_hooks(self, group: Group, batch: Any, custom: bool, plan: Plan) -> ReplicaHooks:
        splitting = Splitting(group, batch, plan, self._target.step_reduction, custom)
        synchronises = self._target.sync_batch_norm
        return ReplicaHooks(self._model, self._dialect, self._scope, splitting, synchronises)

    @contextlib.contextmanager
    def _settings(self, inline: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if inline:
                stack.enter_context(hooked(_TfFunction, "__call__", _call_inline))
            if self._target.gpu and self._target.deterministic:
                stack.enter_context(private.deterministic_cross_entropies())
            # Keras would pick cuDNN by the session's devices, not the trainer's.
            if self._target.gpu and self._target.ask_machine:
                stack.enter_context(keras_private.allowing_cudnn())
            for layer in self._dialect.layers(self._model):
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
            trace.replicas.splitting.require_batch(output)
        return outputs
