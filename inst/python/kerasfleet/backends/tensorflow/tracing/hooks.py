"""Where a trace steps into Keras and TensorFlow, and what it notes on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import Combiner, scaled
from kerasfleet.backends.tensorflow.graph.patching import hooked, hooked_on_instances
from kerasfleet.backends.tensorflow.rows.analysis import has_rows
from kerasfleet.backends.tensorflow.rows.joins import ROWS, SAME
from kerasfleet.backends.tensorflow.rows.losses import Losses
from kerasfleet.backends.tensorflow.rows.metrics import Metrics
from kerasfleet.backends.tensorflow.rows.normalisation import Normalisation, Statistics
from kerasfleet.backends.tensorflow.rows.splitting import Claim, Splitting
from kerasfleet.backends.tensorflow.tracing.scopes import ModelScope
from kerasfleet.errors import ModelError
from kerasfleet.patching import Depth, definers, replaced
from kerasfleet.program.dialects import Keras3, Method
from kerasfleet.program.keras_private import MOMENTS

_SEED_STRIDE = 1_000_003

Hook = Callable[..., Any]


@dataclass
class Notes:
    seed_generators: list[Any] = field(default_factory=list)
    results: list[tuple[Any, Any, str | None]] = field(default_factory=list)  # tensor, metric, key
    classes: set[int] = field(default_factory=set)  # of each output whose targets are labels
    stale: bool = False  # A loss scaler was built only now, so its first scale is a constant.
    refusal: ModelError | None = None  # kept here, since Keras rewrites errors in passing


class Hooks:
    """The hooks of a trace for one replica. They only take notes, and build the optimizer."""

    def __init__(self, model: Any, dialect: Keras3, scope: ModelScope) -> None:
        self.notes = Notes()
        self._model = model
        self._dialect = dialect
        self._scope = scope
        self._applying = Depth()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for methods, hook in self._method_hooks():
                for owner, name in methods:
                    stack.enter_context(hooked(owner, name, hook))
            metric = self._dialect.keras.metrics.Metric
            stack.enter_context(hooked_on_instances(metric, self._metric_hooks()))
            yield

    def _method_hooks(self) -> list[tuple[list[Method], Hook]]:
        losses = definers(self._dialect.keras.losses.Loss, "__call__")
        return [
            (self._dialect.apply_methods(), self._apply),
            (self._dialect.seed_methods(), self._next_seed),
            ([(cls, "__call__") for cls in losses], self._loss),
        ]

    def _metric_hooks(self) -> dict[str, Hook]:
        return {"result": self._result}

    def _apply(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._applying:
            return original(optimizer, *args, **kwargs)
        with self._applying, self._scope.plain_optimizer(optimizer):
            return self._dialect.apply(self._before_apply, original, optimizer, *args, **kwargs)

    def _before_apply(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        self.notes.stale |= self._dialect.is_unbuilt_scaler(optimizer)
        self._scope.build_optimizer(optimizer, variables)
        return grads

    def _loss(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and all(tf.is_tensor(t) and t.shape.rank for t in args[:2]):
            labels, scores = args[0].shape, args[1].shape
            if (scores[-1] or 0) > 1 and (len(labels) < len(scores) or labels[-1] == 1):
                self.notes.classes.add(scores[-1])
        return original(loss, *args, **kwargs)

    def _next_seed(self, original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            self.notes.seed_generators.append(generator)
        return original(generator, *args, **kwargs)

    def _result(self, original: Any, metric: Any) -> Any:
        result = original(metric)
        parts = result.items() if isinstance(result, dict) else [(None, result)]
        self.notes.results += [(tensor, metric, key) for key, tensor in parts]
        return result


class ReplicaHooks(Hooks):
    """The hooks of a trace for several replicas, which make them act as one device."""

    def __init__(
        self,
        model: Any,
        dialect: Keras3,
        scope: ModelScope,
        splitting: Splitting,
        step_reduction: str,
        statistics: Statistics,
    ) -> None:
        super().__init__(model, dialect, scope)
        self.splitting = splitting
        self.losses = Losses(splitting, dialect, step_reduction)
        self.metrics = Metrics(splitting, dialect)
        self.normalisation = Normalisation(dialect, statistics, self._combiner_for)
        self._differentiating = Depth()
        self._claimed: set[Any] = set()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        sums = self.splitting.combiner.sums
        with super().installed(), self._sharing_penalties() if sums else contextlib.nullcontext():
            yield

    def _method_hooks(self) -> list[tuple[list[Method], Hook]]:
        dialect, keras = self._dialect, self._dialect.keras
        fused = [(tf.compat.v1.nn, "fused_batch_norm")] if dialect.fuses_normalisation else []
        losses = definers(keras.losses.Loss, "__call__")
        return [
            ([(cls, "__call__") for cls in losses], self.losses.call),
            ([(keras.layers.Layer, "add_loss")], self.losses.add),
            (dialect.compiled_methods(self._model), self.losses.in_compiled),
            ([(keras.metrics.Mean, "update_state")], self.metrics.update_mean),
            ([(keras.layers.BatchNormalization, MOMENTS)], self.normalisation.moments),
            (fused, self.normalisation.fused),
            ([(keras.layers.Layer, "__call__")], self._layer),
            ([(tf.GradientTape, "gradient")], self._gradient),
            *super()._method_hooks(),
        ]

    def _metric_hooks(self) -> dict[str, Hook]:
        return {**super()._metric_hooks(), "update_state": self.metrics.update}

    def _combiner_for(self, what: str) -> Combiner:
        """Replicas might take different branches, and would then wait for each other for ever."""
        if not self.splitting.at_top_level:
            self.notes.refusal = ModelError(
                f"The step has {what} inside control flow, where replicas cannot work together.",
                "Move it out of the condition or loop, or use `devices = 1`.",
            )
            raise self.notes.refusal
        return self.splitting.combiner

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Sums gradients as they are made, so that all later code sees those of one device."""
        variables, combiner = tf.nest.flatten(sources), self.splitting.combiner
        if (
            self._differentiating
            or self.splitting.on_whole_batch
            or args
            or kwargs.get("output_gradients") is not None
            or not self.splitting.at_top_level
            or not all(isinstance(self._dialect.storage(v), tf.Variable) for v in variables)
        ):
            with self._differentiating:
                return original(tape, target, sources, *args, **kwargs)
        targets = [tf.convert_to_tensor(t) for t in tf.nest.flatten(target)]
        with self._differentiating:
            grads = combiner.backward(
                targets,
                lambda weights: original(
                    tape, target, sources, **{**kwargs, "output_gradients": weights}
                ),
            )
        summed = combiner.sum_gradients(tf.nest.flatten(grads), variables)
        self._claim_gradients(
            summed, all(self.splitting.proves(t, combiner.join_of(t)) for t in targets)
        )
        return tf.nest.pack_sequence_as(grads, summed)

    def _before_apply(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        super()._before_apply(optimizer, grads, variables)
        whole = self._combiner_for("an optimizer's `apply`").complete_gradients(grads, variables)
        self._claim_gradients([a for a, b in zip(whole, grads, strict=True) if a is not b], False)
        return whole

    def _claim_gradients(self, grads: list[Any], proven: bool) -> None:
        if grads := [grad for grad in grads if grad is not None]:
            details = {"proven": proven, "is_gradient": True, "about_reduction": True}
            self.splitting.claims.append(Claim("The gradient", tuple(grads), SAME, **details))
        for grad in filter(tf.is_symbolic_tensor, grads):
            self.splitting.assume(grad, SAME)

    def _layer(self, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Leaves a claim on each side of a layer, so that the check can name it."""
        splitting = self.splitting
        if splitting.in_function or not splitting.at_top_level:
            return original(layer, *args, **kwargs)
        self._claim_rows(f"The code before layer `{layer.name}`", (args, kwargs))
        outputs = original(layer, *args, **kwargs)
        if isinstance(layer, self._dialect.keras.layers.BatchNormalization) and args:
            splitting.proofs.assume(outputs, splitting.proofs.join(args[0]))
        is_model = layer is self._model
        self._claim_rows("The model's own code" if is_model else f"Layer `{layer.name}`", outputs)
        return outputs

    def _claim_rows(self, part: str, values: Any) -> None:
        for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(values)):
            is_new = tensor.ref() not in self._claimed
            if is_new and has_rows(tensor) and self.splitting.combiner.is_local(tensor):
                self._claimed.add(tensor.ref())
                self.splitting.claim(part, tensor, ROWS, decisive=False)

    def _sharing_penalties(self) -> contextlib.AbstractContextManager[None]:
        """In a step that sums, each replica would add the whole of every regulariser."""
        layer, share = self._dialect.keras.layers.Layer, self.splitting.combiner.share
        losses = layer.losses.fget
        shared = property(lambda self: [scaled(loss, share) for loss in losses(self)])
        return replaced(layer, "losses", shared)

    def _next_seed(self, original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
        """The generator's state stays the same on all replicas; what it yields does not."""
        seed = super()._next_seed(original, generator, *args, **kwargs)
        if tf.executing_eagerly() or self.splitting.on_whole_batch:
            return seed
        replica = self.splitting.combiner.group.replica
        return seed + tf.cast(tf.stack([replica * _SEED_STRIDE, 0]), seed.dtype)

    def _result(self, original: Any, metric: Any) -> Any:
        return super()._result(lambda _: self.metrics.result(original, metric), metric)
