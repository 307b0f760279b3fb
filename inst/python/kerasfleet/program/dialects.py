"""Everything in which Keras 2 and Keras 3 differ, and every private attribute of theirs."""

from __future__ import annotations

import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from kerasfleet.errors import ModelError
from kerasfleet.program.patching import definers
from kerasfleet.protocol import Xla

OLDEST_KERAS_3 = (3, 10)

MASK_TAG = "_keras_mask"
TENSOR_TAGS = (MASK_TAG, "_keras_logits")
"""The attributes in which Keras hangs one tensor on another."""

Method = tuple[Any, str]
Gradients = Callable[[Any, list[Any], list[Any]], list[Any]]


def private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise ModelError(
            f"This version of Keras lacks `{name}`, which kerasfleet needs.",
            "Update kerasfleet, or use an earlier Keras.",
        )
    return getattr(owner, name)


class Keras3:
    sums_added_losses = True  # whether what add_loss() is given is summed to one value
    floats_by_class = False  # see Layout
    short_lists_skip = True  # see Ports

    def __init__(self, keras: Any) -> None:
        self.keras = keras

    def check(self) -> None:
        if tuple(map(int, self.keras.__version__.split(".")[:2])) < OLDEST_KERAS_3:
            raise ModelError(
                f"Keras {self.keras.__version__} is too old: kerasfleet needs 3.10 or later.",
                'Call `reticulate::py_require("keras>=3.10")` first, or update Keras.',
            )

    def is_compiled(self, model: Any) -> bool:
        return bool(model.compiled)

    def compilation(self, model: Any) -> Any:
        """An object that each call of compile() replaces."""
        return private(model, "_compile_config") if self.is_compiled(model) else None

    def xla(self, model: Any) -> Xla:
        """Ask after a trace, in which a layer may find that it cannot be compiled.

        Keras forgets whether it was given "auto". So where that would mean XLA, it is assumed.
        """
        if not model.jit_compile or not all(layer.supports_jit for layer in self.layers(model)):
            return Xla.OFF
        return Xla.AUTO if private(model, "_resolve_auto_jit_compile")() else Xla.ON

    def input_order(self, inputs: dict[str, Any]) -> list[str]:
        """The keys of named inputs, in the order in which an unnamed list has them."""
        return list(inputs)  # fit() refuses such a list unless this order is also the sorted one.

    def output_order(self, outputs: dict[str, Any]) -> list[str]:
        return list(outputs) if isinstance(outputs, OrderedDict) else sorted(outputs)

    def layers(self, model: Any) -> list[Any]:
        return list(private(model, "_flatten_layers")())

    def storage(self, variable: Any) -> Any:
        """The TensorFlow variable inside a Keras one."""
        return getattr(variable, "_value", variable)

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
            variables = list(trainable_variables or private(optimizer, "_trainable_variables"))
            return original(optimizer, combine(optimizer, list(grads), variables), variables)

        return call(*args, **kwargs)

    def compiled_methods(self, model: Any) -> list[Method]:
        """The methods inside which a loss is one given to compile()."""
        return [(self.keras.Model, "compute_loss")]

    def is_container(self, loss_or_metric: Any) -> bool:
        """Whether this is Keras's own holder of the compiled losses or metrics."""
        return type(loss_or_metric).__name__ in ("CompileLoss", "CompileMetrics", "MetricsList")

    def fused_normalisations(self) -> list[Method]:
        return []

    def seed_methods(self) -> list[Method]:
        return [(self.keras.random.SeedGenerator, "next")]

    def moments_arguments(self, layer: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool, Any]:
        """The axes, `keepdims` and mask of a call of a normalisation layer's `_moments`."""
        return private(layer, "_reduction_axes"), False, kwargs.get("mask", *args[:1] or [None])

    def finish_training(self, model: Any) -> None:
        if hasattr(model.optimizer, "finalize_variable_values") and (
            model.optimizer.built if hasattr(model.optimizer, "built") else True
        ):
            model.optimizer.finalize_variable_values(model.trainable_weights)

    def order_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return dict(sorted(logs.items()))


class Keras2(Keras3):
    """tf-keras, which the older R package `keras` uses."""

    sums_added_losses = False
    floats_by_class = True
    short_lists_skip = False

    def check(self) -> None:
        pass

    def is_compiled(self, model: Any) -> bool:
        return bool(private(model, "_is_compiled"))

    def xla(self, model: Any) -> Xla:
        return Xla.ON if model.jit_compile else Xla.OFF

    def input_order(self, inputs: dict[str, Any]) -> list[str]:
        return sorted(inputs)

    def output_order(self, outputs: dict[str, Any]) -> list[str]:
        return sorted(outputs)

    def storage(self, variable: Any) -> Any:
        # Under mixed precision, a variable is wrapped in one that casts.
        return getattr(variable, "_variable", variable)

    def optimizer_variables(self, optimizer: Any) -> list[Any]:
        variables = optimizer.variables
        return list(variables() if callable(variables) else variables)

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        inner = self.optimizers_in(optimizer)[-1]
        if hasattr(inner, "build"):
            inner.build(variables)
        else:
            private(inner, "_create_all_weights")(variables)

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

    def fused_normalisations(self) -> list[Method]:
        return [(tf.compat.v1.nn, "fused_batch_norm")]

    def seed_methods(self) -> list[Method]:
        return []

    def moments_arguments(self, layer: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool, Any]:
        named = dict(zip(("reduction_axes", "keep_dims", "mask"), args, strict=False)) | kwargs
        return named["reduction_axes"], named["keep_dims"], named.get("mask")

    def order_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return dict(logs)


def dialect_of(model: Any) -> Keras3:
    roots = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if "tf_keras" in roots:
        return Keras2(importlib.import_module("tf_keras"))
    keras = importlib.import_module("keras")
    return Keras2(keras) if keras.__version__.startswith("2.") else Keras3(keras)
