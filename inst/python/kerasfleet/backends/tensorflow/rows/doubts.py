"""Why a step may not be split, in words that name the user's layer and the operation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.rows.joins import Unknown
from kerasfleet.program.backend import UnsplittableError

USE_JAX = "To use every device, use the JAX backend."
_USE_JAX_OR_VOUCH = (
    "To use every device, use the JAX backend. Or, if the step does treat each row alone, say how "
    'it combines rows: `fleet_control(step_reduction = "mean")` or `"sum"`.'
)


@dataclass(frozen=True)
class _Part:
    """Code that has made the operations of a graph from number `first` to before `last`."""

    name: str
    graph: Any
    first: int
    last: int


class Doubts:
    """A doubt is a missing proof, which the user's word can replace, or else a known difference."""

    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._doubts: list[tuple[Unknown, str | None]] = []

    def __bool__(self) -> bool:
        return bool(self._doubts)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Blames `name` for the operations that are made meanwhile, outside any inner part."""
        graph = tf.compat.v1.get_default_graph()
        first = graph.version
        try:
            yield
        finally:
            self._parts.append(_Part(name, graph, first, graph.version))

    def add_unproven(self, where: Unknown) -> None:
        self._doubts.append((where, None))

    def add_difference(self, where: Unknown, deed: str) -> None:
        """`deed` completes a sentence about the part that has the operation."""
        self._doubts.append((where, deed))

    def rule_out(self, has_word: bool) -> bool:
        """Whether the step is sure not to be split as it is now being traced."""
        return any(deed is not None or not has_word for _, deed in self._doubts)

    def first(self, has_word: bool) -> UnsplittableError | None:
        for where, deed in self._doubts:
            if deed is not None:
                return UnsplittableError(f"{self._blamed(where)} {deed}{_naming(where)}", USE_JAX)
            if not has_word:
                text = f"{self._blamed(where)} is not proven to treat each row of a batch alone"
                return UnsplittableError(text + _naming(where), _USE_JAX_OR_VOUCH)
        return None

    def _blamed(self, where: Unknown) -> str:
        for op in reversed(where.path):
            number = op.graph.get_operations().index(op)
            for part in self._parts:  # An inner part has ended before the one around it.
                if part.graph is op.graph and part.first <= number < part.last:
                    return part.name
        return "The step"


def _naming(where: Unknown) -> str:
    taken = f", which takes a `{where.reduction.type}` over rows" if where.reduction else ""
    return f", at its operation `{where.path[-1].type}`{taken}."
