"""The fastest that JAX can train a Keras model: one `lax.scan` of its step over all batches."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def bare_scan(model: Any, x: Any, y: Any, rows: int) -> Callable[[], float]:
    """Returns a function that runs an epoch, and gives its milliseconds per step."""
    model.train_on_batch(x[:rows], y[:rows])  # This builds the optimizer and the metrics.
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in groups)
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
