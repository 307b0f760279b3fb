"""A sparse matrix, of which only the rows of one batch are ever made dense."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array


@dataclass(frozen=True)
class SparseRows:
    """Compressed by rows: row `i` has the `columns` and `values` from `starts[i]` to the next.

    `shape` is the matrix's, or that with axes of length one added or dropped.
    """

    starts: Array
    columns: Array
    values: Array
    width: int
    shape: tuple[int, ...]

    @classmethod
    def from_scipy(cls, matrix: Any) -> SparseRows:
        rows = matrix.tocsr()
        if not rows.has_canonical_format:  # The matrix may hold a cell twice, meaning the sum.
            rows = rows.tocoo().tocsr()
        return cls(rows.indptr, rows.indices, rows.data, rows.shape[1], tuple(rows.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> Any:
        return replace(self, shape=shape) if shape[0] == len(self) else self.dense().reshape(shape)

    def dense(self, rows: slice | Array = slice(None)) -> Array:
        chosen = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        starts = self.starts[chosen]
        counts = self.starts[chosen + 1] - starts
        cells = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        result = np.zeros((len(chosen), self.width), self.dtype)
        result[np.repeat(np.arange(len(chosen)), counts), self.columns[cells]] = self.values[cells]
        return result.reshape(len(chosen), *self.shape[1:])

    def with_columns(self, picked: list[int]) -> SparseRows:
        """The matrix of these columns alone, in this order."""
        new = np.full(self.width, -1)
        new[picked] = range(len(picked))
        kept = new[self.columns] >= 0
        starts = np.concatenate([[0], kept.cumsum()])[self.starts]
        shape = len(self), len(picked)
        return SparseRows(starts, new[self.columns[kept]], self.values[kept], len(picked), shape)

    def position(self, cell: int) -> tuple[int, int]:
        """The row and column of `values[cell]`."""
        return int(np.searchsorted(self.starts, cell, "right")) - 1, int(self.columns[cell])
