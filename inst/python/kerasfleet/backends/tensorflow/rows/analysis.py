"""Works out the join of any tensor of a traced graph, from the rules."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.rows.constants import NoProofError
from kerasfleet.backends.tensorflow.rows.joins import (
    EMPTY,
    MEAN,
    SAME,
    SUM,
    UNKNOWN,
    Count,
    Join,
    Rows,
    Shifted,
    Unknown,
    either,
)
from kerasfleet.backends.tensorflow.rows.rules import RULES

Pairs = Iterable[tuple[Any, Join]]


def has_rows(tensor: Any) -> bool:
    """Whether a tensor looks like a batch: the length of its first axis is open."""
    rank = tensor.shape.rank
    return bool(rank is None or (rank > 0 and tensor.shape[0] is None))


@dataclass(frozen=True)
class Derivation:
    """A rule for a single tensor. `infer` may ask for the joins of `sources` at no cost."""

    sources: Sequence[Any]
    infer: Callable[[Analysis], Join]


@dataclass(frozen=True)
class Inside:
    """The graphs that an operation runs. `control` is the join of what decides on running them."""

    graphs: Sequence[tuple[Any, Analysis]]
    control: Join
    results: Sequence[Join]


class Analysis:
    """Inputs of the graph are the same on all replicas, unless another join is assumed.

    What it finds is proven, unless it `guesses`. Then whatever looks like a batch is
    taken for one wherever the rules have no answer.
    """

    def __init__(
        self,
        guesses: bool = False,
        given: dict[Any, Join | Derivation] | None = None,
        found: Sequence[MutableMapping[Any, Join]] = (),
    ) -> None:
        self._guesses = guesses
        self._given = {} if given is None else given
        self._found = ChainMap(*found)

    def assume(self, tensor: Any, join: Join | Derivation) -> Any:
        """For a new tensor. It holds for every analysis that is made from this one, too."""
        self._given[tensor.ref()] = join
        for found in self._found.maps:
            found.pop(tensor.ref(), None)
        return tensor

    def supposing(self, pairs: Pairs = (), guesses: bool | None = None) -> Analysis:
        """A new analysis that starts from this one's findings, and does not add to them."""
        guesses = self._guesses if guesses is None else guesses
        return Analysis(guesses, self._given, [_by_ref(pairs), *self._found.maps])

    def join(self, tensor: Any) -> Join:
        stack = [tensor]  # Graphs are deeper than Python's stack.
        while stack:
            current = stack.pop()
            if current.ref() in self._found:
                continue
            given = self._given.get(current.ref())
            sources = given.sources if isinstance(given, Derivation) else _sources(current)
            if given is not None and not isinstance(given, Derivation):
                self._found[current.ref()] = given
            elif missing := [source for source in sources if source.ref() not in self._found]:
                stack += [current, *missing]
            elif given is not None:
                self._note(current, given.infer(self), sources)
            else:
                self._infer(current, sources)
        return self._found[tensor.ref()]

    def explained(self, tensor: Any) -> Unknown:
        """Where to lay the blame for a tensor whose join is not the one that is needed."""
        join = self.join(tensor)
        if isinstance(join, Unknown) and join.path:
            return join
        return self._lost_at(tensor.op, self._known_inputs(tensor.op))

    def inside(self, op: Any) -> Inside:
        """For a loop, a choice between branches, or a call of a function."""
        graphs, joins = private.inner_graphs(op), [self.join(tensor) for tensor in op.inputs]
        if op.type in queries.LOOPS:
            return self._inside_loop(graphs[0], graphs[1], joins)
        control = joins.pop(0) if op.type in queries.CHOICES else SAME
        inner = [(graph, self._afresh(zip(graph.inputs, joins, strict=False))) for graph in graphs]
        results = [[analysis.join(t) for t in graph.outputs] for graph, analysis in inner]
        merged = results[0]
        for other in results[1:]:
            merged = list(map(either, merged, other))
        return Inside(inner, control, merged)

    def _inside_loop(self, condition: Any, body: Any, joins: list[Join]) -> Inside:
        """Widens the joins of the loop's variables until a turn leaves them as they are."""
        while True:
            turn = self._afresh(zip(body.inputs, joins, strict=False))
            wider = list(map(either, joins, map(turn.join, body.outputs)))
            if wider == joins:
                break
            joins = wider
        test = self._afresh(zip(condition.inputs, joins, strict=False))
        return Inside([(condition, test), (body, turn)], test.join(condition.outputs[0]), joins)

    def _afresh(self, pairs: Pairs) -> Analysis:
        return Analysis(self._guesses, self._given, [_by_ref(pairs)])

    def _infer(self, tensor: Any, sources: Sequence[Any]) -> None:
        op, joins = tensor.op, [self._found[source.ref()] for source in sources]
        if _is_inner_input(tensor):
            captured = any(inner is tensor for _, inner in tensor.graph.captures)
            self._note(tensor, joins[0] if joins else SAME if captured else UNKNOWN, sources)
        elif op.type == "IdentityN":
            self._note(tensor, joins[0], sources)
        elif private.inner_graphs(op):
            self._infer_results(op)
        else:
            results = _by_rule(op, joins)
            results = results if isinstance(results, list) else [results] * len(op.outputs)
            self._note(
                tensor, [*results, *[UNKNOWN] * len(op.outputs)][tensor.value_index], sources
            )

    def _infer_results(self, op: Any) -> None:
        inside = self.inside(op)
        results = [*inside.results, *[UNKNOWN] * len(op.outputs)]
        for tensor, join in zip(op.outputs, results, strict=False):
            if inside.control is not SAME:
                join = inside.control if isinstance(inside.control, Unknown) else UNKNOWN
            if isinstance(join, Unknown) and join.path and join.path[0].graph is not op.graph:
                join = Unknown((op, *join.path), join.reduction)
            if tensor.ref() not in self._found and tensor.ref() not in self._given:
                self._note(tensor, join, ())

    def _note(self, tensor: Any, join: Join, sources: Sequence[Any]) -> None:
        if isinstance(join, Rows) and not _is_open(tensor, join.axis):
            join = UNKNOWN  # The graph counts on a fixed number of rows.
        if isinstance(join, Unknown) and self._guesses and has_rows(tensor):
            join = Rows(0, Count())
        elif isinstance(join, Unknown) and not join.path:
            join = self._lost_at(tensor.op, sources)
        self._found[tensor.ref()] = join

    def _lost_at(self, op: Any, sources: Sequence[Any]) -> Unknown:
        """The rules have no answer for `op`. This finds the first place at which that was so."""
        joins = [self._found[source.ref()] for source in sources]
        for source, join in zip(sources, joins, strict=True):
            if isinstance(join, Unknown) and join.path:
                return join
            if isinstance(join, Shifted):
                return self._lost_at(source.op, self._known_inputs(source.op))
        return Unknown((op,), self._reduction_behind(sources))

    def _reduction_behind(self, tensors: Sequence[Any]) -> Any:
        """The operation that has made one of these a total over rows, or None."""
        while total := [t for t in tensors if self._found[t.ref()] in (MEAN, SUM)]:
            tensors = self._known_inputs(total[0].op)
            if any(isinstance(self._found[t.ref()], Rows) for t in tensors):
                return total[0].op
        return None

    def _known_inputs(self, op: Any) -> list[Any]:
        return [tensor for tensor in op.inputs if tensor.ref() in self._found]


def _by_ref(pairs: Pairs) -> dict[Any, Join]:
    return {tensor.ref(): join for tensor, join in pairs}


def _is_open(tensor: Any, axis: int) -> bool:
    return bool(tensor.shape.rank is None or tensor.shape[axis] is None)


def _is_inner_input(tensor: Any) -> bool:
    """Whether this is an input of a branch or a loop's body, and not of the step."""
    return bool(tensor.op.type == "Placeholder" and tensor.graph.outer_graph.building_function)


def _sources(tensor: Any) -> list[Any]:
    if _is_inner_input(tensor):
        outside = (outer for outer, inner in tensor.graph.captures if inner is tensor)
        return [outer for outer in outside if hasattr(outer, "op")]
    op = tensor.op
    return [op.inputs[tensor.value_index]] if op.type == "IdentityN" else list(op.inputs)


def _by_rule(op: Any, joins: list[Join]) -> Join | list[Join]:
    if op.type.startswith("Collective") or queries.has_hidden_state(op):
        return UNKNOWN
    if all(join in (SAME, EMPTY) for join in joins):
        stays_empty = op.type == "Identity" and joins[0] is EMPTY
        return EMPTY if stays_empty or op.type == "TensorListReserve" else SAME
    ranks_known = all(tensor.shape.rank is not None for tensor in op.inputs)
    if op.type in RULES and UNKNOWN not in joins and ranks_known:
        with contextlib.suppress(NoProofError):
            return RULES[op.type](op, joins) if op.outputs[0].shape.rank is not None else UNKNOWN
    return UNKNOWN
