"""Rules for operations that move values about, or pick some of them."""

from __future__ import annotations

import itertools
from typing import Any

from kerasfleet.backends.tensorflow.rows.constants import constant, known_sizes
from kerasfleet.backends.tensorflow.rows.joins import SAME, Count, Join, Rows, Sizes
from kerasfleet.backends.tensorflow.rows.rules.arithmetic import added
from kerasfleet.backends.tensorflow.rows.rules.table import (
    Counts,
    Joins,
    aligned,
    axes_in,
    counts_in,
    first_only,
    need,
    need_same,
    rank,
    rows_of,
    rule,
    sizes,
)


def _with_new_axis(rows: Rows, new: int) -> Rows:
    return rows.at(rows.axis + (new <= rows.axis))


@rule("ExpandDims")
def _expand(op: Any, joins: Joins) -> Join:
    (new,) = axes_in(op, 1, rank(op.outputs[0]))
    if isinstance(joins[0], Count) and rank(op.inputs[0]) == 0:
        return joins[0]
    return first_only(joins, lambda rows: _with_new_axis(rows, new))


@rule("OneHot")
def _one_hot(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    return _with_new_axis(rows_of(joins[0]), op.get_attr("axis") % rank(op.outputs[0]))


@rule("Squeeze Unpack")
def _drop_axes(op: Any, joins: Joins) -> Join | list[Join]:
    if isinstance(joins[0], Sizes) and op.type == "Unpack":
        return [count or SAME for count in joins[0].counts]

    def of_rows(rows: Rows) -> Join:
        given = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
        gone = {axis % rank(op.inputs[0]) for axis in given}
        need(gone and rows.axis not in gone)
        return rows.at(rows.axis - sum(axis < rows.axis for axis in gone))

    return first_only(joins, of_rows)


@rule("Transpose")
def _transpose(op: Any, joins: Joins) -> Join:
    return first_only(
        joins, lambda rows: rows.at(axes_in(op, 1, rank(op.inputs[0])).index(rows.axis))
    )


def _shape_from(op: Any, parts: Joins) -> Join | None:
    """The shape that an operation puts together, or None if it makes no shape."""
    is_shape = rank(op.outputs[0]) == 1 and op.outputs[0].dtype.is_integer
    if not is_shape or not all(join is SAME or isinstance(join, Count | Sizes) for join in parts):
        return None
    return sizes([c for pair in zip(op.inputs, parts, strict=False) for c in counts_in(*pair)])


@rule("Pack")
def _stack(op: Any, joins: Joins) -> Join:
    if isinstance(joins[0], Rows):
        return _with_new_axis(aligned(joins), op.get_attr("axis") % rank(op.outputs[0]))
    return _shape_from(op, joins) or added(op, joins)


@rule("ConcatV2")
def _concatenate(op: Any, joins: Joins) -> Join:
    *parts, _ = joins
    if not isinstance(parts[0], Rows):
        return _shape_from(op, parts) or added(op, parts)
    (axis,) = axes_in(op, len(parts), rank(op.outputs[0]))
    if any(rows_of(part).axis != axis for part in parts):
        return aligned(parts)
    counts = [rows_of(part).count for part in parts]
    (length, *others) = {_batch_length(count) for count in counts}
    need(not others)
    stacked = sum(count.stacked for count in counts)
    return Rows(axis, Count(length * stacked, stacked))


def _batch_length(count: Count) -> int:
    """How many entries each row has in one of the stacked batches."""
    need(count.each)
    return (count.each or 0) // count.stacked


def _batches_between(rows: Rows, start: int | None, stop: int | None) -> Rows:
    """Some of the stacked batches. `start` and `stop` are multiples of the batch's rows."""
    length = _batch_length(rows.count)
    need(start is not None and stop is not None)
    start, stop = start or 0, stop or 0
    need(start % length == stop % length == 0 and start < stop <= length * rows.count.stacked)
    return Rows(rows.axis, Count(stop - start, (stop - start) // length))


def _multiple_of_rows(op: Any, joins: Joins, index: int, entry: int) -> int | None:
    """Which multiple an entry of an input is, if that is known."""
    if count := counts_in(op.inputs[index], joins[index])[entry]:
        return count.each
    return 0 if known_sizes(op.inputs[index])[entry] == 0 else None


def _need_same_but(op: Any, joins: Joins, entry: int) -> None:
    """For the inputs that say what a slice takes of each axis."""
    for tensor, join in zip(op.inputs[1:], joins[1:], strict=True):
        need(not any(c for i, c in enumerate(counts_in(tensor, join)) if i != entry))


@rule("Split SplitV")
def _split(op: Any, joins: Joins) -> Join | list[Join]:
    if isinstance(shape := joins[0], Sizes):
        lengths = constant(op.inputs[1])
        need(op.type == "SplitV" and min(lengths) >= 0)
        ends = itertools.pairwise([0, *lengths.cumsum()])
        return [sizes(shape.counts[start:stop]) for start, stop in ends]
    value, where = (1, 0) if op.type == "Split" else (0, 2)

    def of_rows(rows: Rows) -> Join:
        if rows.axis not in axes_in(op, where, rank(op.inputs[value])):
            return rows
        count, parts = rows.count, len(op.outputs)
        need(op.type == "Split" and count.stacked % parts == 0)
        return Rows(rows.axis, Count(count.each and count.each // parts, count.stacked // parts))

    return first_only([joins[value], *joins[:value], *joins[value + 1 :]], of_rows)


@rule("MirrorPad Pad PadV2")
def _pad(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    if isinstance(joins[0], Sizes):  # Keras 3.10 pads the shapes in `tile`, mostly with nothing.
        need(known_sizes(op.inputs[1]) == [0, 0])
        return joins[0]
    rows = rows_of(joins[0])
    need(known_sizes(op.inputs[1])[2 * rows.axis : 2 * rows.axis + 2] == [0, 0])
    return rows


@rule("Slice")
def _slice(op: Any, joins: Joins) -> Join:
    if isinstance(first := joins[0], Sizes):
        (begin,), (size,) = constant(op.inputs[1]), constant(op.inputs[2])
        return sizes(first.counts[begin : None if size < 0 else begin + size])
    if not isinstance(first, Rows):
        return first_only(joins, rows_of)
    _need_same_but(op, joins, first.axis)
    start, length = (_multiple_of_rows(op, joins, index, first.axis) for index in (1, 2))
    if known_sizes(op.inputs[2])[first.axis] == -1:
        return first if start == 0 else _batches_between(first, start, first.count.each)
    return _batches_between(first, start, length and length + (start or 0))


@rule("StridedSlice")
def _subscript(op: Any, joins: Joins) -> Join:
    if isinstance(first := joins[0], Sizes):
        return _part_of_shape(op, first.counts)
    if not isinstance(first, Rows):
        return first_only(joins, rows_of)
    need(op.inputs[1].shape.is_fully_defined())
    entries = range(op.inputs[1].shape[0])
    axis = kept = 0  # of the input and of the result
    for i in entries:
        if _flag(op, "ellipsis", i):
            covered = rank(op.inputs[0]) - sum(not _flag(op, "new_axis", j) for j in entries) + 1
            if first.axis < axis + covered:
                break
            axis, kept = axis + covered, kept + covered
        elif _flag(op, "new_axis", i):
            kept += 1
        elif axis == first.axis:
            return _range_of_rows(op, joins, i).at(kept)
        else:
            axis, kept = axis + 1, kept + (not _flag(op, "shrink_axis", i))
    need_same(joins[1:])
    return first.at(kept + first.axis - axis)


def _flag(op: Any, name: str, entry: int) -> bool:
    return bool(op.get_attr(f"{name}_mask") >> entry & 1)


def _range_of_rows(op: Any, joins: Joins, entry: int) -> Rows:
    rows = rows_of(joins[0])
    _need_same_but(op, joins, entry)
    need(not _flag(op, "shrink_axis", entry) and known_sizes(op.inputs[3])[entry] == 1)
    start = 0 if _flag(op, "begin", entry) else _multiple_of_rows(op, joins, 1, entry)
    if not _flag(op, "end", entry):
        return _batches_between(rows, start, _multiple_of_rows(op, joins, 2, entry))
    return rows if start == 0 else _batches_between(rows, start, rows.count.each)


def _part_of_shape(op: Any, counts: Counts) -> Join:
    need(op.inputs[1].shape[0] == 1 and not _flag(op, "ellipsis", 0))
    need(not _flag(op, "new_axis", 0))
    begin, end, step = (int(constant(op.inputs[i])[0]) for i in (1, 2, 3))
    if _flag(op, "shrink_axis", 0):
        return counts[begin] or SAME
    ends = None if _flag(op, "begin", 0) else begin, None if _flag(op, "end", 0) else end
    return sizes(counts[slice(*ends, step)])


@rule("GatherV2 ResourceGather")
def _gather(op: Any, joins: Joins) -> Join:
    table, indices = joins[:2]
    if isinstance(table, Sizes):
        need(rank(op.inputs[1]) <= 1)
        picked = [table.counts[i] for i in constant(op.inputs[1]).ravel()]
        return sizes(picked) if rank(op.inputs[1]) else picked[0] or SAME
    shared = op.get_attr("batch_dims")  # The number of leading axes that the two inputs share.
    shared += rank(op.inputs[1]) * (shared < 0)
    axis = axes_in(op, 2, rank(op.inputs[0]))[0] if op.type == "GatherV2" else shared
    if table is SAME:
        need(rows_of(indices).axis >= shared)
        return rows_of(indices).at(axis + rows_of(indices).axis - shared)
    rows = rows_of(table)
    if rows.axis < shared:
        return aligned([table, indices])
    need(indices is SAME and rows.axis != axis)
    return rows if rows.axis < axis else rows.at(rows.axis + rank(op.inputs[1]) - shared - 1)


@rule("GatherNd")
def _gather_by_coordinates(op: Any, joins: Joins) -> Join:
    need(joins[0] is SAME and rows_of(joins[1]).axis < rank(op.inputs[1]) - 1)
    return joins[1]
