"""The fastest that a backend can run a model's step, over batches that are on the device."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def bare_loop(model: Any, x: Any, y: Any, steps: int) -> Callable[[], float]:
    """Returns a function that repeats one batch, and gives its milliseconds per step."""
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


def bare_scan(model: Any, x: Any, y: Any, rows: int) -> Callable[[], float]:
    """On JAX: returns a function that scans all batches, and gives its milliseconds per step."""
    model.train_on_batch(x[:rows], y[:rows])  # This builds the optimizer and the metrics.
    jax, state = importlib.import_module("jax"), _state_of(model)
    batches = tuple(
        jax.device_put(np.ascontiguousarray(a, "f4").reshape(-1, rows, a.shape[1])) for a in (x, y)
    )

    def step(state: Any, batch: Any) -> Any:
        return tuple(map(list, model.train_step(state, batch)[1])), None

    scan = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches)[0])
    jax.block_until_ready(scan(state, batches))

    def epoch() -> float:
        began = time.perf_counter()
        jax.block_until_ready(scan(state, batches))
        return 1000 * (time.perf_counter() - began) / len(batches[0])

    return epoch


def _on_tensorflow(model: Any) -> Any:
    tf = importlib.import_module("tensorflow")
    return tf.function(model.train_step, jit_compile=model.jit_compile)


def _state_of(model: Any) -> Any:
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    return tuple([variable.value for variable in group] for group in groups)


def _on_jax(model: Any) -> Any:
    state = _state_of(model)
    jitted = importlib.import_module("jax").jit(model.train_step, donate_argnums=0)

    def step(batch: Any) -> Any:
        nonlocal state
        logs, state = jitted(state, batch)
        return logs

    return step
