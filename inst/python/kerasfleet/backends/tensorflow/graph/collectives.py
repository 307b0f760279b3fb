"""The collective operations that are traced into a step."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

_BUCKET = 1 << 20  # Gradients are packed into buffers of up to this many values.
_KEYS_PER_SITE = 64


@dataclass(frozen=True)
class Group:
    """The inputs through which a replica learns its place. All are int32 scalars."""

    rows: Any  # how many rows count on this replica; 0 if it only runs a spare row
    total: Any  # rows on all replicas
    start: Any  # rows on the replicas before this one; 0 for a spare row
    replica: Any
    size: Any
    key: Any


class Collectives:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._sites: list[str] = []
        self._previous: list[Any] = []

    @property
    def used(self) -> bool:
        return bool(self._sites)

    @property
    def plan(self) -> str:
        return hashlib.sha256(repr(self._sites).encode()).hexdigest()

    def sum(self, tensor: Any) -> Any:
        """The sum over all replicas of a tensor whose shape never changes."""
        return self._reduce(tensor, "Add")

    def sum_all(self, tensors: Sequence[Any]) -> list[Any]:
        """Sums each tensor over the replicas. Small ones are packed, to save collectives."""
        buckets: list[list[int]] = []
        filling: dict[Any, tuple[list[int], int]] = {}
        # The backward pass makes the last gradient first, so that one can leave first.
        for i in reversed(range(len(tensors))):
            size = tensors[i].shape.num_elements()
            bucket, used = filling.get(tensors[i].dtype, ([], _BUCKET))
            if used + size > _BUCKET or not bucket:
                bucket, used = [], 0
                buckets.append(bucket)
            bucket.append(i)
            filling[tensors[i].dtype] = bucket, used + size
        sums: dict[int, Any] = {}
        for bucket in buckets:
            flat = [tf.reshape(tensors[i], [-1]) for i in bucket]
            parts = tf.split(self.sum(tf.concat(flat, 0)), [part.shape[0] for part in flat])
            for i, part in zip(bucket, parts, strict=True):
                sums[i] = tf.reshape(part, tensors[i].shape)
        return [sums[i] for i in range(len(tensors))]

    def sum_of_any_size(self, tensor: Any) -> Any:
        """As `sum`, for a tensor whose shape changes from step to step, alike on all replicas."""
        flat = tf.reshape(tensor, [-1])
        size = tf.size(flat)
        power, padded_size = _round_up(tf.cast(size, tf.float64))
        total = self._reduce(tf.pad(flat, [[0, padded_size - size]]), "Add", power)
        return tf.ensure_shape(tf.reshape(total[:size], tf.shape(tensor)), tensor.shape)

    def each(self, vector: Any) -> Any:
        """Every replica's value of a short vector of whole numbers, one row for each."""
        place = tf.one_hot(self._group.replica, self._group.size, dtype=tf.float64)
        return tf.cast(self.sum(place[:, None] * tf.cast(vector, tf.float64)), tf.int32)

    def gather(self, slices: Any, shape: Any) -> Any:
        """The sparse gradients of all replicas, one after another, as one device has them."""
        count = tf.size(slices.indices) * tf.minimum(self._group.rows, 1)
        longest = self._reduce(tf.cast(tf.reshape(count, [1]), tf.float64), "Max")[0]
        power, padded_size = _round_up(longest)  # All must send as many entries.
        padding = [[0, padded_size - count]]
        filler = tf.fill([padded_size - count], tf.constant(-1, tf.int64))
        indices = tf.concat([tf.cast(slices.indices[:count], tf.int64), filler], 0)
        values = tf.pad(slices.values[:count], padding + [[0, 0]] * (len(shape) - 1))
        indices, values = (
            self._issue(tf.raw_ops.CollectiveGatherV2, part, f"gather {shape}", power)
            for part in (indices, values)
        )
        indices.set_shape([None])
        values.set_shape([None, *shape[1:]])
        real = tf.where(indices >= 0)[:, 0]
        return tf.IndexedSlices(
            tf.gather(values, real),
            tf.cast(tf.gather(indices, real), slices.indices.dtype),
            tf.constant(list(shape), slices.indices.dtype),
        )

    def _reduce(self, tensor: Any, merge: str, variant: Any = 0) -> Any:
        site = f"{merge} {tensor.shape}"
        op = tf.raw_ops.CollectiveReduceV2
        return self._issue(op, tensor, site, variant, merge_op=merge, final_op="Id")

    def _issue(self, op: Any, tensor: Any, site: str, variant: Any, **attributes: str) -> Any:
        if tensor.dtype == tf.bfloat16:  # No collective of a GPU takes it.
            wide = self._issue(op, tf.cast(tensor, tf.float32), site, variant, **attributes)
            return tf.cast(wide, tf.bfloat16)
        self._sites.append(f"{site} {tensor.dtype.name}")
        # Chained, so that all replicas take them in one order. Never given a
        # timeout, which would hold a sleeping thread for each call.
        with tf.control_dependencies(self._previous):
            result = op(
                input=tensor,
                group_size=self._group.size,
                group_key=self._group.key,
                instance_key=len(self._sites) * _KEYS_PER_SITE + variant,
                ordering_token=[],
                communication_hint="ring",  # The trainer replaces this.
                **attributes,
            )
        self._previous = [result]
        return result


def _round_up(size: Any) -> tuple[Any, Any]:
    """The least power of two that reaches `size`: its exponent, and its value.

    A collective's key serves one shape only. So a tensor whose size varies is padded
    to a power of two, and each power has its own key.
    """
    powers = tf.constant([2**n for n in range(31)], tf.float64)
    power = tf.reduce_sum(tf.cast(powers < size, tf.int32))
    return power, tf.cast(powers[power], tf.int32)
