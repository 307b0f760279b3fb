"""Saves a model in one process and loads it in another, with the R functions that it holds."""

from __future__ import annotations

import contextlib
import inspect
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasfleet.arrays.nesting import leaves
from kerasfleet.arrays.values import Array
from kerasfleet.batches.names import Names
from kerasfleet.bridge.keras_settings import imported_keras
from kerasfleet.program.describing import is_keras_object, parts_of, r_function_in
from kerasfleet.program.layout import fitted_names, is_of_keras, keep_fitted_names
from kerasfleet.resuming.probing import made_up_array
from kerasfleet.wire.protocol import TensorType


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
        "outputs": _outputs(model) if has_classes else None,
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
    if outputs is not None and (here := _outputs(model)) is not None:
        # The tolerance allows for another device, and for half precision.
        tolerance = 0.02 * np.abs(np.nan_to_num(outputs)).max(initial=0)
        if not np.allclose(here, outputs, 0, tolerance, equal_nan=True):
            raise ValueError("With this session's classes, it computes something else.")
    return model


def _outputs(model: Any) -> Array | None:
    """None for a model that has no shape for its inputs, rejects made-up ones or draws noise."""
    keras = imported_keras()

    def run() -> Array:
        if inputs := getattr(model, "inputs", None):
            types = [TensorType(str(getattr(x.dtype, "name", x.dtype)), x.shape) for x in inputs]
        else:
            types = [TensorType(keras.backend.floatx(), model.get_build_config()["input_shape"])]
        shapes = ([2, *(size or 8 for size in type_.shape[1:])] for type_ in types)
        arrays = [
            made_up_array("x", TensorType(type_.dtype, tuple(shape)))
            for type_, shape in zip(types, shapes, strict=True)
        ]
        results = leaves(model(arrays if arrays[1:] else arrays[0], training=False))
        return np.concatenate([np.asarray(each, np.float64).ravel() for each in results])

    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if np.array_equal(outputs := run(), run(), equal_nan=True):
            return outputs
    return None
