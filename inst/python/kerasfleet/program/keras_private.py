"""Every private attribute of Keras that kerasfleet uses.

The `check_*` functions look for them before a run begins. So a release of Keras that renames
one gives a clear error, and never a wrong result.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.system.patching import replaced

MASK_TAG = "_keras_mask"
TENSOR_TAGS = (MASK_TAG, "_keras_logits")
"""The attributes in which Keras hangs one tensor on another."""

MOMENTS = "_moments"
"""The method in which batch normalisation takes its statistics."""

TRANSIENT_STATE = ("_is_tracing", "_model", "_profiler_started")
"""What a callback holds that means nothing in another call."""


def require(owner: Any, name: str, library: str = "Keras") -> Any:
    if not hasattr(owner, name):
        loaded = (module for module in ("keras", "tf_keras", "tensorflow", "jax") if _has(module))
        versions = ", ".join(f"{module} {sys.modules[module].__version__}" for module in loaded)
        raise ModelError(
            f"This version of {library} lacks `{name}`, which kerasfleet needs ({versions}).",
            f"Update kerasfleet, or use an earlier {library}.",
        )
    return getattr(owner, name)


def _has(module: str) -> bool:
    return hasattr(sys.modules.get(module), "__version__")


def check_keras_3(keras: Any, model: Any) -> None:
    _check_either(keras, model)
    for name in ("_resolve_auto_jit_compile", "_symbolic_build"):
        require(model, name)
    if model.compiled:
        compile_config(model)
    for variable in model.weights[:1]:
        value_of(variable)
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            reduction_axes(layer)
    if optimizer := getattr(model, "optimizer", None):
        optimized_variables(optimizer)
        require(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate")


def check_keras_2(keras: Any, model: Any) -> None:
    _check_either(keras, model)
    if is_compiled_in_keras_2(model):
        compile_config(model)


def _check_either(keras: Any, model: Any) -> None:
    require(model, "_flatten_layers")
    require(keras.layers.BatchNormalization, MOMENTS)
    require(keras.losses.Huber(), "_fn_kwargs")


def check_tensor_tags(keras: Any) -> None:
    """On TensorFlow, where replicas that gather a tensor must gather these with it."""
    tensor = keras.layers.Masking(name="probe", dtype="float32")(np.ones((1, 1, 1), "float32"))
    require(tensor, MASK_TAG)
    require(keras.activations.sigmoid(tensor), "_keras_logits")


def check_callbacks(callbacks: Sequence[Any], builtin: Any) -> None:
    """`builtin` is the module keras.callbacks."""
    for callback in callbacks:
        if isinstance(callback, builtin.TensorBoard):
            profiles(callback)
        monitors = builtin.EarlyStopping, builtin.ReduceLROnPlateau, builtin.ModelCheckpoint
        if isinstance(callback, monitors) and getattr(callback, "monitor_op", True) is None:
            require(callback, "_set_monitor_op")


# Models and layers


def all_layers(model: Any) -> list[Any]:
    """The model, and then all its layers, however nested."""
    return list(require(model, "_flatten_layers")())


def inner_layers(layer: Any) -> list[Any]:
    """The layers that a layer holds directly, in the order in which it got them."""
    return list(require(layer, "_flatten_layers")(include_self=False, recursive=False))


def random_seed(keras: Any) -> int | None:
    """The seed of the last set_random_seed(). Older versions record it only in TensorFlow."""
    if read := keras.utils.set_random_seed.__globals__.get("get_random_seed"):
        seed: int | None = read()
        return seed
    context = sys.modules.get("tensorflow.python.eager.context")
    return getattr(context, "global_seed", lambda: None)()


def compile_config(model: Any) -> Any:
    return require(model, "_compile_config")


def is_compiled_in_keras_2(model: Any) -> bool:
    return bool(require(model, "_is_compiled"))


def neural_network_kernels(keras: Any) -> Any:
    """The backend's module behind `keras.ops.nn`, which has moved into `ops` in Keras 3.16."""
    backend = keras.ops.sparse_categorical_crossentropy.__globals__["backend"]
    return require(getattr(backend, "ops", backend), "nn")


def allowing_cudnn() -> AbstractContextManager[None]:
    """On TensorFlow, has recurrent layers take it that the session has a GPU."""
    module = sys.modules.get("keras.src.backend.tensorflow.rnn")
    if not hasattr(module, "_is_gpu_available"):  # Keras 2 leaves the choice to the trainer.
        return nullcontext()
    return replaced(module, "_is_gpu_available", lambda: True)


def auto_means_xla(model: Any) -> bool:
    return bool(require(model, "_resolve_auto_jit_compile")())


def build_for(model: Any, batch: Any) -> None:
    """Builds the layers, the losses, the metrics and the optimizer, as fit() does on JAX."""
    require(model, "_symbolic_build")(data_batch=batch)


def reduction_axes(normalisation: Any) -> Any:
    return require(normalisation, "_reduction_axes")


def loss_arguments(loss: Any) -> dict[str, Any]:
    """The arguments that a loss passes on to the function that it wraps, if it wraps any."""
    return dict(getattr(loss, "_fn_kwargs", {}))


# Variables and optimizers


def value_of(variable: Any) -> Any:
    """The backend's own variable or array inside a variable of Keras 3."""
    return require(variable, "_value")


def variable_in_keras_2(variable: Any) -> Any:
    """Under mixed precision, a variable is wrapped in one that casts."""
    return require(variable, "_variable") if "AutoCast" in type(variable).__name__ else variable


def optimized_variables(optimizer: Any) -> list[Any]:
    return list(require(optimizer, "_trainable_variables"))


def undoing_build(optimizer: Any) -> Callable[[], None]:
    """Takes an optimizer that is not built, and returns a function that undoes its build."""
    names, count = set(vars(optimizer)), len(require(optimizer, "_variables"))
    tracker = require(optimizer, "_tracker")
    indices = require(optimizer, "_trainable_variables_indices")

    def undo() -> None:
        for variable in list(optimizer._variables)[count:]:
            tracker.untrack(variable)
        for name in vars(optimizer).keys() - names:
            del vars(optimizer)[name]
        indices.clear()
        vars(optimizer).update(built=False, _trainable_variables=[])

    return undo


def learning_rate(optimizer: Any) -> Any:
    """The variable or the schedule. Only Keras 2's legacy optimizers give the latter publicly."""
    rate = getattr(optimizer, "_learning_rate", None)
    return getattr(optimizer, "learning_rate", None) if rate is None else rate


def without_schedule(optimizer: Any, rate: float = 0.0) -> AbstractContextManager[None]:
    """Meanwhile, the optimizer has a fixed rate, in its steps and in its get_config()."""
    return replaced(optimizer, "_learning_rate", rate)


def build_legacy_optimizer(optimizer: Any, variables: list[Any]) -> None:
    require(optimizer, "_create_all_weights")(variables)


def optimizer_under(optimizer: Any, strategy: Any) -> AbstractContextManager[None]:
    """Has an optimizer take a TensorFlow strategy for the one that it was made under."""
    return replaced(optimizer, "_distribution_strategy", strategy)


def check_optimizer_strategy(optimizer: Any) -> None:
    require(optimizer, "_distribution_strategy")


# Callbacks


def profiles(tensorboard: Any) -> bool:
    return bool(require(tensorboard, "_should_trace"))


def choose_monitor_direction(callback: Any) -> None:
    require(callback, "_set_monitor_op")()
