"""*Plain* values: numbers, text, arrays, and lists and dictionaries of them. They hold no code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, same

_SCALARS = {type(None), bool, int, float, str}
_DEPTH = 20
_MOST_BYTES_AS_TEXT = 1 << 12


class NotPlainError(Exception):
    pass


def frozen_copy(value: Any, copies_arrays: bool = True, depth: int = 0) -> Any:
    """A copy that later changes of `value` do not reach. Tensors become arrays."""
    if type(value) in _SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if depth > _DEPTH:
        raise NotPlainError
    if type(value) in (bytes, bytearray):
        return bytearray(value)
    if type(value) in (list, tuple):
        if set(map(type, value)) <= _SCALARS:
            return value[:]
        return type(value)(frozen_copy(item, copies_arrays, depth + 1) for item in value)
    if isinstance(value, dict) and set(map(type, value)) <= _SCALARS:
        return {key: frozen_copy(item, copies_arrays, depth + 1) for key, item in value.items()}
    is_tensor = hasattr(value, "__dlpack__") or type(value).__name__ == "EagerTensor"
    if not is_tensor or (array := np.asarray(value)).dtype.kind in "OSU":
        raise NotPlainError
    return array.copy() if copies_arrays and array.flags.writeable else array


def are_equal(left: Any, right: Any) -> bool:
    """For two results of `frozen_copy`."""
    if type(left) is not type(right):
        return False
    if isinstance(left, np.ndarray):
        return left.dtype == right.dtype and same(left, right)
    if isinstance(left, dict):
        return list(left) == list(right) and are_equal(list(left.values()), list(right.values()))
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(are_equal, left, right))
    return bool(left == right)


def to_json(value: Any, arrays: list[Array]) -> Any:
    """Arrays are added to `arrays`, and their places stand for them."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, np.generic):
        return {"number": value.item(), "type": value.dtype.name}
    if isinstance(value, bytearray):
        is_long = len(value) > _MOST_BYTES_AS_TEXT
        return {
            "bytes": to_json(np.frombuffer(value, np.uint8), arrays) if is_long else value.hex()
        }
    if isinstance(value, dict):
        return {"dict": [[key, to_json(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        is_flat = set(map(type, value)) <= _SCALARS
        items = list(value) if is_flat else [to_json(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value


def from_json(value: Any, arrays: Sequence[Array]) -> Any:
    if isinstance(value, list):
        return [from_json(item, arrays) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "array" in value:
        return np.array(arrays[value["array"]])
    if "number" in value:
        return np.dtype(value["type"]).type(value["number"])
    if "bytes" in value:
        stored = from_json(value["bytes"], arrays)
        return bytearray.fromhex(stored) if isinstance(stored, str) else bytearray(stored)
    if "dict" in value:
        return {key: from_json(item, arrays) for key, item in value["dict"]}
    return tuple(from_json(value["tuple"], arrays))
