"""Refuses the models for which a run would not do what Keras's own method does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kerasfleet.program.compiling import step_functions
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.layout import is_of_keras, overrides
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.wire.protocol import Kind

_METHODS = {Kind.TRAIN: "fit", Kind.TEST: "evaluate", Kind.PREDICT: "predict"}


def check_model(model: Any, kinds: Sequence[Kind]) -> None:
    """`kinds` has the kind of the run's own step, and then the kind of any validation step."""
    dialect, method = dialect_of(model), _METHODS[kinds[0]]
    if kinds[0] is not Kind.PREDICT and not dialect.is_compiled(model):
        raise ModelError("The model is not compiled.", "Call compile() on it first.")
    if getattr(model, "run_eagerly", False):
        raise ModelError(
            "The model is compiled with `run_eagerly = TRUE`, but replicas run a traced graph.",
            "Compile it without that, or debug it with fit().",
        )
    for kind, function in zip(kinds, step_functions(model, kinds), strict=True):
        own, maker = _METHODS[kind], f"make_{kind.value}_function"
        if overrides(model, dialect, maker) and not is_of_keras(function):
            own = maker
        elif not overrides(model, dialect, own) or _only_preprocesses(model, own):
            continue
        raise ModelError(
            f"The model has its own `{own}()`, which {method}_distributed() cannot call.",
            "Move the code that prepares the data into a `preprocess_samples()` method, and any "
            f"other into a callback or `{kind.value}_step()`. Then remove `{own}()`.",
            f"Or use {method}(), on one device.",
        )


def _only_preprocesses(model: Any, method: str) -> bool:
    """As in KerasHub, the class with `preprocess_samples()` overrides a method to apply that."""
    definer = next(owner for owner in (model, *type(model).__mro__) if method in vars(owner))
    return "preprocess_samples" in vars(definer)
