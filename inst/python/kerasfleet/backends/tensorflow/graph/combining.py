"""The arithmetic by which replicas make the update that one device would.

A backward pass starts from the loss's *weight*, and the gradients are then summed. The
weight is the replica's share of the rows for a loss that averages over them, and 1 for
a loss that sums. Where the graph does not show which, `step_reduction` decides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.collectives import Collectives, Group
from kerasfleet.backends.tensorflow.graph.queries import Locality, source_of
from kerasfleet.backends.tensorflow.rows.analysis import Analysis
from kerasfleet.backends.tensorflow.rows.joins import (
    COUNT,
    MEAN,
    ROWS,
    SAME,
    SUM,
    UNKNOWN,
    Join,
    Sizes,
)
from kerasfleet.patching import Depth


def scaled(tensor: Any, factor: Any) -> Any:
    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(tensor.values, factor), tensor.indices, tensor.dense_shape)
    return tensor * tf.cast(factor, tensor.dtype)


class Combiner:
    """`sums` says that the step is taken to sum over rows, and not to average."""

    def __init__(self, group: Group, batch: Sequence[Any], sums: bool) -> None:
        self.group = group
        self.sums = sums
        self.active = tf.cast(group.rows > 0, tf.float64)
        self.share = tf.cast(group.rows, tf.float64) / tf.cast(group.total, tf.float64)
        self.usual_join: Join = SUM if sums else MEAN
        self.collectives = Collectives(group)
        self.locality = Locality([group.rows, group.replica, *batch])
        self.known: list[tuple[Any, Join]] = [(self.active, SAME), (self.share, COUNT)]
        self.known += [(array, ROWS) for array in batch]
        self.guesses = Analysis(self.known, guesses=True)
        self.has_guessed = False  # whether `usual_join` has had to stand in for an unknown one
        self._weighted = Depth()

    def join_of(self, tensor: Any) -> Join:
        """The join that a tensor is taken to have."""
        join = self.guesses.join(tensor)
        if join is UNKNOWN or isinstance(join, Sizes):
            self.has_guessed = True
            return self.usual_join
        return join

    def weight_for(self, join: Join) -> Any:
        """The factor with which the replicas' values add up to one device's."""
        return self.share if join in (SAME, MEAN) else self.active

    def as_mean(self, value: Any, join: Join) -> Any:
        """The value whose weighted average over the replicas is one device's."""
        if join in (SAME, MEAN):
            return value
        return tf.math.divide_no_nan(scaled(value, self.active), tf.cast(self.share, value.dtype))

    def is_local(self, value: Any) -> bool:
        """Whether this is a tensor that may differ between replicas."""
        value = value.values if _is_sparse(value) else value
        return bool(tf.is_symbolic_tensor(value)) and self.locality.is_local(source_of(value))

    def backward(self, targets: Sequence[Any], differentiate: Callable[[Any], Any]) -> Any:
        """Runs a backward pass that starts from the weight, before float16 can overflow."""
        weights = [scaled(tf.ones_like(t), self.weight_for(self.join_of(t))) for t in targets]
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

    def complete_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Weights and sums those gradients that may still differ between replicas."""
        weight = self.weight_for(self.usual_join)
        local = [scaled(grad, weight) if self.is_local(grad) else None for grad in grads]
        summed = self.sum_gradients(local, variables)
        return [old if new is None else new for old, new in zip(grads, summed, strict=True)]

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
                return add(grads)
            totals = add([scaled(grad, weight) for grad in grads])
            return [scaled(total, tf.math.divide_no_nan(self.active, weight)) for total in totals]

        forward = tf.custom_gradient(lambda *parts: (add(parts), backward))
        totals = list(forward(*tensors))
        for total in totals:
            self.guesses.assume(total, SAME)
            self.locality.assume_shared(source_of(total))
        return totals


def _made_in_float16(grad: Any) -> bool:
    source = getattr(grad, "op", None)
    return source is not None and source.type == "Cast" and source.inputs[0].dtype == tf.float16


def _is_sparse(grad: Any) -> bool:
    return isinstance(grad, tf.IndexedSlices)
