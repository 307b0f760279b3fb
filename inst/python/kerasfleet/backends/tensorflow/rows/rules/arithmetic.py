"""Rules for operations that go value by value, and for products of matrices."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.backends.tensorflow.rows.constants import NoProofError, constant
from kerasfleet.backends.tensorflow.rows.joins import (
    MEAN,
    SAME,
    SUM,
    Count,
    Items,
    Join,
    Rows,
    Shifted,
    Sizes,
    is_sum,
    is_total,
)
from kerasfleet.backends.tensorflow.rows.rules.table import (
    Joins,
    aligned,
    common,
    linear,
    need,
    need_same,
    rank,
    rows_of,
    rule,
    times,
)


@rule(
    """Abs Acos Acosh Angle Asin Asinh AsString Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Elu Equal Erf Erfc Erfinv
    Exp Expm1 Floor FloorMod Greater GreaterEqual Imag Invert IsFinite IsInf IsNan LeakyRelu
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Minimum Mod NotEqual
    Pow Real Reciprocal RegexReplace Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StaticRegexReplace StringJoin
    StringLower StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber Tan Tanh
    Xdivy Xlog1py Xlogy"""
)
def _elementwise(op: Any, joins: Joins) -> Rows:
    return _broadcast_together(op, joins, others=(SAME,))


def _broadcast_together(op: Any, joins: Joins, others: Joins) -> Rows:
    """Inputs without rows must have one of the joins in `others`, and hold for every row."""
    pairs = list(zip(op.inputs, joins, strict=True))
    # Broadcasting lines axes up from the last.
    rows = aligned([join.at(join.axis - rank(t)) for t, join in pairs if isinstance(join, Rows)])
    for tensor, join in pairs:
        repeats = rank(tensor) < -rows.axis or tensor.shape[rows.axis] == 1
        need(isinstance(join, Rows) or (join in others and repeats))
    return rows.at(rank(op.outputs[0]) + rows.axis)


def _unshifted(joins: Joins) -> Joins:
    return [join.rows if isinstance(join, Shifted) else join for join in joins]


def added(op: Any, joins: Joins) -> Join:
    """The join of totals that an operation adds up, or lays side by side."""
    if set(joins) <= {SAME, MEAN}:
        return MEAN
    pairs = zip(op.inputs, joins, strict=False)
    need(all(is_sum(join) or (join is SAME and _is_zero(tensor)) for tensor, join in pairs))
    return SUM if SUM in joins else Count()


def _is_zero(tensor: Any) -> bool:
    """A sum often starts from a plain 0."""
    return (value := tf.get_static_value(tensor)) is not None and not np.any(value)


@rule("Add AddN AddV2 Sub")
def _addition(op: Any, joins: Joins) -> Join:
    if all(map(is_total, joins)):
        each = [join.each if isinstance(join, Count) else None for join in joins]
        is_known = op.type != "Sub" and all(each)
        return Count(sum(filter(None, each))) if is_known else added(op, joins)
    rows = _broadcast_together(op, _unshifted(joins), others=(SAME, MEAN))
    return Shifted(rows) if MEAN in joins or _unshifted(joins) != list(joins) else rows


@rule("BiasAdd")
def _bias(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    channels = 1 if op.get_attr("data_format") == b"NCHW" else rank(op.inputs[0]) - 1
    need(rows_of(joins[0]).axis != channels)
    return joins[0]


@rule("Mul MulNoNan")
def _product(op: Any, joins: Joins) -> Join:
    if MEAN in joins and any(isinstance(join, Count) for join in joins):
        return SUM
    if SAME not in joins:
        return _elementwise(op, joins)
    place = joins.index(SAME)
    other = joins[1 - place]
    if isinstance(other, Count):
        return times(other, _single_size(op.inputs[place]))
    if op.type == "MulNoNan" and not isinstance(other, Rows):
        need(place == 1)  # The operation tests its second input for 0.
    return _scaled(op, joins, other)


def _scaled(op: Any, joins: Joins, join: Join) -> Join:
    """The join of a tensor with `join`, multiplied or divided by a value that replicas share."""
    if isinstance(join, Shifted):
        return Shifted(_elementwise(op, _unshifted(joins)))
    return _elementwise(op, joins) if isinstance(join, Rows) else linear(join)


def _single_size(tensor: Any) -> int | None:
    with contextlib.suppress(NoProofError):
        if tensor.dtype.is_integer and rank(tensor) == 0 and constant(tensor) > 0:
            return int(constant(tensor))
    return None


@rule("DivNoNan RealDiv")
def _quotient(op: Any, joins: Joins) -> Join:
    if isinstance(joins[1], Count):
        need(is_sum(joins[0]))
        return MEAN if joins[0] is SUM else SAME
    if joins[1] is SAME and op.outputs[0].dtype.is_floating:
        return _scaled(op, joins, joins[0])
    return _elementwise(op, joins)


@rule("FloorDiv")
def _whole_quotient(op: Any, joins: Joins) -> Join:
    if isinstance(count := joins[0], Count) and (divisor := _single_size(op.inputs[1])):
        need(count.each and count.each % divisor == 0)
        return Count((count.each or 0) // divisor)
    return _elementwise(op, joins)


@rule("Maximum")
def _maximum(op: Any, joins: Joins) -> Join:
    counts = [join for join in joins if isinstance(join, Count)]
    if len(counts) < len(joins):
        return _elementwise(op, joins)
    return counts[0] if counts[0] == counts[1] else Count()


@rule("Select")
def _choice(op: Any, joins: Joins) -> Join:
    """Unlike `SelectV2`, it lines a vector of conditions up with the first axis."""
    is_single = joins[0] is SAME and rank(op.inputs[0]) == 0
    return aligned(joins[1:] if is_single else joins)


@rule("CheckNumerics EnsureShape Identity PreventGradient ReadVariableOp Snapshot StopGradient")
def _unchanged(op: Any, joins: Joins) -> Join:
    return joins[0]


@rule("Neg")
def _negation(op: Any, joins: Joins) -> Join:
    return joins[0] if isinstance(joins[0], Rows | Shifted) else linear(joins[0])


@rule("OnesLike ZerosLike")
def _of_the_same_shape(op: Any, joins: Joins) -> Join:
    (join,) = _unshifted(joins)
    need(not isinstance(join, Items))
    return join if isinstance(join, Rows) else SAME


@rule("Cast")
def _cast(op: Any, joins: Joins) -> Join:
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    keeps_values = after.is_floating or (before.is_integer and after.is_integer and after.size >= 4)
    need(keeps_values or isinstance(joins[0], Rows))
    need(after.is_integer or not isinstance(joins[0], Sizes))
    return joins[0]


@rule("Bitcast")
def _bitcast(op: Any, joins: Joins) -> Join:
    need(op.inputs[0].dtype.size == op.outputs[0].dtype.size)
    return rows_of(joins[0])


@rule("LookupTableFindV2")
def _lookup(op: Any, joins: Joins) -> Join:
    table, keys, default = joins
    need_same([table, default])
    return rows_of(keys)


@rule("Einsum")
def _einsum(op: Any, joins: Joins) -> Join:
    return _contraction(op, joins, op.get_attr("equation").decode())


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _matrix_product(op: Any, joins: Joins) -> Join:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    left, right = map(op.get_attr, flags)
    equation = f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"
    return _contraction(op, joins, equation)


def _contraction(op: Any, joins: Joins, equation: str) -> Join:
    def labels(term: str, tensor: Any) -> list[str | int]:
        before, dots, after = term.partition("...")
        unnamed = rank(tensor) - len(before + after) if dots else 0
        return [*before, *range(-unnamed, 0), *after]

    local = [join for join in joins if join is not SAME]
    if len(local) == 1 and is_total(local[0]):
        return linear(local[0])
    terms, result = equation.split("->")
    operands = [labels(term, t) for term, t in zip(terms.split(","), op.inputs, strict=True)]
    triples = list(zip(operands, op.inputs, joins, strict=True))
    of_rows = {names[rows_of(join).axis] for names, _, join in triples if join is not SAME}
    need(len(of_rows) == 1)
    (label,) = of_rows
    for names, tensor, join in triples:
        lengths = [size for name, size in zip(names, tensor.shape, strict=True) if name == label]
        need(lengths in ([], [1]) if join is SAME else len(lengths) == 1)
    count, kept = common(rows_of(join).count for join in local), labels(result, op.outputs[0])
    return Rows(kept.index(label), count) if label in kept else SUM
