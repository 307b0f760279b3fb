"""What was worked out for one batch of arrays, kept for later ones of the same shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.batch import Batch
from kerasfleet.batches.checks import ValueCheck
from kerasfleet.batches.leaves import kind_of
from kerasfleet.batches.matching import Leaf, Parts
from kerasfleet.batches.origins import origin_of
from kerasfleet.r_protocol.errors import BatchError


@dataclass(frozen=True)
class Template:
    """A template holds no array, since an array may be R's memory."""

    outline: object  # the names, nesting, shapes and types of the parts
    places: tuple[int, ...]  # of each of the batch's arrays, among those in the parts
    shapes: tuple[tuple[int, ...], ...]
    checks: tuple[ValueCheck, ...]
    batch: Batch

    @classmethod
    def of(
        cls, parts: Parts, leaves: Sequence[Leaf], checks: Sequence[ValueCheck], batch: Batch
    ) -> Template | None:
        """None unless each leaf is one of the parts' arrays, just as it came."""
        found: list[Array] = []
        outline = _outline_of(parts, found)
        places = {id(array): place for place, array in enumerate(found)}
        if len(places) < len(found) or any(id(leaf.array) not in places for leaf in leaves):
            return None
        order = tuple(places[id(leaf.array)] for leaf in leaves)
        return cls(outline, order, tuple(batch.shapes), tuple(checks), replace(batch, arrays=()))

    def fill(self, parts: Parts) -> Batch | None:
        """None unless `parts` differ only in their values, and those pass the checks."""
        found: list[Array] = []
        if _outline_of(parts, found) != self.outline:
            return None
        like, arrays = self.batch, []
        try:
            for place, shape, check in zip(self.places, self.shapes, self.checks, strict=True):
                check.run(found[place])
                arrays.append(found[place].reshape(shape))
        except BatchError:
            return None
        return Batch(
            like.structure, tuple(arrays), like.types, like.doubt, like.fallback, 1, like.adaptation
        )


def _outline_of(parts: Parts, found: list[Array]) -> object:
    return parts.bare, parts.unused, _outline(parts.values, found)


def _outline(value: Any, found: list[Array]) -> object:
    """Adds the arrays in `value` to `found`. What is no list or array equals nothing else."""
    if type(value) is np.ndarray:
        found.append(value)
        return value.shape, value.dtype
    if type(value) is list:
        return [_outline(item, found) for item in value]
    if type(value) is dict and ".kind" not in value:
        return tuple((name, _outline(item, found)) for name, item in value.items())
    if kind_of(value) == "python" and type(value["value"]) is np.ndarray:
        return origin_of(value), _outline(value["value"], found)
    if kind_of(value) == "named" and type(value["value"]) is np.ndarray:
        names = value["names"] if value["value"].ndim > 1 else None  # A vector's name its rows.
        return names, _outline(value["value"], found)
    return None if value is None else object()
