"""Reads one array of a batch from what R may hold it in: a factor, a data frame or a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.leaves import as_array, kind_of, missing_text
from kerasfleet.batches.names import Naming
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.r_protocol.errors import BatchError


class ArrayReader:
    """For one batch. If that is `all_data`, its factors have all their levels.

    `unused` labels the columns that were passed over.
    """

    def __init__(self, naming: Naming, all_data: bool) -> None:
        self.unused: list[str] = []
        self.read_a_named_row = False  # whether a vector's names have decided how it was read
        self._naming = naming
        self._whole = all_data

    def array(self, value: Any, label: str, text_wanted: bool) -> Array | SparseRows:
        match kind_of(value):
            case "factor":
                return self._factor(value, label, text_wanted)
            case "frame":
                return self._matrix(self.columns(value, label), label, text_wanted)
            case "named":
                array = self.array(value["value"], label, text_wanted)
                return self._by_names(array, value["names"], label)
        array = as_array(value, label)
        if isinstance(array, np.ndarray) and array.dtype == object and not text_wanted:
            return self._naming.encode(array, label)
        return array

    def columns(self, frame: Any, label: str) -> dict[str, Any]:
        """A data frame's columns, under the names and in the order that the model knows."""
        columns: dict[str, Any] = frame["columns"]
        if not columns:
            raise BatchError(f"`{label}` is a data frame with no columns.")
        names, values = list(columns), list(columns.values())
        picked = self._pick(names, label)
        known = self._naming.known_columns(label) or names
        return dict(zip(known, (values[i] for i in picked or range(len(names))), strict=True))

    def _pick(self, names: list[str], label: str) -> list[int] | None:
        if picked := self._naming.pick_columns(names, label):
            self.unused += [f"{label}${names[i]}" for i in set(range(len(names))) - set(picked)]
        return picked

    def _by_names(
        self, array: Array | SparseRows, names: list[str], label: str
    ) -> Array | SparseRows:
        if len(array.shape) == 1:  # A vector's names name rows, unless it is a row itself.
            known = self._naming.known_columns(label) or []
            self.read_a_named_row |= len(known) > 1
            if len(known) < 2 or set(known).isdisjoint(names):
                return array
        if (picked := self._pick(names, label)) is None:
            return array
        return array.with_columns(picked) if isinstance(array, SparseRows) else array[..., picked]

    def _factor(self, factor: Any, label: str, text_wanted: bool) -> Array:
        codes = np.asarray(as_array(factor["codes"], label))
        if text_wanted:
            if (missing := np.argwhere(codes != codes)).size:
                raise missing_text(label, ", ".join(str(i + 1) for i in missing[0]))
            text: Array = np.array([level.encode() for level in factor["levels"]], object)[codes]
            return text
        if not (self._whole or self._naming.known_levels(label)):  # Batches may differ in levels.
            raise BatchError(
                f"`{label}` is a factor, but the model needs numbers.",
                f"Encode its levels from 0: `as.integer({label}) - 1L`.",
            )
        return self._naming.recode(codes, list(factor["levels"]), label)

    def _matrix(self, columns: dict[str, Any], label: str, text_wanted: bool) -> Array:
        """The numbers of a factor's levels are no measurements, so it joins no other column."""
        arrays = []
        for name, column in columns.items():
            is_factor = kind_of(column) == "factor"
            if len(columns) == 1 and (self._naming.known_levels(label) or is_factor):
                arrays.append(np.asarray(self.array(column, label, text_wanted)))
                continue
            array = self.array(column, f"{label}${name}", text_wanted=True)
            if (array.dtype == object) != text_wanted:
                came = "a factor" if is_factor else "numeric" if text_wanted else "text"
                raise BatchError(
                    f"Column `{name}` of `{label}` is {came}, "
                    f"but the model needs {'text' if text_wanted else 'numbers'}.",
                    "Encode that column or leave it out.",
                )
            arrays.append(array.dense() if isinstance(array, SparseRows) else array)
        return np.column_stack(arrays)
