"""Collects one output of a model inside the loop over a bundle's batches."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import tensorflow as tf

from kerasfleet.arrays.values import Array


class PackedRows(NamedTuple):
    """Pieces of any shape, one for each batch and replica, kept flat beside their shapes."""

    values: Any
    shapes: Any  # each begins with 1 if its piece counts, and with 0 for a spare row

    @classmethod
    def empty(cls, dtype: Any, pieces: Any) -> PackedRows:
        values, shapes = (
            tf.TensorArray(type_, pieces, infer_shape=False, element_shape=[None])
            for type_ in (dtype, tf.int32)
        )
        return cls(values, shapes)

    def with_piece(self, place: Any, piece: Any, counts: Any) -> PackedRows:
        shape = tf.concat([[tf.cast(counts, tf.int32)], tf.shape(piece)], 0)
        flat = tf.reshape(piece, [-1])
        return PackedRows(self.values.write(place, flat), self.shapes.write(place, shape))

    def tensors(self) -> list[Any]:
        return [self.values.concat(), self.shapes.stack()]


def unpack_rows(values: Any, shapes: Any) -> list[Array]:
    """The pieces that count, from what `tensors` gave. Neighbours with alike rows are joined."""
    flat, pieces, start = values.numpy(), [], 0
    for (counts, *of_row), group in itertools.groupby(
        shapes.numpy().tolist(), lambda shape: [shape[0], *shape[2:]]
    ):
        rows = sum(shape[1] for shape in group)
        stop = start + rows * math.prod(of_row)
        if counts:
            pieces.append(flat[start:stop].reshape(rows, *of_row))
        start = stop
    return pieces
