"""Builds a model's variables cheaply, and takes back what was built in vain."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from kerasfleet.arrays.values import Array, aligned_zeros
from kerasfleet.program import keras_private
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.layout import is_of_keras
from kerasfleet.system.patching import replaced

_LARGE = 1 << 18  # values


def untouched_zeros(dialect: Keras3, borrow: Callable[[Array], Any]) -> Any:
    """Meanwhile, a large variable that starts as zeros takes no memory until it is written to.

    That is for an optimizer's slots, which only the trainer changes. `borrow` makes a tensor that
    shares an array's memory.
    """
    cls = dialect.keras.initializers.Zeros
    original = cls.__call__

    def zeros(initializer: Any, shape: Any, dtype: Any = None, **others: Any) -> Any:
        if dtype == "float32" and math.prod(shape) >= _LARGE:
            return borrow(aligned_zeros(tuple(shape), "float32"))
        return original(initializer, shape, dtype, **others)

    return replaced(cls, "__call__", zeros)


@contextlib.contextmanager
def tentatively(model: Any, dialect: Keras3) -> Iterator[None]:
    """For a call of the model with a batch that it may not take.

    Keras warns if a model that is not built rejects a batch, and then counts it as built for
    that batch. After an error, neither shows.
    """
    models = (layer for layer in dialect.layers(model) if isinstance(layer, dialect.keras.Model))
    unbuilt = [each for each in models if not each.built and is_of_keras(type(each).build)]
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except Exception:
        for each in unbuilt:
            each.built = False
        raise
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


class EarlyOptimizer:
    """An optimizer that is about to be built, though a callback may yet freeze or unfreeze layers.

    fit() fails then. Here the optimizer is built anew, for the weights that are trained.
    """

    def __init__(self, model: Any, dialect: Keras3) -> None:
        self._model = model
        self._optimizer = getattr(model, "optimizer", None)
        parts = dialect.optimizers_in(self._optimizer) if self._optimizer else []
        self._undoings = [keras_private.undoing_build(part) for part in parts if not part.built]

    def unbuild_if_outdated(self) -> None:
        """Call before each trace. Only the first call does anything."""
        undoings, self._undoings = self._undoings, []
        built_for = keras_private.optimized_variables(self._optimizer) if undoings else []
        if list(map(id, built_for)) != list(map(id, self._model.trainable_variables)):
            for undo in undoings:
                undo()
