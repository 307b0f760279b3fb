"""What R asks about a model: Keras's limits on a run, and what tfruns records."""

from __future__ import annotations

import importlib
from typing import Any

from kerasfleet.program.dialects import dialect_of


def limits(model: Any) -> dict[str, int | None]:
    """The most epochs and steps that Keras's configuration allows. Keras 2 has no such limits."""
    config = getattr(dialect_of(model).keras, "config", None)
    names = {"epochs": "max_epochs", "steps": "max_steps_per_epoch"}
    return {key: getattr(config, name, lambda: None)() or None for key, name in names.items()}


def tensorboard(model: Any, folder: str) -> Any:
    """The callback, or None if tf.summary could not write its logs."""
    try:
        importlib.import_module("tensorboard.summary.v2")
    except Exception:  # One that does not suit the installed protobuf raises more than ImportError.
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
