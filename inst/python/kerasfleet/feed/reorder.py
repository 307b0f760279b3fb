"""Copies a large array from R's column order to row order.

One strided copy, as NumPy or tf.transpose would make it, misses the cache at nearly
every value. This moves a tile of columns at a time.
"""

from __future__ import annotations

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kerasfleet.arrays.values import Array, aligned_empty

_TILE_BYTES = 1 << 17
_NARROWEST_TILE = 16
_BYTES_PER_THREAD = 1 << 23


def in_column_order(array: Array) -> bool:
    """Whether the array has R's order in memory, or is some rows of an array that has."""
    return array.ndim > 1 and len(array) > 1 and array.strides[0] < max(array.strides[1:])


def in_row_order(array: Array) -> Array:
    """A copy of `array`, which is contiguous in column order."""
    rows = len(array)
    result = aligned_empty(array.shape, array.dtype)
    source, target = array.T.reshape(-1, rows), result.reshape(rows, -1)
    places = _places(array.shape[1:])
    width = max(_TILE_BYTES // (rows * array.itemsize), _NARROWEST_TILE)

    def move(starts: range) -> None:
        for start in starts:
            tile = slice(start, start + width)
            target[:, tile] = source.take(places[tile], axis=0).T

    starts = range(0, len(places), width)
    threads = min(array.nbytes // _BYTES_PER_THREAD, (os.cpu_count() or 1) // 2)
    if threads < 2:
        move(starts)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(move, (starts[i::threads] for i in range(threads))))
    return result


@functools.lru_cache(maxsize=8)
def _places(shape: tuple[int, ...]) -> Array:
    """For each value of one row, in row order, its place in column order."""
    return np.arange(math.prod(shape)).reshape(shape, order="F").ravel()
