"""Reads many small batches of a dataset in one call, at half the cost of a call for each."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerasfleet.arrays import bundles
from kerasfleet.batches.origins import map_leaves, marked_as_tensor


def can_read_in_bulk(element_spec: Any) -> bool:
    """TensorFlow's queue pads arrays of up to four axes."""
    specs = tf.nest.flatten(element_spec)
    return all(isinstance(its, tf.TensorSpec) and its.shape.rank in range(1, 5) for its in specs)


class BulkReader:
    """The batches wait in a queue of TensorFlow's, where an error after them does not lose them."""

    def __init__(self, element_spec: Any) -> None:
        self._structure, specs = element_spec, tf.nest.flatten(element_spec)
        # The queue pads each array to the largest, so the last part of an entry has the shapes.
        dtypes, shapes = [spec.dtype for spec in specs], [spec.shape for spec in specs]
        axes = sum(shape.rank for shape in shapes)
        with tf.device("CPU"):
            self._queue = tf.queue.PaddingFIFOQueue(-1, [*dtypes, tf.int32], [*shapes, [axes]])
        self._fill = tf.function(self._enqueue, autograph=False)

    def read(self, iterator: Any, most: int) -> Iterator[Any]:
        """Yields up to `most` marked batches, and then None if the dataset has ended."""
        error: Any = None
        with tf.device("CPU"):
            deadline = tf.constant(time.time() + bundles.DRAWING_SECONDS, tf.float64)
            try:
                self._fill(iterator, tf.constant(most), deadline)
            except tf.errors.OpError as raised:
                error = raised
            count = int(self._queue.size())
        # The last batch may be large, and the others are not to be padded to its size.
        for part in filter(None, (count - 1, 1) if count else ()):
            yield from self._dequeue(part)
        if isinstance(error, tf.errors.OutOfRangeError):
            yield None
        elif error is not None:
            raise error

    def _enqueue(self, iterator: Any, most: Any, deadline: Any) -> None:
        def body(_: Any, count: Any, largest: list[Any]) -> tuple[Any, Any, list[Any]]:
            arrays = tf.nest.flatten(iterator.get_next())
            shapes = list(map(tf.shape, arrays))
            self._queue.enqueue([*arrays, tf.concat(shapes, 0)])
            largest = list(map(tf.maximum, largest, shapes))
            is_small = tf.add_n(list(map(tf.reduce_prod, largest))) < bundles.SMALL_BATCH
            return (count + 1 < most) & is_small & (tf.timestamp() < deadline), count + 1, largest

        none = [tf.zeros(spec.shape.rank, tf.int32) for spec in tf.nest.flatten(self._structure)]
        tf.while_loop(lambda goes_on, *_: goes_on, body, (True, 0, none), parallel_iterations=1)

    def _dequeue(self, count: int) -> Iterator[Any]:
        with tf.device("CPU"):
            *stacks, all_sizes = (part.numpy() for part in self._queue.dequeue_many(count))
        places = tf.nest.pack_sequence_as(self._structure, range(len(stacks)))
        for number, sizes in enumerate(map(iter, all_sizes.tolist())):
            cuts = [tuple(slice(next(sizes)) for _ in stack.shape[1:]) for stack in stacks]
            pairs = zip(stacks, cuts, strict=True)
            arrays = [marked_as_tensor(stack[number][cut]) for stack, cut in pairs]
            yield map_leaves(arrays.__getitem__, places)
