"""The trainer's end of the feed: a prefetched tf.data dataset for each step."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.feed.reorder import in_row_order
from kerasfleet.feed.store import Blocks
from kerasfleet.protocol import Run, TensorType
from kerasfleet.values import Array

_CHUNK_BYTES = 1 << 21


def split_rows(rows: int, replicas: int) -> list[tuple[int, int, int]]:
    """Each replica's (start, stop, rows). One with no rows is lent the first."""
    base, extra = divmod(rows, replicas)
    parts, start = [], 0
    for replica in range(replicas):
        own = base + (replica < extra)
        parts.append((start, start + own, own) if own else (0, 1, 0))
        start += own
    return parts


class Lane:
    """The batches that wait for one step, handed out in chunks.

    A chunk is up to `longest` consecutive batches, joined by rows, which the
    trainer runs in one graph call. An element of `dataset` is a chunk's schedule,
    of shape (batch, replica, [start, stop, rows, total]), and then its arrays.
    """

    def __init__(self, types: Sequence[TensorType], blocks: Blocks, replicas: int) -> None:
        self.longest = 1
        self._types = types
        self._blocks = blocks
        self._replicas = replicas
        self._waiting: deque[tuple[int, Run]] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def push(self, position: int, run: Run) -> None:
        """Adds a batch; `position` counts all commands, to show which are consecutive."""
        with self._changed:
            self._waiting.append((position, run))
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def dataset(self) -> Any:
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        fetch = tf.autograph.experimental.do_not_convert(self._fetch)
        return tf.data.Dataset.range(2**62).map(fetch).prefetch(1).with_options(options)

    def _fetch(self, index: Any) -> tuple[Any, ...]:
        dtypes = [tf.int32, *(tf.as_dtype(t.dtype) for t in self._types)]
        # Chunk `index` is fetched once, and in order. Were this stateful in TensorFlow's eyes,
        # op determinism would turn the prefetching off.
        schedule, *arrays = tf.numpy_function(self._next_chunk, [index], dtypes, stateful=False)
        schedule.set_shape((None, self._replicas, 4))
        for array, type_ in zip(arrays, self._types, strict=True):
            array.set_shape((None, *type_.shape[1:]))  # A chunk has more rows than a batch.
        return (schedule, *arrays)

    def _next_chunk(self, _index: Array) -> list[Array]:
        runs = self._take()
        schedule, offset = [], 0
        for run in runs:
            parts = split_rows(run.rows, self._replicas)
            schedule.append([(offset + a, offset + b, n, run.total) for a, b, n in parts])
            offset += run.rows
        arrays = []
        for i, cell in enumerate(runs[0].ticket.cells):
            views = [self._blocks.view(run.ticket.block, run.ticket.cells[i]) for run in runs]
            # TensorFlow may write into what it is given, and the feed is the replay log.
            # Either way here makes a copy: the reordering or the joining.
            arrays.append(in_row_order(views[0]) if cell.transposed else np.concatenate(views))
        return [np.array(schedule, np.int32), *arrays]

    def _take(self) -> list[Run]:
        with self._changed:
            while not self._waiting and not self._closed:
                self._changed.wait(1)
            if self._closed:
                raise StopIteration  # tf.data takes this as the end of the dataset.
            position, first = self._waiting.popleft()
            runs = [first]
            longest = min(self.longest, _CHUNK_BYTES // max(first.ticket.size, 1))
            while self._waiting and len(runs) < longest:
                next_position, run = self._waiting[0]
                if next_position != position + len(runs) or not self._joins(first, run):
                    break
                runs.append(self._waiting.popleft()[1])
            return runs

    def _joins(self, first: Run, other: Run) -> bool:
        return (
            first.guard is None
            and min(first.rows, other.rows) >= self._replicas
            and all(
                a.shape[1:] == b.shape[1:] and not (a.transposed or b.transposed)
                for a, b in zip(first.ticket.cells, other.ticket.cells, strict=True)
            )
        )
