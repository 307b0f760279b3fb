"""Marks the arrays of a batch that come from Python.

Their dtype was chosen, and the model gets it. That of an R array only says how R stores it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kerasfleet.batches.leaves import is_nested, kind_of


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Nested lists, with `function` applied to all in them that is no list and not None."""
    if kind_of(value) == "list":
        return {**value, "values": map_leaves(function, value["values"])}
    if not is_nested(value):
        return None if value is None else function(value)
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    return [map_leaves(function, item) for item in value]


def mark_tensor(tensor: Any) -> dict[str, Any]:
    """A marked copy of a tensor's values."""
    return marked_as_tensor(tensor.numpy())


def marked_as_tensor(values: Any) -> dict[str, Any]:
    return {".kind": "python", "value": values, "tensor": True}


def mark_python(value: Any) -> Any:
    """Marks each array of a batch that Python made.

    A list of strings or numbers is one array: reticulate makes such a list of an R vector that
    is put in a `tuple()`. A tuple always holds several arrays.
    """
    if isinstance(value, list) and (kinds := set(map(type, _innermost(value)))):
        if kinds <= {str, bytes}:
            value = np.array(value, object)
        elif kinds <= {bool, int, float} and not isinstance(value[0], list):
            value = np.array(value)
    if value is None or kind_of(value):
        return value
    if isinstance(value, dict):
        return {name: mark_python(item) for name, item in value.items()}
    if is_nested(value):
        return list(map(mark_python, value))
    return {".kind": "python", "value": value}


def _innermost(value: Any) -> Iterator[Any]:
    for item in value:
        yield from _innermost(item) if isinstance(item, list) else [item]


def mark_within_r(value: Any) -> Any:
    """R marks a Python tuple or dictionary as a whole. This marks its arrays instead."""
    if type(value) is list and all(type(item) is np.ndarray for item in value):
        return value  # This is the usual batch, and a search would slow a small step down.
    return map_leaves(lambda x: mark_python(x["value"]) if kind_of(x) == "python" else x, value)


def origin_of(value: Any) -> str:
    """Where an array comes from: "r", "numpy" or "tensor"."""
    if kind_of(value) != "python":
        return "r"
    return "tensor" if "tensor" in value or hasattr(value["value"], "numpy") else "numpy"
