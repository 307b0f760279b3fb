"""Where a trace steps into Keras and TensorFlow, and what it notes on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph.patching import hooked, hooked_on_instances
from kerasfleet.backends.tensorflow.rows.effects import Effects
from kerasfleet.backends.tensorflow.rows.gathering import Gatherer
from kerasfleet.backends.tensorflow.rows.gradients import Gradients
from kerasfleet.backends.tensorflow.rows.losses import Losses
from kerasfleet.backends.tensorflow.rows.metrics import Metrics
from kerasfleet.backends.tensorflow.rows.noise import Noise
from kerasfleet.backends.tensorflow.rows.normalisation import Normalisation
from kerasfleet.backends.tensorflow.rows.row_wise import RowWise
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.backends.tensorflow.tracing.scopes import ModelScope
from kerasfleet.program.dialects import Keras3, Method
from kerasfleet.program.keras_private import MOMENTS
from kerasfleet.system.patching import Depth, definers, replaced

Hook = Callable[..., Any]


@dataclass
class Notes:
    seed_generators: list[Any] = field(default_factory=list)
    results: list[tuple[Any, Any, str | None]] = field(default_factory=list)  # tensor, metric, key
    stale: bool = False  # A loss scaler was built only now, so its first scale is a constant.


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
        return [
            (self._dialect.apply_methods(), self._apply),
            (self._dialect.seed_methods(), self._next_seed),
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
        sync_batch_norm: bool,
    ) -> None:
        super().__init__(model, dialect, scope)
        gatherer = Gatherer(splitting)
        self.splitting = splitting
        self.losses = Losses(splitting, gatherer, dialect)
        self.metrics = Metrics(splitting, gatherer, dialect)
        self._normalisation = Normalisation(splitting, dialect, sync_batch_norm)
        self._gradients = Gradients(splitting)
        self._noise = Noise(splitting)
        self._row_wise = RowWise(splitting, dialect.keras)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        layer = self._dialect.keras.layers.Layer
        losses = property(partial(self.losses.added, layer.losses.fget))
        with super().installed(), replaced(layer, "losses", losses):
            yield

    def examine_effects(self) -> None:
        """Call once the step has been traced."""
        Effects(self.splitting, self._gradients.were_taken).examine()

    def _method_hooks(self) -> list[tuple[list[Method], Hook]]:
        dialect, keras = self._dialect, self._dialect.keras
        fused = [(tf.compat.v1.nn, "fused_batch_norm")] if dialect.fuses_normalisation else []
        losses = definers(keras.losses.Loss, "__call__")
        return [
            ([(cls, "__call__") for cls in losses], self.losses.call),
            ([(keras.layers.Layer, "add_loss")], self.losses.add),
            (dialect.compiled_methods(self._model), self.losses.in_compiled),
            ([(keras.metrics.Mean, "update_state")], self.metrics.update_mean),
            ([(keras.layers.BatchNormalization, MOMENTS)], self._normalisation.moments),
            (fused, self._normalisation.fused),
            ([(keras.layers.Layer, "__call__")], self._layer),
            ([(tf.GradientTape, "gradient")], self._gradients.of_tape),
            ([(tf, "gradients")], self._gradients.of_graph),
            ([(tf, "recompute_grad")], self._gradients.recomputing),
            ([(tf, "map_fn"), (tf, "vectorized_map")], self._row_wise.mapped),
            *(
                ([method], partial(self._draw, getattr(*method)))
                for method in private.noise_functions()
            ),
            *super()._method_hooks(),
        ]

    def _metric_hooks(self) -> dict[str, Hook]:
        return {**super()._metric_hooks(), "update_state": self.metrics.update}

    def _draw(self, function: Any, _original: Any, _module: Any, *args: Any, **kwargs: Any) -> Any:
        if self._gradients.being_taken:  # No proof follows a backward pass.
            return function(*args, **kwargs)
        return self._noise.draw(function, *args, **kwargs)

    def _before_apply(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        super()._before_apply(optimizer, grads, variables)
        return self._gradients.completed(grads, variables)

    def _layer(self, original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        name = "The model's own code" if layer is self._model else f"Layer `{layer.name}`"
        with self.splitting.doubts.part(name):
            outputs = original(layer, *args, **kwargs)
            self._row_wise.note_layer(layer, args, outputs)
        return outputs

    def _result(self, original: Any, metric: Any) -> Any:
        return super()._result(lambda _: self.metrics.result(original, metric), metric)
