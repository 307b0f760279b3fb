"""Gives every replica the value that a tensor has on one device. Gradients flow back."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.rows.joins import SAME, Rows
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.program.keras_private import TENSOR_TAGS

# Cross-entropies look behind these for the logits, which round better.
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


class Gatherer:
    def __init__(self, splitting: Splitting) -> None:
        self._splitting = splitting
        self._gathered: dict[Any, Any] = {}

    def forget(self) -> None:
        """Has tensors gathered anew, so that the tape that is now open records it."""
        self._gathered.clear()

    def call_on_whole_batch(self, function: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tf.nest.map_structure(self.whole, (args, kwargs))
        with self._splitting.on_whole_batch:
            return function(*args, **kwargs)

    def whole(self, value: Any) -> Any:
        """A value that all replicas share, or that cannot be sent, is returned unchanged."""
        if not tf.is_symbolic_tensor(value) or not self._splitting.is_local(value):
            return value
        if not (value.dtype.is_numeric or value.dtype.is_bool):
            return value
        if value.ref() not in self._gathered:
            if value.op.type in _ACTIVATIONS:
                result = _ACTIVATIONS[value.op.type](self.whole(value.op.inputs[0]))
            elif isinstance(join := self._splitting.join_of(value), Rows):
                result = self._all_rows(value, join)
            else:
                result = self.total(value)
            for tag in TENSOR_TAGS:
                if getattr(value, tag, None) is not None:
                    setattr(result, tag, self.whole(getattr(value, tag)))
            self._gathered[value.ref()] = result
        return self._gathered[value.ref()]

    def total(self, value: Any) -> Any:
        """For a tensor that is a sum or a mean over rows."""
        sendable = self._splitting.assume(_sendable(value), self._splitting.join_of(value))
        (total,) = self._splitting.totals([sendable])
        return tf.cast(total if value.dtype.is_floating else tf.round(total), value.dtype)

    def _all_rows(self, tensor: Any, rows: Rows) -> Any:
        parts = _sendable(tensor)
        parts = (
            tf.split(parts, rows.count.stacked, rows.axis) if rows.count.stacked > 1 else [parts]
        )
        whole = tf.concat([self._end_to_end(part, rows.axis) for part in parts], rows.axis)
        result = tf.cast(tf.ensure_shape(whole, tensor.shape), tensor.dtype)
        return self._splitting.assume(result, SAME)

    def _end_to_end(self, tensor: Any, axis: int) -> Any:
        """Each replica puts its rows in their place among zeros, and these are summed.

        Workers whose sequences differ in length get them padded to the longest.
        """
        combiner = self._splitting.combiner
        shape = tf.shape(tensor) * tf.minimum(combiner.group.rows, 1)
        own = tf.slice(tensor, tf.zeros_like(shape), shape)
        shapes, is_of_rows = combiner.collectives.each(shape), tf.range(tf.size(shape)) == axis
        start = tf.where(is_of_rows, tf.reduce_sum(shapes[: combiner.group.replica], 0), 0)
        full = tf.where(is_of_rows, tf.reduce_sum(shapes, 0), tf.reduce_max(shapes, 0))
        return combiner.sum([tf.pad(own, tf.stack([start, full - start - shape], 1))])[0]


def _sendable(tensor: Any) -> Any:
    """In a type that every collective takes, and that holds its values exactly."""
    wide = tensor.dtype.size > (4 if tensor.dtype.is_floating else 2)
    return tf.cast(tensor, tf.float64 if wide else tf.float32)
