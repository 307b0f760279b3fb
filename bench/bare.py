"""The fastest that a backend can repeat a model's step: over one batch that is on the device."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def bare_loop(model: Any, x: Any, y: Any, steps: int) -> Callable[[], float]:
    """Returns a function that takes so many steps, and gives their milliseconds per step."""
    model.train_on_batch(x, y)  # This builds the optimizer and the metrics.
    batch = tuple(
        keras.ops.convert_to_tensor(np.ascontiguousarray(a), "float32" if a.dtype == "f8" else None)
        for a in (x, y)
    )
    step = (_on_jax if keras.backend.backend() == "jax" else _on_tensorflow)(model)
    float(step(batch)["loss"])

    def run() -> float:
        began = time.perf_counter()
        for _ in range(steps):
            logs = step(batch)
        float(logs["loss"])  # Waits for the device.
        return 1000 * (time.perf_counter() - began) / steps

    return run


def _on_tensorflow(model: Any) -> Any:
    tf = importlib.import_module("tensorflow")
    return tf.function(model.train_step, jit_compile=model.jit_compile)


def _on_jax(model: Any) -> Any:
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
    jitted = importlib.import_module("jax").jit(model.train_step, donate_argnums=0)

    def step(batch: Any) -> Any:
        nonlocal state
        logs, state = jitted(state, batch)
        return logs

    return step
