"""Rules for shapes, and for tensors that are made to a shape."""

from __future__ import annotations

import math
from typing import Any

from kerasfleet.backends.tensorflow.rows.constants import known_sizes
from kerasfleet.backends.tensorflow.rows.joins import SAME, Count, Items, Join, Rows, Shifted, Sizes
from kerasfleet.backends.tensorflow.rows.rules.table import (
    Joins,
    common,
    counts_in,
    linear,
    need,
    rank,
    rows_in_shape,
    rows_of,
    rule,
    sizes,
    times,
)


def _shape_of(tensor: Any, join: Join) -> Join:
    need(not isinstance(join, Items))
    join = join.rows if isinstance(join, Shifted) else join
    if not isinstance(join, Rows):
        return SAME
    return Sizes(tuple(join.count if axis == join.axis else None for axis in range(rank(tensor))))


@rule("Shape ShapeN")
def _shape(op: Any, joins: Joins) -> list[Join]:
    return list(map(_shape_of, op.inputs, joins))


@rule("Rank")
def _rank(op: Any, joins: Joins) -> Join:
    return SAME


@rule("Size")
def _size(op: Any, joins: Joins) -> Join:
    if (shape := _shape_of(op.inputs[0], joins[0])) is SAME:
        return SAME
    rows = rows_in_shape(op.inputs[0], shape)
    others = [size or 0 for axis, size in enumerate(op.inputs[0].shape) if axis != rows.axis]
    return times(rows.count, math.prod(others))


@rule("Fill")
def _fill(op: Any, joins: Joins) -> Join:
    need(joins[1] is SAME)
    return rows_in_shape(op.inputs[0], joins[0])


@rule("BroadcastArgs")
def _broadcast_shape(op: Any, joins: Joins) -> Join:
    length = op.outputs[0].shape[0]
    need(length is not None)
    entries: list[list[tuple[Count | None, int | None]]] = []
    for tensor, join in zip(op.inputs, joins, strict=True):
        own = list(zip(counts_in(tensor, join), known_sizes(tensor), strict=True))
        entries.append([(None, 1)] * (length - len(own)) + own)
    counts: list[Count | None] = []
    for pair in zip(*entries, strict=True):
        found = [count for count, _ in pair if count]
        need(not found or all(count or size == 1 for count, size in pair))
        counts.append(common(found) if found else None)
    return sizes(counts)


@rule("BroadcastTo")
def _broadcast(op: Any, joins: Joins) -> Join:
    if joins[1] is SAME:
        return linear(joins[0])
    result, source = rows_in_shape(op.inputs[1], joins[1]), op.inputs[0]
    axis = result.axis - rank(op.outputs[0]) + rank(source)
    if joins[0] is SAME:
        need(axis < 0 or source.shape[axis] == 1)
        return result
    rows = rows_of(joins[0])
    need(rows.axis == axis and rows.count.each and rows.count.each == result.count.each)
    return rows.at(result.axis)


@rule("Tile")
def _tile(op: Any, joins: Joins) -> Join:
    if joins[0] is SAME:
        rows = rows_in_shape(op.inputs[1], joins[1])
        return Rows(rows.axis, times(rows.count, op.inputs[0].shape[rows.axis]))
    need(joins[1] is SAME)
    if not isinstance(first := joins[0], Rows):
        return linear(first)
    copies = known_sizes(op.inputs[1])[first.axis] or 0
    need(copies)
    return Rows(first.axis, Count(times(first.count, copies).each, first.count.stacked * copies))


@rule("Reshape")
def _reshape(op: Any, joins: Joins) -> Join:
    """In memory, a tensor is so many *blocks*, in each of which the replicas' parts follow."""
    if not isinstance(first := joins[0], Rows):
        need(joins[1] is SAME)
        if isinstance(first, Sizes) and rank(op.outputs[0]) == 1:
            return first
        is_single = isinstance(first, Count) and op.outputs[0].shape.num_elements() == 1
        return first if is_single else linear(first)
    before, after = op.inputs[0].shape.as_list(), op.outputs[0].shape.as_list()
    if joins[1] is SAME:  # The rows are on the axis that was given as -1.
        need(-1 in (asked := known_sizes(op.inputs[1])))
        axis, asked_each = asked.index(-1), None
    else:
        asked_rows = rows_in_shape(op.inputs[1], joins[1])
        axis, asked_each = asked_rows.axis, asked_rows.count.each
    need(all(before[: first.axis] + after[:axis]))
    blocks = math.prod(before[: first.axis]) * first.count.stacked
    stacked, left_over = divmod(blocks, math.prod(after[:axis]))
    need(not left_over)
    # No row may be cut across an entry of the new axis. Open sizes count as 1.
    of_row = before[first.axis + 1 :], after[axis + 1 :]
    row, entry = (math.prod(size or 1 for size in part) for part in of_row)
    row *= (first.count.each or first.count.stacked) // first.count.stacked
    is_known = first.count.each and all(of_row[0] + of_row[1])
    if joins[1] is not SAME and (stacked == 1 or (asked_each and asked_each % stacked == 0)):
        each = row // entry * stacked if is_known and row % entry == 0 else None
        return Rows(axis, Count(asked_each or each, stacked))
    need(row % entry == 0 and (is_known or stacked == 1 or all(of_row[1])))
    return Rows(axis, Count(row // entry * stacked if is_known else None, stacked))
