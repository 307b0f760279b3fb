"""Looks through a traced step for all that it does besides computing its results."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.rows.analysis import Analysis
from kerasfleet.backends.tensorflow.rows.gradients import keeps_rows_apart
from kerasfleet.backends.tensorflow.rows.joins import SAME, Join, Unknown
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.backends.tensorflow.variables import captured_variables, is_summed

Path = tuple[Any, ...]  # as in `Unknown`


class Effects:
    """Leaves a doubt for each write, draw or custom gradient that may not be one device's."""

    def __init__(self, splitting: Splitting, has_gradients: bool) -> None:
        self._splitting = splitting
        self._doubts = splitting.doubts
        self._checks_gradients = has_gradients and not splitting.has_word

    def examine(self) -> None:
        self._examine(self._splitting.graph, self._splitting.joins, SAME, ())

    def _examine(self, graph: Any, joins: Analysis, control: Join, outer: Path) -> None:
        """`control` is the join of what decides whether, and how often, the graph runs."""
        variables = captured_variables(graph)
        for op in graph.get_operations():
            if op in self._splitting.settled and (control is SAME or not _writes(op)):
                continue
            path = (*outer, op)
            used = [variables.get(t.ref()) for t in op.inputs if t.dtype == tf.resource]
            used = [variable for variable in used if variable is not None]
            if private.inner_graphs(op):
                if any(map(is_summed, used)) or _has_effects(op):
                    inside = joins.inside(op)
                    decisive = inside.control if control is SAME else control
                    for inner, analysis in inside.graphs:
                        self._examine(inner, analysis, decisive, path)
            elif any(map(is_summed, used)) and op.type != "Identity":
                self._doubts.add_unproven(Unknown(path))  # Each replica has only a part of it.
            elif _writes(op):
                self._examine_write(path, joins, control, used)
            elif queries.is_random(op.type) and not _is_same(op, joins):
                self._doubts.add_difference(Unknown(path), "draws noise that cannot be divided")
            elif self._has_unproven_gradient(op, joins):
                self._doubts.add_unproven(Unknown(path))

    def _examine_write(self, path: Path, joins: Analysis, control: Join, used: list[Any]) -> None:
        if control is SAME and _is_same(path[-1], joins):
            return
        name = f"`{used[0].name.removesuffix(':0')}`" if used else "a variable"
        deed = f"updates {name} from the rows of a batch, which no replica has all of"
        self._doubts.add_difference(Unknown(path), deed)

    def _has_unproven_gradient(self, op: Any, joins: Analysis) -> bool:
        is_custom = self._checks_gradients and private.custom_gradient_of(op)
        return bool(is_custom) and not keeps_rows_apart(op, joins)


def _is_same(op: Any, joins: Analysis) -> bool:
    return all(joins.join(tensor) is SAME for tensor in op.inputs)


def _writes(op: Any) -> bool:
    return any(queries.writes(op, t) for t in op.inputs if t.dtype == tf.resource)


def _has_effects(op: Any) -> bool:
    if graphs := private.inner_graphs(op):
        return any(_has_effects(inner) for graph in graphs for inner in graph.get_operations())
    return bool(_writes(op) or queries.is_random(op.type) or private.custom_gradient_of(op))
