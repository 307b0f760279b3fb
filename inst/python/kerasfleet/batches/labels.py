"""Refuses a label that the model has no output for. Most kernels pass over one in silence."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kerasfleet.batches.batch import Batch
from kerasfleet.batches.checks import values_of
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.r_protocol.errors import BatchError


@dataclass(frozen=True)
class Labels:
    """The batch's array at `index` has numbers from 0 to before `classes`, or else `ignored`.

    `weights` is the index of their sample weights, if they have any.
    """

    index: int
    classes: int
    ignored: int | None
    weights: int | None


@dataclass(frozen=True)
class BadLabel:
    row: int  # from 0, over all the batches of a bundle
    value: float
    labels: Labels
    lowest: float  # of the array that it is in

    def error(self, rows: int) -> BatchError:
        """`rows` are those of one batch."""
        classes = self.labels.classes
        if classes == 1:
            fix = "Give the last layer a unit for each class, or use a binary cross-entropy."
        elif self.value == classes and self.lowest >= 1:
            fix = "The labels seem to count from 1. Subtract 1, as in `as.integer(y) - 1L`."
        elif self.value < 0:
            fix = "If it marks a missing label, give it as the loss's `ignore_class`."
        else:
            fix = (
                "If the labels count from 1, subtract 1, as in `as.integer(y) - 1L`. Otherwise "
                "give the last layer one unit for each class."
            )
        return BatchError(
            f"Row {self.row % rows + 1} of `y` has the label {self.value:g}, but Keras numbers the "
            f"model's classes from 0 to {classes - 1}.",
            fix,
        )


def first_bad_label(batch: Batch, all_labels: Iterable[Labels]) -> BadLabel | None:
    found = filter(None, (_first_in(batch, labels) for labels in all_labels))
    return min(found, key=lambda bad: bad.row, default=None)


def _first_in(batch: Batch, labels: Labels) -> BadLabel | None:
    array = batch.arrays[labels.index]
    y = array.dense(slice(None)) if isinstance(array, SparseRows) else values_of(np.asarray(array))
    # The loss drops a label's fraction.
    if y.dtype.kind not in "fiu" or not y.size or (y.min() > -1 and y.max() < labels.classes):
        return None
    is_bad = (y <= -1) | (y >= labels.classes)
    if labels.ignored is not None:
        is_bad &= y != labels.ignored
    if labels.weights is not None and labels.weights < len(batch.arrays):
        # A label of no weight changes nothing, and often stands for padding.
        counts = np.asarray(batch.arrays[labels.weights]) != 0
        is_each = counts.size == y.size
        counts = counts.reshape(len(y), -1)
        is_bad = is_bad.reshape(len(y), -1) & (counts if is_each else counts.any(1, keepdims=True))
    if not is_bad.any():
        return None
    row, place = np.argwhere(is_bad.reshape(len(y), -1))[0]
    return BadLabel(int(row), float(y.reshape(len(y), -1)[row, place]), labels, float(y.min()))
