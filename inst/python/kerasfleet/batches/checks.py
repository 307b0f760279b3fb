"""Refuses the values of a batch that the model would silently get wrong."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.r_protocol.errors import BatchError


@dataclass(frozen=True)
class ValueCheck:
    """Checks an array that the model takes as `dtype`. `narrows` is as in `Layout`.

    `allow_na` is None where the user has no such setting.
    """

    label: str
    dtype: str
    allow_na: bool | None
    narrows: bool

    def run(self, all_data: Array | SparseRows) -> None:
        """Refuses missing values, and whole numbers that would wrap around."""
        array = values_of(all_data)
        kind, to_integers = array.dtype.kind, "int" in self.dtype
        if kind not in "fiu" or not array.size:
            return
        if kind == "f" and (to_integers or not self.allow_na):
            lowest = array.min()  # NaN if any value is, and faster than isnan()
            if lowest != lowest:
                raise self._missing(all_data, array)
        if to_integers and array.dtype != self.dtype and not _fits(array, self.dtype):
            raise BatchError(
                f"`{self.label}` has values that do not fit the model's {self.dtype} input."
            )
        if not self.narrows or (kind == "f" and not to_integers):
            return
        own = {"i": "int64", "u": "uint64"}.get(kind) if array.itemsize == 8 else None
        for wide in ("int64", "uint64"):
            if wide in (self.dtype, own) and not _fits(array, wide.replace("64", "32")):
                raise BatchError(
                    f"`{self.label}` has values that do not fit 32 bits, to which JAX cuts all "
                    "whole numbers.",
                    'For 64 bits, restart R and call `Sys.setenv(JAX_ENABLE_X64 = "true")` before '
                    "Keras starts. Or number the values from 0, with `match(x, ids) - 1L`.",
                )

    def _missing(self, all_data: Array | SparseRows, array: Array) -> BatchError:
        index = tuple(np.argwhere(np.isnan(array))[0])
        is_na = array.dtype == np.float64 and array[index].view(np.int64) % 2**32 == 1954
        index = all_data.position(index[0]) if isinstance(all_data, SparseRows) else index
        where = ", ".join(str(i + 1) for i in index)
        hint = "Remove or impute missing values"
        if "float" not in self.dtype:
            hint += f": the model takes {self.dtype} here, which has no NaN"
        elif self.allow_na is not None:
            hint += ", or let them through as NaN with `fleet_control(allow_na = TRUE)`"
        return BatchError(f"`{self.label}[{where}]` is {'NA' if is_na else 'NaN'}.", f"{hint}.")


def values_of(all_data: Array | SparseRows) -> Array:
    """In a type that NumPy can compute with, which bfloat16 is not."""
    array = all_data.values if isinstance(all_data, SparseRows) else all_data
    is_bfloat16 = array.dtype.kind == "V" and "float" in array.dtype.name
    return array.astype(np.float32) if is_bfloat16 else array


def has_large_ids(all_data: Array | SparseRows) -> bool:
    """Whether float32 would round some whole numbers among the values."""
    array = np.asarray(values_of(all_data))
    return bool(array.size and (array.max() > 1 << 24 or array.min() < -(1 << 24)))


def _fits(array: Array, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    return bool(limits.min <= array.min() and array.max() <= limits.max)
