"""What tfruns records about a model."""

from __future__ import annotations

from typing import Any

from kerasfleet.program.dialects import dialect_of


def tensorboard(model: Any, folder: str) -> Any:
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
