"""Rules for lists of tensors, in which a loop keeps what goes into and comes out of its turns."""

from __future__ import annotations

from typing import Any

from kerasfleet.backends.tensorflow.rows.joins import EMPTY, SAME, Items, Join, Rows, either
from kerasfleet.backends.tensorflow.rows.rules.table import Joins, need, need_same, rows_of, rule


def _rows_in(join: Join) -> Rows:
    return rows_of(join.rows if isinstance(join, Items) else SAME)


@rule("TensorListFromTensor")
def _unstack(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    rows = rows_of(joins[0])
    need(rows.axis > 0)
    return Items(rows.at(rows.axis - 1))


@rule("TensorListStack")
def _stack(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    rows = _rows_in(joins[0])
    return rows.at(rows.axis + 1)


@rule("TensorListGetItem")
def _read(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    return _rows_in(joins[0])


@rule("TensorListSetItem")
def _write(op: Any, joins: Joins) -> Join:
    items, index, item = joins
    need(index is SAME and (items is EMPTY or isinstance(items, Items)))
    return either(items, Items(rows_of(item)))
