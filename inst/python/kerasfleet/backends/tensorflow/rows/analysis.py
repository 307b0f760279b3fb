"""Works out the join of any tensor of a traced graph, from the rules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from kerasfleet.backends.tensorflow.rows.constants import NotConstantError
from kerasfleet.backends.tensorflow.rows.joins import COUNT, ROWS, SAME, UNKNOWN, Join, Sizes
from kerasfleet.backends.tensorflow.rows.rules import RULES


def has_rows(tensor: Any) -> bool:
    """Whether a tensor looks like a batch: the length of its first axis is open."""
    rank = tensor.shape.rank
    return bool(rank is None or (rank > 0 and tensor.shape[0] is None))


class Analysis:
    """Starts from the `known` joins. Inputs of the graph that are not among them are the same.

    What it finds is proven, unless it `guesses`. Then whatever looks like a batch is
    taken for one wherever the rules have no answer.
    """

    def __init__(self, known: Iterable[tuple[Any, Join]], guesses: bool = False) -> None:
        self._joins = {tensor.ref(): join for tensor, join in known}
        self._guesses = guesses

    def assume(self, tensor: Any, join: Join) -> None:
        self._joins[tensor.ref()] = join

    def join(self, tensor: Any) -> Join:
        stack = [tensor]  # Graphs are deeper than Python's stack.
        while stack:
            current = stack.pop()
            if current.ref() in self._joins:
                continue
            sources = _sources(current)
            if missing := [source for source in sources if source.ref() not in self._joins]:
                stack += [current, *missing]
                continue
            join = _infer(current, [self._joins[source.ref()] for source in sources])
            guessed = self._guesses and join is UNKNOWN and has_rows(current)
            self.assume(current, ROWS if guessed else join)
        return self._joins[tensor.ref()]


def _is_inner_input(tensor: Any) -> bool:
    """Whether this is an input of a branch or a loop's body, and not of the step."""
    return bool(tensor.op.type == "Placeholder" and tensor.graph.outer_graph.building_function)


def _sources(tensor: Any) -> list[Any]:
    if _is_inner_input(tensor):
        outside = (outer for outer, inner in tensor.graph.captures if inner is tensor)
        return [outer for outer in outside if hasattr(outer, "op")]
    return [] if tensor.op.type.startswith("Collective") else list(tensor.op.inputs)


def _infer(tensor: Any, joins: list[Join]) -> Join:
    op = tensor.op
    if _is_inner_input(tensor):
        return joins[0] if joins else UNKNOWN
    if all(join is SAME for join in joins):
        return SAME
    ranks_known = all(t.shape.rank is not None for t in (*op.inputs, tensor))
    if op.type not in RULES or UNKNOWN in joins or not ranks_known:
        return UNKNOWN
    if op.type == "Unpack" and isinstance(joins[0], Sizes):  # Its results have unlike joins.
        return COUNT if joins[0].counts[tensor.value_index] else SAME
    with contextlib.suppress(NotConstantError):
        return RULES[op.type](op, joins)
    return UNKNOWN
