"""Gives every replica the value that a tensor has on one device. Gradients flow back."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import Combiner, scaled
from kerasfleet.backends.tensorflow.rows.analysis import has_rows
from kerasfleet.backends.tensorflow.rows.joins import ROWS, SAME, Join
from kerasfleet.program.keras_private import TENSOR_TAGS

# Cross-entropies look behind these for the logits, which round better.
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


class Gatherer:
    def __init__(self, combiner: Combiner) -> None:
        self._combiner = combiner
        self._gathered: dict[Any, Any] = {}

    def forget(self) -> None:
        """Has tensors gathered anew, so that the tape that is now open records it."""
        self._gathered.clear()

    def whole(self, value: Any) -> Any:
        """What is the same on all replicas, or cannot be sent, comes back as it is."""
        combiner = self._combiner
        if not tf.is_symbolic_tensor(value) or not combiner.is_local(value):
            return value
        if not (value.dtype.is_numeric or value.dtype.is_bool):
            return value
        if value.ref() not in self._gathered:
            if value.op.type in _ACTIVATIONS:
                result = _ACTIVATIONS[value.op.type](self.whole(value.op.inputs[0]))
            elif has_rows(value):
                result = self._all_rows(value)
            else:
                result = self.total(value, combiner.join_of(value))
            for tag in TENSOR_TAGS:
                if getattr(value, tag, None) is not None:
                    setattr(result, tag, self.whole(getattr(value, tag)))
            self._gathered[value.ref()] = result
        return self._gathered[value.ref()]

    def total(self, value: Any, join: Join) -> Any:
        """For a tensor that is a sum or a mean over rows."""
        (total,) = self._combiner.sum([scaled(_sendable(value), self._combiner.weight_for(join))])
        return tf.cast(total if value.dtype.is_floating else tf.round(total), value.dtype)

    def own_rows(self, whole: Any) -> Any:
        """This replica's part of a result that has a value for each row of the whole batch."""
        group = self._combiner.group
        before = tf.reduce_sum(self._combiner.collectives.each(group.rows[None])[: group.replica])
        edges = tf.cast(tf.stack([before, before + group.rows]), tf.int64)
        edges = edges * tf.shape(whole, tf.int64)[0] // tf.cast(group.total, tf.int64)
        start, stop = tf.unstack(tf.where(group.rows > 0, edges, tf.constant([0, 1], tf.int64)))
        own = whole[start:stop]
        self._combiner.guesses.assume(own, ROWS)
        return own

    def _all_rows(self, tensor: Any) -> Any:
        """Each replica puts its rows in their place among zeros, and these are summed.

        Workers whose sequences differ in length get them padded to the longest.
        """
        combiner, group = self._combiner, self._combiner.group
        shape = tf.shape(tensor) * tf.minimum(group.rows, 1)
        own = tf.slice(_sendable(tensor), tf.zeros_like(shape), shape)
        shapes = combiner.collectives.each(shape)
        start = tf.concat([tf.reduce_sum(shapes[: group.replica, :1], 0), shape[1:] * 0], 0)
        full = tf.concat([tf.reduce_sum(shapes[:, :1], 0), tf.reduce_max(shapes[:, 1:], 0)], 0)
        (total,) = combiner.sum([tf.pad(own, tf.stack([start, full - start - shape], 1))])
        result = tf.cast(tf.ensure_shape(total, tensor.shape), tensor.dtype)
        combiner.guesses.assume(result, SAME)
        return result


def _sendable(tensor: Any) -> Any:
    """In a type that every collective takes, and that holds its values exactly."""
    wide = tensor.dtype.size > (4 if tensor.dtype.is_floating else 2)
    return tf.cast(tensor, tf.float64 if wide else tf.float32)
