"""What a callback can change about how a model trains: what is frozen, and how it is compiled."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from kerasfleet.program import keras_private
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.nesting import leaves
from kerasfleet.protocol import Kind


def step_functions(model: Any, kinds: Iterable[Kind]) -> list[Any]:
    """Keras's own compiled steps. They are made lazily, and made anew to get a new trace."""
    for kind in kinds:
        getattr(model, f"make_{kind.value}_function")()
    return [getattr(model, f"{kind.value}_function") for kind in kinds]


def trainable_flags(model: Any, dialect: Keras3) -> list[bool]:
    return [bool(part.trainable) for part in (*dialect.layers(model), *model.weights)]


def set_trainable_flags(model: Any, dialect: Keras3, flags: Sequence[bool]) -> None:
    """Outer layers come first, since each passes its flag on to what it holds."""
    for part, flag in zip((*dialect.layers(model), *model.weights), flags, strict=False):
        if part.trainable != flag:
            part.trainable = flag


def learning_rate(model: Any, dialect: Keras3) -> Any:
    """The variable or the schedule. The public attribute would give a schedule's present value."""
    return keras_private.learning_rate(dialect.optimizers_in(model.optimizer)[-1])


def compile_settings(model: Any) -> str:
    """The arguments of compile() as JSON, or "" if Keras cannot write them down."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return json.dumps(model.get_compile_config())
    except Exception:
        return ""


def compile_again(model: Any, dialect: Keras3, settings: str) -> None:
    """Losses that the model has now are found by their names."""
    losses = [loss for loss in leaves(getattr(model, "loss", None)) if callable(loss)]
    known = [loss if hasattr(loss, "__name__") else type(loss) for loss in losses]
    with dialect.keras.utils.custom_object_scope({part.__name__: part for part in known}):
        model.compile_from_config(json.loads(settings))
