"""A tensor's *join*: how the replicas' values combine into the value on one device."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Total(enum.Enum):
    """The joins of tensors that have no axis of rows."""

    SAME = "every replica has one device's value"
    MEAN = "the average of the replicas' values, weighted by their rows"
    SUM = "the sum of the replicas' values"
    COUNT = "a sum, in which each replica's part is proportional to its rows"
    UNKNOWN = "no way to combine them is known"


@dataclass(frozen=True)
class Rows:
    """The replicas' values, laid end to end along `axis`."""

    axis: int


@dataclass(frozen=True)
class Sizes:
    """A shape. Each entry is a `COUNT` where `counts` is true, and the `SAME` elsewhere."""

    counts: tuple[bool, ...]


Join = Total | Rows | Sizes

SAME, MEAN, SUM, COUNT, UNKNOWN = Total.SAME, Total.MEAN, Total.SUM, Total.COUNT, Total.UNKNOWN
ROWS = Rows(0)


def implies(join: Join, wanted: Join) -> bool:
    """Whether a tensor that has `join` can also be combined as `wanted` says."""
    return join is not UNKNOWN and (join == wanted or (join, wanted) in _WIDER)


_WIDER = {(SAME, MEAN), (COUNT, SUM)}
