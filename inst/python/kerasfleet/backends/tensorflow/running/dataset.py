"""A step's chunks as a prefetched tf.data dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.feed.chunks import ChunkQueue, split_rows
from kerasfleet.feed.reorder import in_row_order
from kerasfleet.protocol import Cell, TensorType
from kerasfleet.values import Array, aligned_empty


def chunk_dataset(
    chunks: ChunkQueue, types: Sequence[TensorType], replicas: int, rank: int = 0
) -> Any:
    """An element is a chunk's schedule, and then its arrays, with the batches joined by rows.

    The schedule has five numbers for each batch and replica: where its rows start and stop, and
    then the `rows`, `total` and `start` of its `Group`. This is worker number `rank`.
    """

    def next_chunk(_index: Array) -> list[Array]:
        if not (runs := chunks.take()):
            raise StopIteration  # tf.data takes this as the end of the dataset.
        schedule, offset = [], 0
        for run in runs:
            parts, total = split_rows(run.rows, replicas), sum(run.all_rows)
            offsets = offset + run.rows * np.arange(run.batches)
            before = sum(run.all_rows[:rank])
            first = [(a, b, own, total, before + a if own else 0) for a, b, own in parts]
            schedule.append(first + np.multiply.outer(offsets, [[1, 1, 0, 0, 0]]))
            offset += run.rows * run.batches
        # TensorFlow may write into what it is given. So it is given copies.
        arrays = [
            _private_copy(cell, views)
            for cell, *views in zip(runs[0].ticket.cells, *map(chunks.arrays, runs), strict=True)
        ]
        return [np.concatenate(schedule, dtype=np.int32), *arrays]

    def fetch(index: Any) -> tuple[Any, ...]:
        dtypes = [tf.int32, *(tf.as_dtype(type_.dtype) for type_ in types)]
        # Chunk `index` is fetched once, and in order. Were this stateful in TensorFlow's eyes,
        # op determinism would turn the prefetching off.
        schedule, *arrays = tf.numpy_function(next_chunk, [index], dtypes, stateful=False)
        schedule.set_shape((None, replicas, 5))
        for array, type_ in zip(arrays, types, strict=True):
            array.set_shape((None, *type_.shape[1:]))  # A chunk has more rows than a batch.
        return (schedule, *arrays)

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    fetched = tf.data.Dataset.range(2**62).map(tf.autograph.experimental.do_not_convert(fetch))
    return fetched.prefetch(1).with_options(options)


def _private_copy(cell: Cell, arrays: Sequence[Array]) -> Array:
    """The arrays joined by rows, in row order, and outside the feed. `cell` is the first's."""
    if cell.rows_of is not None:
        return arrays[0]  # Picking its rows has made the copy.
    if cell.transposed:
        return in_row_order(arrays[0])
    if arrays[0].dtype == object:
        return np.concatenate(arrays)
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return np.concatenate(arrays, out=aligned_empty(shape, arrays[0].dtype))
