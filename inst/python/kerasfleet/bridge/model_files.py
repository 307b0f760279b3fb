"""Saves a model in one process and loads it in another, with the R functions that it holds."""

from __future__ import annotations

import contextlib
import inspect
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kerasfleet.arrays.values import Array
from kerasfleet.batches.names import Names
from kerasfleet.bridge.keras_settings import imported_keras
from kerasfleet.program.describing import is_keras_object, parts_of, r_function_in
from kerasfleet.program.layout import fitted_names, is_of_keras, keep_fitted_names
from kerasfleet.resuming.outputs import gives_outputs, made_up_outputs


def save_with_r_code(model: Any, path: str) -> dict[str, Any]:
    """Returns the model's R `functions`, and whether it `has_classes` that are not Keras's own.

    It also returns the `names` of its columns and levels, as JSON. The code of a class does not
    travel, so a model that has any gets its `outputs` for made-up inputs too.

    A file holds only a function's name, and keras3 gives many the same one. So each function is
    saved under a `key` of its own.
    """
    parts = list(parts_of(model))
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
    has_classes = any(is_keras_object(part) and not is_of_keras(type(part)) for part in parts)
    return {
        "functions": described,
        "has_classes": has_classes,
        "names": json.dumps(vars(fitted_names(model))),
        "outputs": made_up_outputs(model) if has_classes else None,
    }


def load_with_r_code(
    path: str,
    functions: Sequence[Mapping[str, Any]],
    classes: Sequence[type],
    names: str | None,
    outputs: Array | None,
) -> Any:
    """All but the `classes` are from `save_with_r_code`. Keras must have been imported."""
    objects: dict[str, Any] = {cls.__name__: cls for cls in classes}
    for function in functions:
        function["fn"].__name__ = function["name"]
        objects[function["key"]] = function["fn"]
    model = imported_keras().models.load_model(path, custom_objects=objects)
    keep_fitted_names(model, Names(**json.loads(names or "{}")))
    if not gives_outputs(model, outputs):
        raise ValueError("With this session's classes, it computes something else.")
    return model
