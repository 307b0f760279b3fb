"""The table of rules, and what the rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from kerasfleet.backends.tensorflow.rows.constants import NoProofError, constant
from kerasfleet.backends.tensorflow.rows.joins import SAME, Count, Join, Rows, Sizes, is_total

Joins = Sequence[Join]
Counts = Sequence[Count | None]
Rule = Callable[[Any, Joins], Join | list[Join]]
"""For an operation and its inputs' joins: the join of all its results, or a list of them."""

AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(op_types: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def need(condition: object) -> None:
    if not condition:
        raise NoProofError


def need_same(joins: Joins) -> None:
    need(all(join is SAME for join in joins))


def rank(tensor: Any) -> int:
    return len(tensor.shape)


def axes_in(op: Any, index: int, of_rank: int) -> list[int]:
    """The axes that an input names."""
    need(of_rank)
    return [int(axis) % of_rank for axis in constant(op.inputs[index]).ravel()]


def rows_of(join: Join) -> Rows:
    if not isinstance(join, Rows):
        raise NoProofError
    return join


def common(counts: Iterable[Count]) -> Count:
    """The length of axes that an operation lines up with each other."""
    counts = list(counts)
    known = {count.each for count in counts} - {None}
    need(len({count.stacked for count in counts}) == 1 and len(known) <= 1)
    return Count(known.pop() if known else None, counts[0].stacked)


def aligned(joins: Joins) -> Rows:
    """The rows of tensors that must all have them on one axis."""
    rows = list(map(rows_of, joins))
    need(len({each.axis for each in rows}) == 1)
    return Rows(rows[0].axis, common(each.count for each in rows))


def linear(join: Join) -> Join:
    """The join of a total after any linear operation."""
    need(is_total(join))
    return Count() if isinstance(join, Count) else join


def first_only(joins: Joins, of_rows: Callable[[Rows], Join]) -> Join:
    """The rule of an operation that is linear in its first input. Other inputs are settings."""
    first, *rest = joins
    need_same(rest)
    return of_rows(first) if isinstance(first, Rows) else linear(first)


def sizes(counts: Counts) -> Join:
    return Sizes(tuple(counts)) if any(counts) else SAME


def counts_in(tensor: Any, join: Join) -> Counts:
    """The entries of a shape, or of a single size."""
    if isinstance(join, Sizes):
        return join.counts
    if isinstance(join, Count) and tensor.shape.num_elements() == 1:
        return [join]
    need(join is SAME and tensor.shape.is_fully_defined())
    return [None] * int(tensor.shape.num_elements())


def rows_in_shape(tensor: Any, join: Join) -> Rows:
    """The rows of what is made to a shape."""
    found = [Rows(axis, count) for axis, count in enumerate(counts_in(tensor, join)) if count]
    need(len(found) == 1)
    return found[0]


def times(count: Count, factor: int | None) -> Count:
    return Count(count.each * factor if count.each and factor else None, count.stacked)
