"""A loss, a schedule or a callback in words that are the same in every session.

Names are left out, since Keras numbers them anew, and so is anything that prints as an address.
"""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from kerasfleet.arrays.values import digest
from kerasfleet.program import keras_private
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.layout import is_of_keras

TextsOf = Callable[[Any], Sequence[str]]
"""Gives R's two texts for an R function; see R/checkpoint-fingerprint.R."""

_DEPTH = 8
_WATCHING = "monitor", "min_delta", "patience"
_STEERING = {
    "EarlyStopping": (*_WATCHING, "baseline", "restore_best_weights", "start_from_epoch"),
    "LearningRateScheduler": ("schedule",),
    "ReduceLROnPlateau": (*_WATCHING, "cooldown", "factor", "min_lr"),
}
# The line by which R describes a variable whose value is one of its built-in functions.
_PRIMITIVE = re.compile(r'^\.Primitive\("(.+)"\)$', re.MULTILINE)


def r_functions_of(instance: Any) -> list[Any]:
    """The R functions that are an object's attributes, or methods of its classes."""
    owners = instance, *type(instance).__mro__
    members = (member for owner in owners for member in getattr(owner, "__dict__", {}).values())
    found = map(r_function_in, filter(inspect.isfunction, members))
    return [function for function in found if function is not None]


def digest_of_r_code(model: Any, texts_of: TextsOf) -> str:
    """Covers each R function that a model holds, with the plain values that it refers to."""
    parts = list(parts_of(model))
    functions = [r_function_in(part) for part in parts if inspect.isfunction(part)]
    for part in filter(is_keras_object, parts):
        functions += [] if is_of_keras(type(part)) else r_functions_of(part)
    return _digest(repr(sorted({texts_of(each)[0] for each in functions if each is not None})))


def steering_of(callbacks: Sequence[Any], texts_of: TextsOf) -> str:
    """Describes those of Keras's callbacks that set the learning rate or the end of a fit."""
    found = []
    for callback in callbacks:
        for cls in (cls for cls in type(callback).__mro__ if is_of_keras(cls)):
            if names := _STEERING.get(cls.__name__):
                settings = {name: getattr(callback, name) for name in names}
                if "min_delta" in settings:  # Early stopping gives it a sign as it runs.
                    settings["min_delta"] = abs(settings["min_delta"])
                found.append(cls.__name__ + Describer(texts_of).describe(settings))
    return " and ".join(sorted(found)) or "none"


def parts_of(model: Any) -> Iterator[Any]:
    """All that the model holds in attributes of Keras's objects, and in containers. Each once."""
    seen, unseen = {}, [model]
    while unseen:
        part = unseen.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, Mapping):
            unseen += part.values()
        elif isinstance(part, list | tuple | set):
            unseen += part
        elif is_keras_object(part):
            unseen += getattr(part, "__dict__", {}).values()


def is_keras_object(value: Any) -> bool:
    return any(map(is_of_keras, type(value).__mro__))


def is_r_function(function: Any) -> bool:
    return r_function_in(function) is not None


class Describer:
    """It does not tell one function of the user's from another: that is for `probing.py`.

    With `texts_of`, it does so in the words that checkpoints of formats 2 and 3 have.
    """

    def __init__(self, texts_of: TextsOf | None = None) -> None:
        self._texts_of = texts_of

    def loss_of(self, model: Any) -> str:
        dialect, outputs = dialect_of(model), list(getattr(model, "output_names", None) or ())

        def resolved(part: Any) -> Any:
            if isinstance(part, Mapping) and part and set(part) <= set(outputs):
                part = [part.get(name) for name in outputs]
            if isinstance(part, Mapping):
                return {key: resolved(value) for key, value in part.items()}
            if isinstance(part, list | tuple):
                return resolved(part[0]) if len(part) == 1 else list(map(resolved, part))
            with contextlib.suppress(ValueError):  # "mse" is "mean_squared_error".
                return dialect.keras.losses.get(part) if isinstance(part, str) else part
            return part

        text = self.describe(resolved(getattr(model, "loss", None)))
        weights = getattr(dialect.compilation(model), "config", {}).get("loss_weights")
        if weights := resolved(weights if weights is None else _plain(weights)):
            text += f" with the weights {self.describe(weights)}"
        return text

    def describe(self, value: Any, depth: int = 0) -> str:
        value = _plain(value)
        if value is None or depth > _DEPTH:
            return "NULL"
        if isinstance(value, int | float) and not isinstance(value, bool):
            return f"{value:.15g}"
        if isinstance(value, str | bool):
            return str(value)
        if isinstance(value, Mapping):
            return f"({self._settings(value, depth)})"
        if isinstance(value, list | tuple):
            text = ", ".join(self.describe(item, depth + 1) for item in value)
            return f"({text})" if len(text) < 400 else f"{len(value)} values [{_digest(text)}]"
        if inspect.isfunction(value) or inspect.ismethod(value):
            return self._function(value, depth)
        return self._object(value, depth)

    def _settings(self, settings: Mapping[Any, Any], depth: int) -> str:
        keys = sorted(settings, key=str)
        return ", ".join(f"{key} = {self.describe(settings[key], depth + 1)}" for key in keys)

    def _function(self, function: Any, depth: int) -> str:
        if is_of_keras(function):
            return str(function.__name__)
        capsule = r_function_in(function)
        if self._texts_of is None:
            return "a Python function" if capsule is None else "an R function"
        if capsule is not None:
            text, format_2 = self._texts_of(capsule)
            more = ", ".join([*_PRIMITIVE.findall(text), _digest(text)])
            holds = f" that holds [{more}]" if text != format_2 else ""
            return f"an R function [{_digest(format_2)}]{holds}"
        values = self.describe([function.__defaults__, *_enclosed(function)], depth + 1)
        return f"a Python function [{_digest(_code_of(function.__code__) + values)}]"

    def _object(self, value: Any, depth: int) -> str:
        """Of a variable, a layer or a model only the class counts, since training changes them."""
        cls = type(value)
        if not callable(value) or hasattr(value, "weights"):
            return cls.__name__
        settings = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
        if hasattr(value, "func"):  # functools.partial()
            settings |= {k: getattr(value, k, None) for k in ("func", "args", "keywords")}
        settings |= keras_private.loss_arguments(value)
        for name in ("call", "__call__"):
            method = getattr(cls, name, None)
            if inspect.isfunction(method) and not is_of_keras(method):
                settings[name] = method
        settings.pop("name", None)
        if is_of_keras(settings.get("fn")) and cls.__name__ != "LossFunctionWrapper":
            del settings["fn"]  # The class says as much.
        return f"{cls.__name__}({self._settings(settings, depth)})"


def _plain(value: Any) -> Any:
    """Arrays and constant tensors as lists."""
    if type(value).__name__ == "EagerTensor" or isinstance(value, np.ndarray | np.generic):
        return np.asarray(value).tolist()
    return value


def _enclosed(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return values


def r_function_in(function: Any, wrappers: int = 2) -> Any:
    """reticulate keeps an R function in a closure, and keras3 puts others around that."""
    match _enclosed(function):
        case [only] if inspect.isfunction(only):
            return r_function_in(only, wrappers - 1) if wrappers else None
        case [only] if function.__module__ == "rpytools.call":
            return only
    return None


def _code_of(code: CodeType) -> str:
    constants = [
        _code_of(constant) if isinstance(constant, CodeType) else repr(constant)
        for constant in code.co_consts
        if not isinstance(constant, frozenset)  # A set's order changes between sessions.
    ]
    return repr((code.co_code, code.co_names, constants))


def _digest(text: str) -> str:
    return digest(text.encode(errors="replace"))
