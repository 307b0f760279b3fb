"""The single arrays of a batch: reading them from R or Python, and checking their values.

R sends what reticulate would garble as a dictionary with a ".kind"; see R/batch.R.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasfleet.batches.sparse import SparseRows
from kerasfleet.errors import BatchError
from kerasfleet.values import Array


def kind_of(value: Any) -> str | None:
    return value.get(".kind") if isinstance(value, dict) else None


def is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and kind_of(value) is None


def show_shape(shape: Sequence[int | None]) -> str:
    return "(" + ", ".join("any" if size is None else str(size) for size in shape) + ")"


def as_array(value: Any, label: str, text_wanted: bool = False) -> Array | SparseRows:
    """A view of one array. Text comes back as UTF-8 bytes."""
    if kind_of(value) == "sparse":
        starts, columns, values = (_dense(value[x], label) for x in ("starts", "columns", "values"))
        return SparseRows(starts, columns, values, value["shape"][1], tuple(value["shape"]))
    if kind_of(value) == "python" and hasattr(value["value"], "tocsr"):
        return SparseRows.from_scipy(value["value"])
    return _dense(value, label, text_wanted)


def _dense(value: Any, label: str, text_wanted: bool = False) -> Array:
    match kind_of(value):
        case "python":
            value = value["value"]
        case "factor" if text_wanted:
            value = value["labels"]
        case "factor":
            raise BatchError(
                f"`{label}` is a factor, but the model needs numbers.",
                f"Encode its levels from 0: `as.integer({label}) - 1L`.",
            )
        case "frame":
            return _frame_as_matrix(value["columns"], label, text_wanted)
        case "slot":
            return _from_slot(value)
        case "missing text":
            raise BatchError(f"`{label}[{value['where']}]` is NA.", 'Replace it, with "" perhaps.')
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
    """An array that a loader has written into a file, in R's order; see R/loader_process.R."""
    memory = mmap.mmap(cell["fd"], 0, access=mmap.ACCESS_READ)
    array: Array = np.ndarray(cell["shape"], cell["dtype"], memory, int(cell["offset"]), order="F")
    return array.astype(bool) if cell["logical"] else array


def _as_text(array: Array, label: str) -> Array:
    text = np.empty(array.shape, object)
    for index, item in np.ndenumerate(array):
        if not isinstance(item, str | bytes):
            raise BatchError(f"`{label}` must be an array, not a {type(item).__name__}.")
        text[index] = item.encode() if isinstance(item, str) else bytes(item)
    return text


def _frame_as_matrix(columns: dict[str, Any], label: str, text_wanted: bool) -> Array:
    arrays = []
    for name, column in columns.items():
        is_factor = kind_of(column) == "factor"
        array = as_array(column, f"{label}${name}", text_wanted=True)
        if (array.dtype == object) != text_wanted:
            came = "a factor" if is_factor else "numeric" if text_wanted else "text"
            raise BatchError(
                f"Column `{name}` of `{label}` is {came}, "
                f"but the model needs {'text' if text_wanted else 'numbers'}.",
                "Encode that column or leave it out.",
            )
        arrays.append(array.dense() if isinstance(array, SparseRows) else array)
    if not arrays:
        raise BatchError(f"`{label}` is a data frame with no columns.")
    return np.column_stack(arrays)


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


def check_values(whole: Array | SparseRows, dtype: str, label: str, allow_na: bool) -> None:
    """Refuses missing values, and whole numbers that `dtype` would wrap around."""
    array = whole.values if isinstance(whole, SparseRows) else whole
    if array.dtype.kind == "V" and "float" in array.dtype.name:  # bfloat16, not one of NumPy's
        array = array.astype(np.float32)
    if array.dtype.kind not in "fiu" or not array.size:
        return
    floating = "float" in dtype
    if floating and (allow_na or array.dtype.kind != "f"):
        return
    lowest = array.min()  # NaN if any value is, and faster than isnan()
    if lowest != lowest:
        index = tuple(np.argwhere(np.isnan(array))[0])
        is_na = array.dtype == np.float64 and array[index].view(np.int64) % 2**32 == 1954
        index = whole.position(index[0]) if isinstance(whole, SparseRows) else index
        hint = "Remove or impute missing values"
        raise BatchError(
            f"`{label}[{', '.join(str(i + 1) for i in index)}]` is {'NA' if is_na else 'NaN'}.",
            f"{hint}, or let them through as NaN with `fleet_control(allow_na = TRUE)`."
            if floating
            else f"{hint}: the model takes {dtype} here, which has no NaN.",
        )
    if "int" in dtype and array.dtype != dtype:
        limits = np.iinfo(dtype)
        if lowest < limits.min or array.max() > limits.max:
            raise BatchError(f"`{label}` has values that do not fit the model's {dtype} input.")
