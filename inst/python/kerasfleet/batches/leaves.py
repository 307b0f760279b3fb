"""The single arrays of a batch: reading them from R or Python, and choosing their types.

R sends what reticulate would garble as a dictionary with a ".kind"; see R/data-batch.R.
"""

from __future__ import annotations

import math
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.r_protocol.errors import BatchError


def kind_of(value: Any) -> str | None:
    return value.get(".kind") if isinstance(value, dict) else None


def is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and kind_of(value) is None


def show_shape(shape: Sequence[int | None]) -> str:
    return "(" + ", ".join("any" if size is None else str(size) for size in shape) + ")"


def as_array(value: Any, label: str) -> Array | SparseRows:
    """A view of one array. Text comes back as UTF-8 bytes."""
    if kind_of(value) == "sparse":
        starts, columns, values = (_dense(value[x], label) for x in ("starts", "columns", "values"))
        return SparseRows(starts, columns, values, value["shape"][1], tuple(value["shape"]))
    if kind_of(value) == "python" and hasattr(value["value"], "tocsr"):
        return SparseRows.from_scipy(value["value"])
    return _dense(value, label)


def missing_text(label: str, where: str) -> BatchError:
    return BatchError(f"`{label}[{where}]` is NA.", 'Replace it, with "" perhaps.')


def _dense(value: Any, label: str) -> Array:
    match kind_of(value):
        case "python":
            value = value["value"]
        case "slot":
            return _from_slot(value)
        case "missing text":
            raise missing_text(label, value["where"])
        case str():
            raise BatchError(f"`{label}` must be an array, not {value['what']}.")
    name = type(value).__name__
    if "Sparse" in name or "Ragged" in name:
        raise BatchError(
            f"`{label}` is {'ragged' if 'Ragged' in name else 'sparse'} ({name}), "
            "and only dense arrays can be split over replicas.",
            "Make each batch dense, padding it if need be.",
        )
    array = np.asarray(value)
    if array.dtype == "V1":  # R's raw
        return array.view(np.uint8)
    if array.dtype.kind in "OSU":
        return _as_text(array, label)
    return array


def _from_slot(cell: dict[str, Any]) -> Array:
    """An array that a loader has written into a file, in R's order; see R/loader-process.R."""
    shape, dtype, offset = cell["shape"], np.dtype(cell["dtype"]), int(cell["offset"])
    memory: Any
    if sys.platform == "darwin":  # There, Python flushes a file to the disk before it maps it.
        memory, offset = os.pread(cell["fd"], math.prod(shape) * dtype.itemsize, offset), 0
    else:
        memory = mmap.mmap(cell["fd"], 0, access=mmap.ACCESS_READ)
    array: Array = np.ndarray(shape, dtype, memory, offset, order="F")
    return array.astype(bool) if cell["logical"] else array


def _as_text(array: Array, label: str) -> Array:
    text = np.empty(array.shape, object)
    for index, item in np.ndenumerate(array):
        if not isinstance(item, str | bytes):
            raise BatchError(f"`{label}` must be an array, not a {type(item).__name__}.")
        text[index] = item.encode() if isinstance(item, str) else bytes(item)
    return text


def target_dtype(array: Array | SparseRows, declared: str | None, floatx: str, label: str) -> str:
    """The dtype that an array gets in the feed, unless it keeps its own."""
    is_text = array.dtype == object
    if declared is not None:
        if is_text != (declared == "string"):
            wanted, came = ("numbers", "text") if is_text else ("text", "numbers")
            raise BatchError(f"`{label}` holds {came}, but the model needs {wanted}.")
        return declared
    if is_text:
        return "string"
    return array.dtype.name if array.dtype.kind == "i" else floatx
