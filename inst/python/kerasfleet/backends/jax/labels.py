"""Stops a fit whose own loss gives Keras's sparse cross-entropy a label that names no class.

`batches/labels.py` cannot check what the user's code passes on or computes. TensorFlow's kernel
then raises an error or gives NaN, but on JAX that row would add nothing to the loss, in silence.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from kerasfleet.program import keras_private
from kerasfleet.system.patching import replaced


def _backward(is_bad: Any, gradient: Any) -> tuple[Any, Any, None]:
    """A row that is masked or has no weight gets no gradient, so its label does no harm.

    The NaN goes straight to the scores, since XLA drops it from a product with a one-hot row.
    """
    return gradient, jnp.where(is_bad & (gradient != 0), jnp.nan, jnp.zeros_like(gradient)), None


_guarded = jax.custom_vjp(lambda losses, scores, is_bad: losses)
_guarded.defvjp(lambda losses, _, is_bad: (losses, is_bad), _backward)


def guarding_labels(keras: Any) -> AbstractContextManager[None]:
    """Inside, such a label makes the gradient NaN. The fit then stops before that step."""
    kernels = keras_private.neural_network_kernels(keras)
    original = kernels.sparse_categorical_crossentropy

    def guarded(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Any:
        losses = original(target, output, from_logits, axis)
        labels = jnp.array(target, "int32").reshape(losses.shape)
        is_bad = (labels < 0) | (labels >= (scores := jnp.array(output)).shape[axis])
        return _guarded(losses, scores.sum(axis, losses.dtype), is_bad)

    return replaced(kernels, "sparse_categorical_crossentropy", guarded)
