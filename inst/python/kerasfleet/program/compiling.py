"""What a callback can change about how a model trains: what is frozen, and how it is compiled."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kerasfleet.arrays.nesting import is_nested, leaves
from kerasfleet.program import keras_private
from kerasfleet.program.dialects import Keras3
from kerasfleet.wire.protocol import Kind

_KERAS_MODULE = re.compile(
    r"(tf_)?keras\.(losses|metrics|optimizers)(\.schedules|\.experimental|\.legacy)?"
)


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


def fresh_optimizer(model: Any, dialect: Keras3, rate: float) -> Any:
    """An optimizer with the settings of the model's own, no state, and a fixed `rate`."""
    outer, inner = model.optimizer, dialect.optimizers_in(model.optimizer)[-1]
    with keras_private.without_schedule(inner):
        config = outer.get_config()
    fresh = type(outer).from_config(config, custom_objects={type(inner).__name__: type(inner)})
    dialect.optimizers_in(fresh)[-1].learning_rate = rate
    return fresh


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
    by_name, config = {part.__name__: part for part in known}, json.loads(settings)
    if strangers := set(_named_in(config)) - {*by_name, *_names_in_keras(dialect.keras)}:
        raise ValueError(f"The settings name code that is not Keras's own: {sorted(strangers)}.")
    with dialect.keras.utils.custom_object_scope(by_name):
        model.compile_from_config(_without_modules(config, by_name))


def _names_in_keras(keras: Any) -> set[str]:
    modules = keras.losses, keras.metrics, keras.optimizers, keras.optimizers.schedules
    return {"__tuple__", *(name for module in modules for name in dir(module))}


def _named_in(config: Any) -> Iterator[str]:
    """The classes and functions that a stored configuration asks for."""
    if isinstance(config, dict) and "class_name" in config:
        is_function = config["class_name"] == "function"
        yield str(config["config" if is_function else "class_name"])
    for part in (
        config.values() if isinstance(config, dict) else config if is_nested(config) else ()
    ):
        yield from _named_in(part)


def _without_modules(config: Any, known: Mapping[str, Any]) -> Any:
    """Keras would import any module that a configuration names, and find any registered name."""
    if not isinstance(config, dict):
        return [_without_modules(part, known) for part in config] if is_nested(config) else config
    config = {key: _without_modules(part, known) for key, part in config.items()}
    if "class_name" in config:
        name = next(_named_in(config))
        is_public = _KERAS_MODULE.fullmatch(str(config.get("module")))
        config["module"] = config["module"] if is_public else "builtins"
        config["registered_name"] = name if name in known else None
    return config
