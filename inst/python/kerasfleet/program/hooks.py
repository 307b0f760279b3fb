"""Where a trace steps into Keras and TensorFlow, and what it notes on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from kerasfleet.errors import ModelError
from kerasfleet.program.collectives import Group
from kerasfleet.program.combining import Combiner, scaled
from kerasfleet.program.dialects import Keras3, private
from kerasfleet.program.patching import Depth, hooked, replaced
from kerasfleet.program.scopes import ModelScope

_SEED_STRIDE = 1_000_003


@dataclass
class Notes:
    seed_generators: list[Any] = field(default_factory=list)
    results: list[tuple[Any, Any, str | None]] = field(default_factory=list)  # tensor, metric, key
    applied: list[Any] = field(default_factory=list)
    adds_losses: bool = False
    has_summed_loss: bool = False
    stale: bool = False  # A loss scaler was built only now, so its first scale is a constant.
    refusal: ModelError | None = None  # kept here, since Keras rewrites errors in passing


class Hooks:
    """The hooks of one trace. Without a `combiner` there is one replica, and they only note."""

    def __init__(
        self,
        model: Any,
        dialect: Keras3,
        scope: ModelScope,
        group: Group,
        combiner: Combiner | None,
    ) -> None:
        self.notes = Notes()
        self._model = model
        self._dialect = dialect
        self._scope = scope
        self._group = group
        self._combiner = combiner
        self._graph = tf.compat.v1.get_default_graph()
        self._applying, self._differentiating, self._compiled = Depth(), Depth(), Depth()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        dialect, keras, model = self._dialect, self._dialect.keras, self._model
        hooks = [
            (dialect.apply_methods(), self._apply),
            (dialect.seed_methods(), self._next_seed),
            (dialect.result_methods(model), self._result),
        ]
        with contextlib.ExitStack() as stack:
            if self._combiner is not None:
                normalisation = keras.layers.BatchNormalization
                private(normalisation, "_moments")
                hooks += [
                    ([(tf.GradientTape, "gradient")], self._gradient),
                    ([(keras.losses.Loss, "__call__")], self._loss),
                    ([(keras.layers.Layer, "add_loss")], self._add_loss),
                    ([(normalisation, "_moments")], self._moments),
                    (dialect.compiled_methods(model), self._in_compiled),
                    (dialect.mean_methods(model), self._mean),
                ]
                if self._combiner.sums:
                    stack.enter_context(self._sharing_penalties(self._combiner))
            for methods, hook in hooks:
                for owner, name in methods:
                    stack.enter_context(hooked(owner, name, hook))
            yield

    def _at_top_level(self) -> bool:
        return bool(tf.compat.v1.get_default_graph() is self._graph)

    def _combiner_for(self, what: str) -> Combiner:
        """Replicas might take different branches, and would then wait for each other for ever."""
        assert self._combiner is not None
        if not self._at_top_level():
            self.notes.refusal = ModelError(
                f"The step has {what} inside control flow, where replicas cannot work together.",
                "Move it out of the condition or loop, or use `devices = 1`.",
            )
            raise self.notes.refusal
        return self._combiner

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Sums gradients as they are made, so that all later code sees those of one device."""
        variables = tf.nest.flatten(sources)
        if (
            self._differentiating
            or args
            or kwargs.get("output_gradients") is not None
            or not self._at_top_level()
            or not all(isinstance(self._dialect.storage(v), tf.Variable) for v in variables)
        ):
            with self._differentiating:
                return original(tape, target, sources, *args, **kwargs)
        combiner = self._combiner_for("a gradient")
        with self._differentiating:
            grads = combiner.backward(
                target,
                lambda weights: original(
                    tape, target, sources, **{**kwargs, "output_gradients": weights}
                ),
            )
        summed = combiner.sum_gradients(tf.nest.flatten(grads), variables)
        return tf.nest.pack_sequence_as(grads, summed)

    def _apply(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._applying:
            return original(optimizer, *args, **kwargs)
        with self._applying, self._scope.plain_optimizer(optimizer):
            return self._dialect.apply(self._before_apply, original, optimizer, *args, **kwargs)

    def _before_apply(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        self.notes.stale |= self._dialect.is_unbuilt_scaler(optimizer)
        self._scope.build_optimizer(optimizer, variables)
        if self._combiner is None:
            return grads
        grads = self._combiner_for("an optimizer's `apply`").complete_gradients(grads, variables)
        self.notes.applied.append(grads)
        return grads

    def _in_compiled(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._compiled:
            return original(*args, **kwargs)

    def _loss(
        self, original: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> Any:
        unreduced = []

        def note(call: Any, *args: Any, **kwargs: Any) -> Any:
            unreduced.append(call(*args, **kwargs))
            return unreduced[-1]

        with hooked(loss, "call", note):
            value = original(loss, y_true, y_pred, sample_weight)
        combiner = self._combiner
        if combiner is None or tf.executing_eagerly():
            return value
        masks: list[Any] = [
            getattr(tensor, "_keras_mask", None) for tensor in (y_pred, unreduced[0])
        ]
        masks = [mask for mask in masks if mask is not None]
        mask = masks[0] & masks[-1] if masks else None
        weights = sample_weight if loss.reduction == "mean_with_sample_weight" else None
        reduced_by_user = all(
            len(getattr(t, "shape", ())) == 0 for t in (unreduced[0], mask, sample_weight)
        )
        if loss.reduction in (None, "none", "sum") and not reduced_by_user:
            if not self._compiled:
                return value  # The step's own code makes of this a mean or a sum.
            self.notes.has_summed_loss = True
            if loss.reduction == "sum":
                return combiner.rescale_loss(value, combiner.active)
            return combiner.rescale_gradient(value)
        if mask is None and weights is None:
            return combiner.rescale_loss(value, combiner.share)
        part = self._combiner_for("a masked or weighted loss").part_by_weights(mask, weights)
        return combiner.rescale_loss(value, part)

    def _add_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.notes.adds_losses = True
        return original(*args, **kwargs)

    def _sharing_penalties(self, combiner: Combiner) -> contextlib.AbstractContextManager[None]:
        """In a step that sums, each replica would add the whole of every regulariser."""
        layer = self._dialect.keras.layers.Layer
        losses = layer.losses.fget
        shared = property(lambda self: [scaled(loss, combiner.share) for loss in losses(self)])
        return replaced(layer, "losses", shared)

    def _mean(self, original: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
        """A single value stands for the replica's rows, so it counts as much as they do."""
        combiner = self._combiner
        if combiner is None or tf.executing_eagerly():
            return original(metric, values, sample_weight)
        if len(getattr(values, "shape", ())) == 0:
            if combiner.sums and type(metric) is self._dialect.keras.metrics.Mean:
                values = scaled(values, tf.math.divide_no_nan(combiner.active, combiner.share))
            if sample_weight is None:
                sample_weight = tf.cast(combiner.share, metric.dtype)
        return original(metric, values, sample_weight)

    def _moments(self, original: Any, layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(layer, "synchronized", False):
            return original(layer, inputs, *args, **kwargs)
        combiner = self._combiner_for("synchronised batch normalisation")
        return combiner.moments(inputs, *self._dialect.moments_arguments(layer, *args, **kwargs))

    def _next_seed(self, original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
        """The generator's state stays the same on all replicas; what it yields does not."""
        seed = original(generator, *args, **kwargs)
        if tf.executing_eagerly():
            return seed
        self.notes.seed_generators.append(generator)
        return seed + tf.cast(tf.stack([self._group.replica * _SEED_STRIDE, 0]), seed.dtype)

    def _result(self, original: Any, metric: Any) -> Any:
        result = original(metric)
        parts = result.items() if isinstance(result, dict) else [(None, result)]
        self.notes.results += [(tensor, metric, key) for key, tensor in parts]
        return result
