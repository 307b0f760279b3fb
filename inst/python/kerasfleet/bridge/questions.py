"""What R asks about a model: Keras's limits on a run, what tfruns records, and its two ends."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from kerasfleet.arrays.nesting import leaves
from kerasfleet.program.describing import Describer
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.layout import is_of_keras


def limits(model: Any) -> dict[str, int | None]:
    """The most epochs and steps that Keras's configuration allows. Keras 2 has no such limits."""
    config = getattr(dialect_of(model).keras, "config", None)
    names = {"epochs": "max_epochs", "steps": "max_steps_per_epoch"}
    return {key: getattr(config, name, lambda: None)() or None for key, name in names.items()}


def tensorboard(model: Any, folder: str) -> Any:
    """The callback, or None if tf.summary could not write its logs."""
    try:
        importlib.import_module("tensorboard.summary.v2")
    except Exception:  # A TensorBoard that does not suit protobuf raises other errors too.
        return None
    return dialect_of(model).keras.callbacks.TensorBoard(folder)


def properties(model: Any) -> dict[str, Any]:
    lines: list[str] = []
    if model.built:
        model.summary(print_fn=lambda line, **_: lines.append(line))
    loss = getattr(model, "loss", None)
    rate: Any = getattr(model.optimizer, "learning_rate", None)
    return {
        "model": "\n".join(lines),
        "loss_function": loss if isinstance(loss, str) else getattr(loss, "name", None),
        "optimizer": type(model.optimizer).__name__,
        "learning_rate": float(rate) if hasattr(rate, "numpy") else None,
    }


def dense_ends(model: Any) -> dict[str, bool]:
    """Whether only fresh dense layers take a model's `inputs`, and whether one gives its `outputs`.

    Such a layer can undo any centring and scaling, and has not learnt any units yet. For the
    outputs it must be `linear`.
    """
    keras = dialect_of(model).keras

    def is_fresh(layer: Any) -> bool:
        if type(layer) is not keras.layers.Dense or not (layer.use_bias and layer.trainable):
            return False
        kernel, is_free = layer.kernel, not (layer.kernel_constraint or layer.bias_constraint)
        drawn = layer.kernel_initializer(kernel.shape, dtype=kernel.dtype)
        return is_free and not np.any(layer.bias.numpy()) and np.allclose(kernel.numpy(), drawn)

    if not is_of_keras(type(model).call):
        return {"inputs": False, "outputs": False, "linear": False}
    if isinstance(model, keras.Sequential):
        first, last = model.layers[:1], model.layers[-1]
    else:
        operations = [op for op in model.operations if not isinstance(op, keras.layers.InputLayer)]
        first = [op for op in operations if any(x is model.inputs[0] for x in leaves(op.input))]
        last = operations[-1]
    is_linear = type(last) is keras.layers.Dense and last.activation is keras.activations.linear
    return {
        "inputs": all(map(is_fresh, first)),
        "outputs": is_linear and is_fresh(last),
        "linear": is_linear,
    }


def loss_of(model: Any) -> str:
    return Describer().loss_of(model)
