"""The arithmetic by which replicas make the update that one device would.

A backward pass starts from the loss's *weight*, and the gradients are then summed. The
weight is the replica's share of the rows for a loss that averages over them, and 1 for
a loss that sums.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.collectives import Collectives, Group
from kerasfleet.backends.tensorflow.rows.joins import MEAN, SAME, SUM, Join
from kerasfleet.system.patching import Depth


def scaled(tensor: Any, factor: Any) -> Any:
    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(tensor.values, factor), tensor.indices, tensor.dense_shape)
    return tensor * tf.cast(factor, tensor.dtype)


class Combiner:
    """`sums` says that the step is taken to sum over rows, and not to average."""

    def __init__(self, group: Group, sums: bool) -> None:
        self.group = group
        self.sums = sums
        self.active = tf.cast(group.rows > 0, tf.float64)
        self.share = tf.cast(group.rows, tf.float64) / tf.cast(group.total, tf.float64)
        self.usual_join: Join = SUM if sums else MEAN
        self.collectives = Collectives(group)
        self._weighted = Depth()

    def weight_for(self, join: Join) -> Any:
        """The factor with which the replicas' values add up to one device's."""
        return self.share if join in (SAME, MEAN) else self.active

    def sum_as_mean(self, value: Any) -> Any:
        """For the replica's part of a sum: the value whose weighted average is that sum."""
        return tf.math.divide_no_nan(scaled(value, self.active), tf.cast(self.share, value.dtype))

    def backward(
        self, targets: Sequence[Any], weights: Sequence[Any], differentiate: Callable[[Any], Any]
    ) -> Any:
        """Runs a backward pass that starts from the weights, before float16 can overflow."""
        weights = list(map(scaled, map(tf.ones_like, targets), weights))
        with self._weighted:
            return differentiate(weights)

    def sum_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Sums gradients that are weighted already."""
        result = list(grads)
        dense = [i for i, g in enumerate(grads) if g is not None and not _is_sparse(g)]
        shaped = [tf.ensure_shape(grads[i], variables[i].shape) for i in dense]
        for i, total in zip(dense, self.sum(shaped) if dense else [], strict=True):
            # One device would have added in float16. It must overflow here too, or
            # loss scaling would skip other steps than it does there.
            halved = _made_in_float16(grads[i])
            result[i] = tf.cast(tf.cast(total, tf.float16), total.dtype) if halved else total
        for i, grad in enumerate(grads):
            if _is_sparse(grad):
                result[i] = self.collectives.gather(grad, variables[i].shape)
        return result

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        """Sums over the replicas, differentiably."""
        weight = self.weight_for(self.usual_join)

        def add(parts: Sequence[Any]) -> list[Any]:
            if all(tensor.shape.is_fully_defined() for tensor in tensors):
                return self.collectives.sum_all(parts)
            return [self.collectives.sum_of_any_size(part) for part in parts]

        def backward(*grads: Any) -> list[Any]:
            grads = tuple(
                tf.zeros_like(t) if g is None else tf.reshape(g, tf.shape(t))
                for g, t in zip(grads, tensors, strict=True)
            )
            if self._weighted:
                return self.sum([scaled(grad, self.active) for grad in grads])
            totals = self.sum([scaled(grad, weight) for grad in grads])
            return [scaled(total, tf.math.divide_no_nan(self.active, weight)) for total in totals]

        forward = tf.custom_gradient(lambda *parts: (add(parts), backward))
        return list(forward(*tensors))


def _made_in_float16(grad: Any) -> bool:
    source = getattr(grad, "op", None)
    return source is not None and source.type == "Cast" and source.inputs[0].dtype == tf.float16


def _is_sparse(grad: Any) -> bool:
    return isinstance(grad, tf.IndexedSlices)
