"""Everything in which Keras 2 and Keras 3 differ."""

from __future__ import annotations

import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from kerasfleet.program import keras_private
from kerasfleet.program.logs import flattened
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.system.patching import definers
from kerasfleet.wire.protocol import Kind, Xla

OLDEST_KERAS_3 = (3, 10)

Method = tuple[Any, str]
Gradients = Callable[[Any, list[Any], list[Any]], list[Any]]


class Keras3:
    sums_added_losses = True  # whether what add_loss() is given is summed to one value
    floats_by_class = False  # see Layout
    short_lists_skip = True  # see Ports
    builds_first_in_a_scope = True  # whether a model of a strategy is built before any callback
    fuses_normalisation = False  # whether it may call TensorFlow's fused_batch_norm()

    def __init__(self, keras: Any) -> None:
        self.keras = keras
        self._version = tuple(map(int, keras.__version__.split(".")[:2]))

    def check(self, model: Any) -> None:
        if self._version < OLDEST_KERAS_3:
            raise ModelError(
                f"Keras {self.keras.__version__} is too old: kerasfleet needs 3.10 or later.",
                'Call `reticulate::py_require("keras>=3.10")` first, or update Keras.',
            )
        keras_private.check_keras_3(self.keras, model)

    def is_compiled(self, model: Any) -> bool:
        return bool(model.compiled)

    def compilation(self, model: Any) -> Any:
        """An object that each call of compile() replaces."""
        return keras_private.compile_config(model) if self.is_compiled(model) else None

    def xla(self, model: Any) -> Xla:
        """Ask after a trace, in which a layer may find that it cannot be compiled.

        Keras does not record whether it was given "auto" or TRUE. Where "auto" would have
        meant XLA too, it is taken to have been "auto".
        """
        if not model.jit_compile or not all(layer.supports_jit for layer in self.layers(model)):
            return Xla.OFF
        return Xla.AUTO if keras_private.auto_means_xla(model) else Xla.ON

    def shows_first_rows(self, model: Any, kind: Kind) -> bool:
        """On TensorFlow, whether a step is shown the rows of each batch that is as long as the
        first. Otherwise it is only shown rows that the source of the batches declares.
        """
        if kind is Kind.PREDICT:
            return self._version >= (3, 0)
        return self._version >= (3, 16) and model.steps_per_execution == 1

    def input_order(self, inputs: dict[str, Any]) -> list[str]:
        """The keys of named inputs, in the order in which an unnamed list has them."""
        return list(inputs)  # fit() refuses such a list unless this order is also the sorted one.

    def output_order(self, outputs: dict[str, Any]) -> list[str]:
        return list(outputs) if isinstance(outputs, OrderedDict) else sorted(outputs)

    def layers(self, model: Any) -> list[Any]:
        return keras_private.all_layers(model)

    def storage(self, variable: Any) -> Any:
        """The TensorFlow variable inside a Keras one."""
        is_wrapped = isinstance(variable, self.keras.Variable)
        return keras_private.value_of(variable) if is_wrapped else variable

    def optimizer_variables(self, optimizer: Any) -> list[Any]:
        return list(optimizer.variables)

    def optimizers_in(self, optimizer: Any) -> list[Any]:
        inner = getattr(optimizer, "inner_optimizer", None)
        return [optimizer] if inner is None else [optimizer, inner]

    def is_unbuilt_scaler(self, optimizer: Any) -> bool:
        return len(self.optimizers_in(optimizer)) > 1 and not getattr(optimizer, "built", True)

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        if not optimizer.built:
            with self.keras.name_scope(optimizer.name):
                optimizer.build(variables)
            optimizer.built = True

    def apply_methods(self) -> list[Method]:
        return [(cls, "apply") for cls in definers(self.keras.optimizers.Optimizer, "apply")]

    def apply(
        self, combine: Gradients, original: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls an optimizer with the gradients that `combine` makes of those it was given."""

        def call(grads: Iterable[Any], trainable_variables: Iterable[Any] | None = None) -> Any:
            variables = list(trainable_variables or keras_private.optimized_variables(optimizer))
            return original(optimizer, combine(optimizer, list(grads), variables), variables)

        return call(*args, **kwargs)

    def compiled_methods(self, model: Any) -> list[Method]:
        """The methods inside which a loss is one given to compile()."""
        return [(self.keras.Model, "compute_loss")]

    def is_container(self, loss_or_metric: Any) -> bool:
        """Whether this is Keras's own holder of the compiled losses or metrics."""
        return type(loss_or_metric).__name__ in ("CompileLoss", "CompileMetrics", "MetricsList")

    def seed_methods(self) -> list[Method]:
        return [(self.keras.random.SeedGenerator, "next")]

    def moments_arguments(self, layer: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool, Any]:
        """The axes, `keepdims` and mask of a call of a normalisation layer's `_moments`."""
        mask = kwargs.get("mask", *args[:1] or [None])
        return keras_private.reduction_axes(layer), False, mask

    def finish_training(self, model: Any) -> None:
        optimizer = model.optimizer
        if hasattr(optimizer, "finalize_variable_values") and getattr(optimizer, "built", True):
            optimizer.finalize_variable_values(model.trainable_weights)

    def order_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return dict(sorted(logs.items()))

    def prediction_logs(self, outputs: Any) -> dict[str, Any]:
        """What a callback gets for one batch's predictions."""
        return dict(sorted(flattened({"outputs": outputs}), key=lambda pair: pair[0]))


class Keras2(Keras3):
    """tf-keras, which the older R package `keras` uses."""

    sums_added_losses = False
    floats_by_class = True
    short_lists_skip = False
    builds_first_in_a_scope = False
    fuses_normalisation = True

    def check(self, model: Any) -> None:
        keras_private.check_keras_2(self.keras, model)

    def is_compiled(self, model: Any) -> bool:
        return keras_private.is_compiled_in_keras_2(model)

    def xla(self, model: Any) -> Xla:
        return Xla.ON if model.jit_compile else Xla.OFF

    def input_order(self, inputs: dict[str, Any]) -> list[str]:
        return sorted(inputs)

    def output_order(self, outputs: dict[str, Any]) -> list[str]:
        return sorted(outputs)

    def storage(self, variable: Any) -> Any:
        return keras_private.variable_in_keras_2(variable)

    def optimizer_variables(self, optimizer: Any) -> list[Any]:
        variables = optimizer.variables
        return list(variables() if callable(variables) else variables)

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        inner = self.optimizers_in(optimizer)[-1]
        if hasattr(inner, "build"):
            inner.build(variables)
        else:
            keras_private.build_legacy_optimizer(inner, variables)

    def apply_methods(self) -> list[Method]:
        optimizers = self.keras.optimizers
        bases = (optimizers.Optimizer, optimizers.legacy.Optimizer)
        scaled = self.keras.mixed_precision.LossScaleOptimizer
        classes = set.union(*(definers(base, "apply_gradients") for base in (*bases, scaled)))
        return [(cls, "apply_gradients") for cls in classes if hasattr(cls, "apply_gradients")]

    def apply(
        self, combine: Gradients, original: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def call(grads_and_vars: Iterable[Any], *rest: Any, **options: Any) -> Any:
            grads, variables = map(list, zip(*grads_and_vars, strict=True))
            pairs = zip(combine(optimizer, grads, variables), variables, strict=True)
            return original(optimizer, list(pairs), *rest, **options)

        return call(*args, **kwargs)

    def compiled_methods(self, model: Any) -> list[Method]:
        return [] if model.compiled_loss is None else [(type(model.compiled_loss), "__call__")]

    def seed_methods(self) -> list[Method]:
        return []

    def moments_arguments(self, layer: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool, Any]:
        named = dict(zip(("reduction_axes", "keep_dims", "mask"), args, strict=False)) | kwargs
        return named["reduction_axes"], named["keep_dims"], named.get("mask")

    def order_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return dict(logs)

    def prediction_logs(self, outputs: Any) -> dict[str, Any]:
        return {"outputs": outputs}


def dialect_of(model: Any) -> Keras3:
    roots = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if "tf_keras" in roots:
        return Keras2(importlib.import_module("tf_keras"))
    keras = importlib.import_module("keras")
    return Keras2(keras) if keras.__version__.startswith("2.") else Keras3(keras)
