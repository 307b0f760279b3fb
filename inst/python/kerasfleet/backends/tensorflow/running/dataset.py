"""A step's runs as a prefetched tf.data dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Array, aligned_empty
from kerasfleet.feed.reorder import in_row_order
from kerasfleet.feed.runs import RunQueue, split_rows
from kerasfleet.wire.protocol import Cell, TensorType


def run_dataset(runs: RunQueue, types: Sequence[TensorType], replicas: int, rank: int = 0) -> Any:
    """An element is a run's schedule, and then its arrays, with the batches joined by rows.

    The schedule has five numbers for each batch and replica: where its rows start and stop, and
    then the `rows`, `total` and `start` of its `Group`. This is worker number `rank`.
    """

    def next_run(_index: Array) -> list[Array]:
        if (run := runs.get()) is None:
            runs.close()  # For the next fetch, which would otherwise wait.
            raise StopIteration  # tf.data takes this as the end of the dataset.
        total, before = sum(run.all_rows), sum(run.all_rows[:rank])
        parts = split_rows(run.rows, replicas)
        first = [(a, b, own, total, before + a if own else 0) for a, b, own in parts]
        schedule = first + np.multiply.outer(run.rows * np.arange(run.batches), [[1, 1, 0, 0, 0]])
        # TensorFlow may write into what it is given. So it is given copies.
        arrays = [_private_copy(cell, runs.view(run.ticket, cell)) for cell in run.ticket.cells]
        return [schedule.astype(np.int32), *arrays]

    def fetch(index: Any) -> tuple[Any, ...]:
        dtypes = [tf.int32, *(tf.as_dtype(type_.dtype) for type_ in types)]
        # Run `index` is fetched once, and in order. Were this stateful in TensorFlow's eyes,
        # op determinism would turn the prefetching off.
        schedule, *arrays = tf.numpy_function(next_run, [index], dtypes, stateful=False)
        schedule.set_shape((None, replicas, 5))
        for array, type_ in zip(arrays, types, strict=True):
            array.set_shape((None, *type_.shape[1:]))  # A bundle has more rows than a batch.
        return (schedule, *arrays)

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    fetched = tf.data.Dataset.range(2**62).map(tf.autograph.experimental.do_not_convert(fetch))
    return fetched.prefetch(1).with_options(options)


def _private_copy(cell: Cell, array: Array) -> Array:
    """The array of a `cell`, in row order and outside the feed."""
    if cell.rows_of is not None or array.dtype == object:
        return array  # Picking its rows, or reading its text, has made the copy.
    if cell.transposed:
        return in_row_order(array)
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
