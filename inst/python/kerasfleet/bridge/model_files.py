"""Saves a model in one process and loads it in another, with the R functions that it holds."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kerasfleet.bridge.keras_settings import imported_keras
from kerasfleet.program.describing import r_function_in
from kerasfleet.program.layout import is_of_keras


def save_with_r_code(model: Any, path: str) -> dict[str, Any]:
    """Returns the model's R `functions`, and whether it `has_classes` that are not Keras's own.

    A file holds only a function's name, and keras3 gives many the same one. So each function is
    saved under a `key` of its own.
    """
    parts = list(_parts(model))
    functions = [part for part in parts if inspect.isfunction(part) and r_function_in(part)]
    names = [function.__name__ for function in functions]
    described = []
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, (function, name) in enumerate(zip(functions, names, strict=True)):
            key = name if names.count(name) == 1 else f"{name}_{number}"
            described.append({"key": key, "name": name, "fn": r_function_in(function)})
            stack.callback(setattr, function, "__name__", name)
            function.__name__ = key
        model.save(path)
    has_classes = any(_is_keras_object(part) and not is_of_keras(type(part)) for part in parts)
    return {"functions": described, "has_classes": has_classes}


def load_with_r_code(
    path: str, functions: Sequence[Mapping[str, Any]], classes: Sequence[type]
) -> Any:
    """`functions` are from `save_with_r_code`. Keras must have been imported."""
    objects: dict[str, Any] = {cls.__name__: cls for cls in classes}
    for function in functions:
        function["fn"].__name__ = function["name"]
        objects[function["key"]] = function["fn"]
    return imported_keras().models.load_model(path, custom_objects=objects)


def _parts(model: Any) -> Iterator[Any]:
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
        elif _is_keras_object(part):
            unseen += getattr(part, "__dict__", {}).values()


def _is_keras_object(value: Any) -> bool:
    return any(map(is_of_keras, type(value).__mro__))
