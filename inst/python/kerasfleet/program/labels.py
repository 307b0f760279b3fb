"""Finds the arrays of a batch that a step's losses take as the numbers of classes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from kerasfleet.batches.labels import Labels
from kerasfleet.program import keras_private
from kerasfleet.program.layout import is_of_keras
from kerasfleet.system.patching import definers, replaced


@contextlib.contextmanager
def noting_labels(
    keras: Any, index_of: Callable[[Any], int | None], found: set[Labels]
) -> Iterator[None]:
    """Watches the losses while a step is traced. `index_of` knows the batch's own tensors.

    Labels that the user's code has changed on their way to the loss are not among those. The
    training step itself fails on such a label; see `backends/jax/labels.py`.
    """

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(loss: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("y_true", "y_pred", "sample_weight"), args, strict=False)) | kwargs
            if _is_sparse_cross_entropy(loss) and (index := index_of(given["y_true"])) is not None:
                settings = keras_private.loss_arguments(loss)
                if classes := given["y_pred"].shape[settings.get("axis", -1)]:
                    weights = index_of(given.get("sample_weight"))
                    found.add(Labels(index, classes, settings.get("ignore_class"), weights))
            return original(loss, *args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for cls in definers(keras.losses.Loss, "__call__"):
            stack.enter_context(replaced(cls, "__call__", noting(cls.__call__)))
        yield


def _is_sparse_cross_entropy(loss: Any) -> bool:
    function = getattr(loss, "fn", None)
    is_keras_own = is_of_keras(type(loss)) and is_of_keras(function)
    return is_keras_own and getattr(function, "__name__", "").endswith(
        "sparse_categorical_crossentropy"
    )
