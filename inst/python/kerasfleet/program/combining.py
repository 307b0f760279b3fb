"""The arithmetic by which replicas make the update that one device would.

One convention carries it all. The loss of the whole batch is the sum, over the
replicas, of `weight` times the replica's own loss. The weight is the replica's
share of the rows, or 1 in a step that sums over rows. Gradients are weighted so
and summed, and any loss that is reduced in another way is rescaled to comply.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.program.collectives import Collectives, Group
from kerasfleet.program.graphs import Locality, source_of
from kerasfleet.program.patching import Depth


def scaled(tensor: Any, factor: Any) -> Any:
    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(tensor.values, factor), tensor.indices, tensor.dense_shape)
    return tensor * tf.cast(factor, tensor.dtype)


def _same_rank(left: Any, right: Any) -> tuple[Any, Any]:
    if len(left.shape) == len(right.shape) + 1:
        return left, right[..., None]
    return (left[..., None], right) if len(right.shape) == len(left.shape) + 1 else (left, right)


class Combiner:
    def __init__(self, group: Group, batch: Sequence[Any], sums: bool) -> None:
        self.sums = sums
        self.active = tf.cast(group.rows > 0, tf.float64)
        self.share = tf.cast(group.rows, tf.float64) / tf.cast(group.total, tf.float64)
        self.weight = self.active if sums else self.share
        self.collectives = Collectives(group)
        self.locality = Locality([group.rows, group.replica, *batch])
        self._weighted = Depth()

    def backward(self, target: Any, differentiate: Callable[[Any], Any]) -> Any:
        """Runs a backward pass that starts from the weight, before float16 can overflow."""
        weights = [scaled(tf.ones_like(t), self.weight) for t in tf.nest.flatten(target)]
        with self._weighted:
            return differentiate(weights)

    def sum_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Sums gradients that are weighted already."""
        result = list(grads)
        dense = [i for i, g in enumerate(grads) if g is not None and not _is_sparse(g)]
        shaped = [tf.ensure_shape(grads[i], variables[i].shape) for i in dense]
        for i, total in zip(dense, self._sum(shaped) if dense else [], strict=True):
            # One device would have added in float16. It must overflow here too, or
            # loss scaling would skip other steps than it does there.
            halved = _made_in_float16(grads[i])
            result[i] = tf.cast(tf.cast(total, tf.float16), total.dtype) if halved else total
        for i, grad in enumerate(grads):
            if _is_sparse(grad):
                result[i] = self.collectives.gather(grad, variables[i].shape)
        return result

    def complete_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Weights and sums those gradients that may still differ between replicas."""
        local = [scaled(grad, self.weight) if self._is_local(grad) else None for grad in grads]
        summed = self.sum_gradients(local, variables)
        return [old if new is None else new for old, new in zip(grads, summed, strict=True)]

    def rescale_loss(self, value: Any, part: Any) -> Any:
        """Makes a replica's loss comply, given the `part` of it that is in the whole loss."""
        return value if part is self.weight else scaled(value, self._over_weight(part))

    def rescale_gradient(self, value: Any) -> Any:
        """For a loss that is not reduced: it keeps its values, and its gradient sums them."""
        factor = self._over_weight(self.active)
        return tf.custom_gradient(lambda v: (tf.identity(v), lambda g: scaled(g, factor)))(value)

    def part_by_weights(self, mask: Any, sample_weight: Any) -> Any:
        """The part of a loss that is divided by the sum of its mask times its weights."""
        factors = [tf.cast(f, tf.float64) for f in (mask, sample_weight) if f is not None]
        divisor = tf.multiply(*_same_rank(*factors)) if len(factors) == 2 else factors[0]
        own = tf.stop_gradient(tf.reduce_sum(divisor)) * self.active
        return tf.math.divide_no_nan(own, self.collectives.sum(own[None])[0])

    def moments(self, inputs: Any, axes: Sequence[int], keepdims: bool, mask: Any) -> Any:
        """The mean and variance over the rows of all replicas."""
        counted = tf.ones_like(inputs)
        if mask is not None:
            counted *= tf.cast(mask[..., None], inputs.dtype)
        counted = tf.stop_gradient(scaled(counted, self.active))
        shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)]

        def local_sum(values: Any) -> Any:
            return tf.reshape(tf.reduce_sum(values, axes), shape)

        total, count = self._sum([local_sum(inputs * counted), local_sum(counted)])
        mean = tf.math.divide_no_nan(total, count)
        (spread,) = self._sum([local_sum(tf.square(inputs - tf.stop_gradient(mean)) * counted)])
        variance = tf.math.divide_no_nan(spread, count)
        return (
            (mean, variance) if keepdims else (tf.squeeze(mean, axes), tf.squeeze(variance, axes))
        )

    def _sum(self, tensors: Sequence[Any]) -> list[Any]:
        """Sums over the replicas, differentiably."""

        def backward(*grads: Any) -> list[Any]:
            grads = tuple(
                tf.zeros_like(t) if g is None else tf.reshape(g, t.shape)
                for g, t in zip(grads, tensors, strict=True)
            )
            if self._weighted:
                return self.collectives.sum_all(grads)
            totals = self.collectives.sum_all([scaled(grad, self.weight) for grad in grads])
            return [scaled(total, self._over_weight(self.active)) for total in totals]

        forward = tf.custom_gradient(lambda *xs: (self.collectives.sum_all(xs), backward))
        return list(forward(*tensors))

    def _over_weight(self, value: Any) -> Any:
        return tf.math.divide_no_nan(value, self.weight)

    def _is_local(self, grad: Any) -> bool:
        if grad is None:
            return False
        values = grad.values if _is_sparse(grad) else tf.convert_to_tensor(grad)
        return self.locality.is_local(source_of(values))


def _made_in_float16(grad: Any) -> bool:
    source = getattr(grad, "op", None)
    return source is not None and source.type == "Cast" and source.inputs[0].dtype == tf.float16


def _is_sparse(grad: Any) -> bool:
    return isinstance(grad, tf.IndexedSlices)
