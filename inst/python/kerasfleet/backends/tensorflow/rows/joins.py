"""A tensor's *join*: how the replicas' values combine into the value on one device.

A replica that has no rows in a step runs a spare one. It is left out of every join but `SAME`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any


class Total(enum.Enum):
    """The joins of tensors that have no axis of rows."""

    SAME = "every replica has one device's value"
    MEAN = "the average of the replicas' values, weighted by their rows"
    SUM = "the sum of the replicas' values"
    EMPTY = "a list of tensors to which nothing has been written"


@dataclass(frozen=True)
class Count:
    """A sum in which each replica's part is proportional to its rows.

    `each` is the part for one row, if that is a known whole number. The length of an axis of rows
    is such a sum. That axis may consist of several `stacked` batches of equal length, as where a
    GAN puts its forged rows behind the real ones.
    """

    each: int | None = None
    stacked: int = 1


@dataclass(frozen=True)
class Rows:
    """The replicas' values, laid end to end along `axis`, in each of its stacked batches."""

    axis: int
    count: Count = Count(1)

    def at(self, axis: int) -> Rows:
        return Rows(axis, self.count)


@dataclass(frozen=True)
class Shifted:
    """`rows`, to each of which the replica's part of a `MEAN` has been added.

    The values are not one device's, but their sum or mean over the rows is.
    """

    rows: Rows


@dataclass(frozen=True)
class Sizes:
    """A shape. An entry is the `SAME` where `counts` has None."""

    counts: tuple[Count | None, ...]


@dataclass(frozen=True)
class Items:
    """A list of tensors, each of which has these `rows`."""

    rows: Rows


@dataclass(frozen=True)
class Unknown:
    """No way to combine the values is known.

    `path` ends with the operation at which the rules gave out, after the loops and branches that
    hold it. If that operation takes a total over rows, `reduction` has made the total.
    """

    path: tuple[Any, ...] = field(default=(), compare=False)
    reduction: Any = field(default=None, compare=False)


Join = Total | Count | Rows | Shifted | Sizes | Items | Unknown

SAME, MEAN, SUM, EMPTY = Total.SAME, Total.MEAN, Total.SUM, Total.EMPTY
ROWS, UNKNOWN = Rows(0), Unknown()


def is_sum(join: Join) -> bool:
    return join is SUM or isinstance(join, Count)


def is_total(join: Join) -> bool:
    """Whether the replicas' values, each with a weight, add up to one device's."""
    return join in (SAME, MEAN) or is_sum(join)


def is_batch(join: Join) -> bool:
    """Whether the replicas' values need only be laid end to end along the first axis."""
    return isinstance(join, Rows) and join.axis == 0 and join.count.stacked == 1


def either(first: Join, second: Join) -> Join:
    """The join of a tensor that has one of these two, and the same one on all replicas."""
    for one, other in ((first, second), (second, first)):
        if isinstance(one, Unknown):
            return one
        if one is EMPTY and (other is SAME or isinstance(other, Items)):
            return other
    if first == second:
        return first
    if isinstance(first, Items) and isinstance(second, Items):
        rows = either(first.rows, second.rows)
        return Items(rows) if isinstance(rows, Rows) else rows
    if isinstance(first, Rows) and isinstance(second, Rows):
        alike = (first.axis, first.count.stacked) == (second.axis, second.count.stacked)
        return Rows(first.axis, Count(None, first.count.stacked)) if alike else UNKNOWN
    if {first, second} == {SAME, MEAN}:
        return MEAN
    return SUM if is_sum(first) and is_sum(second) else UNKNOWN
