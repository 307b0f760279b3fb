"""For each kind of TensorFlow operation, the join of its results given those of its inputs.

A rule may answer `UNKNOWN` when in doubt, and an operation needs no rule at all: either
only costs speed. Any other answer must be certain. A rule is not asked about an operation
whose inputs are all the `SAME`, nor about one with an `UNKNOWN` input or rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.rows.constants import NotConstantError, constant
from kerasfleet.backends.tensorflow.rows.joins import (
    COUNT,
    MEAN,
    ROWS,
    SAME,
    SUM,
    UNKNOWN,
    Join,
    Rows,
    Sizes,
    Total,
)

Joins = Sequence[Join]
Rule = Callable[[Any, Joins], Join]

RULES: dict[str, Rule] = {}


def _rule(op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types.split(), rule))
        return rule

    return register


def _axes(op: Any, index: int, rank: int) -> list[int]:
    return [int(axis) % rank for axis in constant(op.inputs[index]).ravel()]


def _rank(tensor: Any) -> int:
    return len(tensor.shape)


def _same(joins: Joins) -> bool:
    return all(join is SAME for join in joins)


def _sizes(counts: Sequence[bool]) -> Join:
    return Sizes(tuple(map(bool, counts))) if any(counts) else SAME


def _counts(tensor: Any, join: Join) -> tuple[bool, ...]:
    """Which entries of a shape count rows."""
    if isinstance(join, Sizes):
        return join.counts
    if join not in (SAME, COUNT) or tensor.shape.num_elements() is None:
        raise NotConstantError
    return (join is COUNT,) * int(tensor.shape.num_elements())


def _first_only(joins: Joins, of_rows: Callable[[int], Join]) -> Join:
    """For an operation that is linear in its first input, and takes the others as settings."""
    first, *rest = joins
    if not _same(rest) or isinstance(first, Sizes):
        return UNKNOWN
    return of_rows(first.axis) if isinstance(first, Rows) else first


# Arithmetic, value by value.


@_rule(
    """Abs Acos Acosh Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor Bucketize
    Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Elu Equal Erf Erfc Erfinv Exp Expm1
    Floor FloorDiv FloorMod Greater GreaterEqual Imag IsFinite IsInf IsNan LeakyRelu Less LessEqual
    Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr LookupTableFindV2 Maximum Minimum Mod NotEqual
    OnesLike Pow Real Reciprocal Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Square SquaredDifference Tan Tanh Xdivy Xlog1py Xlogy ZerosLike"""
)
def _elementwise(op: Any, joins: Joins) -> Join:
    pairs = list(zip(op.inputs, joins, strict=True))
    # Broadcasting lines axes up from the last.
    from_last = {join.axis - _rank(t) for t, join in pairs if isinstance(join, Rows)}
    if len(from_last) != 1:
        return UNKNOWN
    (axis,) = from_last
    for tensor, join in pairs:
        broadcasts = _rank(tensor) < -axis or tensor.shape[axis] == 1
        if not isinstance(join, Rows) and not (join is SAME and broadcasts):
            return UNKNOWN
    return Rows(_rank(op.outputs[0]) + axis)


def _added(joins: Joins) -> Join:
    for total, parts in ((MEAN, {SAME, MEAN}), (COUNT, {COUNT}), (SUM, {SUM, COUNT})):
        if set(joins) <= parts:
            return total
    return UNKNOWN


@_rule("Add AddN AddV2 Sub")
def _addition(op: Any, joins: Joins) -> Join:
    return _elementwise(op, joins) if any(isinstance(j, Rows) for j in joins) else _added(joins)


@_rule("Mul MulNoNan")
def _product(op: Any, joins: Joins) -> Join:
    if set(joins) == {MEAN, COUNT}:
        return SUM
    if SAME in joins and isinstance(other := joins[joins[0] is SAME], Total):
        return other
    return _elementwise(op, joins)


@_rule("DivNoNan RealDiv")
def _quotient(op: Any, joins: Joins) -> Join:
    if isinstance(joins[0], Total) and joins[1] is SAME:
        return joins[0]
    quotients: dict[tuple[Join, ...], Join] = {(SUM, COUNT): MEAN, (COUNT, COUNT): SAME}
    return quotients.get(tuple(joins)) or _elementwise(op, joins)


@_rule("CheckNumerics EnsureShape Identity Neg ReadVariableOp Snapshot StopGradient")
def _unchanged(op: Any, joins: Joins) -> Join:
    return joins[0]


@_rule("Cast")
def _cast(op: Any, joins: Joins) -> Join:
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    keeps_values = after.is_floating or (before.is_integer and after.is_integer)
    return joins[0] if keeps_values or isinstance(joins[0], Rows) else UNKNOWN


@_rule("Bitcast")
def _bitcast(op: Any, joins: Joins) -> Join:
    return (
        _elementwise(op, joins) if op.inputs[0].dtype.size == op.outputs[0].dtype.size else UNKNOWN
    )


# Operations along axes.


@_rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(op: Any, joins: Joins) -> Join:
    first = joins[0]
    if isinstance(first, Sizes):
        return COUNT if op.type == "Prod" and sum(first.counts) == 1 else UNKNOWN
    if not isinstance(first, Rows):
        return _first_only(joins, Rows) if op.type in ("Sum", "Mean") else UNKNOWN
    axes = _axes(op, 1, _rank(op.inputs[0]))
    if first.axis in axes:
        return {"Sum": SUM, "Mean": MEAN}.get(op.type, UNKNOWN)
    keeps_axes = _rank(op.outputs[0]) == _rank(op.inputs[0])
    return first if keeps_axes else Rows(first.axis - sum(axis < first.axis for axis in axes))


@_rule("Cumsum ReverseV2")
def _along_an_axis(op: Any, joins: Joins) -> Join:
    axes = _axes(op, 1, _rank(op.inputs[0]))
    return _first_only(joins, lambda axis: UNKNOWN if axis in axes else Rows(axis))


@_rule("FFT IFFT IRFFT LogSoftmax RFFT Softmax TopKV2")
def _along_the_last_axis(op: Any, joins: Joins) -> Join:
    first, last = joins[0], _rank(op.inputs[0]) - 1
    return first if isinstance(first, Rows) and first.axis < last and _same(joins[1:]) else UNKNOWN


@_rule(
    """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches LRN
    MaxPool MaxPool3D MaxPoolV2 ResizeBicubic ResizeBilinear ResizeNearestNeighbor SpaceToDepth"""
)
def _image_by_image(op: Any, joins: Joins) -> Join:
    return ROWS if joins[0] == ROWS and _same(joins[1:]) else UNKNOWN


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: Any, joins: Joins) -> Join:
    return ROWS if _filled(op, joins) == ROWS and list(joins[1:]) == [SAME, ROWS] else UNKNOWN


@_rule("InTopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _scores_and_labels(op: Any, joins: Joins) -> Join:
    return ROWS if list(joins[:2]) == [ROWS, ROWS] and _same(joins[2:]) else UNKNOWN


@_rule("Einsum")
def _einsum(op: Any, joins: Joins) -> Join:
    return _contraction(op, joins, op.get_attr("equation").decode())


@_rule("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _matrix_product(op: Any, joins: Joins) -> Join:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    left, right = map(op.get_attr, flags)
    equation = f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"
    return _contraction(op, joins, equation)


def _contraction(op: Any, joins: Joins, equation: str) -> Join:
    def labels(term: str, tensor: Any) -> list[str | int]:
        before, dots, after = term.partition("...")
        unnamed = _rank(tensor) - len(before + after) if dots else 0
        return [*before, *range(-unnamed, 0), *after]

    terms, result = equation.split("->")
    operands = [labels(term, t) for term, t in zip(terms.split(","), op.inputs, strict=True)]
    pairs = list(zip(operands, joins, strict=True))
    of_rows = {names[join.axis] for names, join in pairs if isinstance(join, Rows)}
    if len(of_rows) != 1:
        return UNKNOWN
    (label,) = of_rows
    for names, join in pairs:
        if not (isinstance(join, Rows) or join is SAME) or names.count(label) != (join is not SAME):
            return UNKNOWN
    kept = labels(result, op.outputs[0])
    return Rows(kept.index(label)) if label in kept else SUM


# Shapes, and tensors that are made to a shape.


@_rule("Shape")
def _shape(op: Any, joins: Joins) -> Join:
    return _sizes([joins[0] == Rows(axis) for axis in range(_rank(op.inputs[0]))])


@_rule("Size")
def _size(op: Any, joins: Joins) -> Join:
    return COUNT if isinstance(joins[0], Rows) else SAME


@_rule(
    """Fill RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomNormalV2
    StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2"""
)
def _made_to_a_shape(op: Any, joins: Joins) -> Join:
    """Noise counts as rows: each replica draws its own, from the same distribution."""
    return _filled(op, joins) if _same(joins[1:]) else UNKNOWN


def _filled(op: Any, joins: Joins, index: int = 0) -> Join:
    counts = _counts(op.inputs[index], joins[index])
    return Rows(counts.index(True)) if sum(counts) == 1 else UNKNOWN


@_rule("BroadcastTo")
def _broadcast(op: Any, joins: Joins) -> Join:
    if joins[1] is SAME:
        return _first_only(joins, lambda _: UNKNOWN)
    result, source = _filled(op, joins, 1), op.inputs[0]
    if not isinstance(result, Rows):
        return UNKNOWN
    axis = result.axis - _rank(op.outputs[0]) + _rank(source)
    repeats = joins[0] is SAME and (axis < 0 or source.shape[axis] == 1)
    return result if repeats or joins[0] == Rows(axis) else UNKNOWN


@_rule("Tile")
def _tile(op: Any, joins: Joins) -> Join:
    if joins[0] is SAME:
        return _filled(op, joins, 1)
    if not isinstance(first := joins[0], Rows) or joins[1] is not SAME:
        return UNKNOWN
    multiples = tf.get_static_value(op.inputs[1], partial=True)
    return first if multiples is not None and multiples[first.axis] == 1 else UNKNOWN


@_rule("Reshape")
def _reshape(op: Any, joins: Joins) -> Join:
    if not isinstance(first := joins[0], Rows):
        return _first_only(joins, Rows)
    before, after = op.inputs[0].shape.as_list(), op.outputs[0].shape.as_list()
    if joins[1] is SAME and after.count(None) > 1:
        after = [None if size < 0 else int(size) for size in constant(op.inputs[1])]
    if joins[1] is not SAME:
        result = _filled(op, joins, 1)
    elif after.count(None) == 1:  # The axis that was given as -1. No row may be cut across it.
        result = Rows(after.index(None))
        row = math.prod(size or 1 for size in before[first.axis + 1 :])
        result = UNKNOWN if row % math.prod(after[result.axis + 1 :]) else result
    else:
        return UNKNOWN
    if not isinstance(result, Rows) or None in before[: first.axis] + after[: result.axis]:
        return UNKNOWN
    return result if math.prod(before[: first.axis]) == math.prod(after[: result.axis]) else UNKNOWN


# Moving values about.


@_rule("ExpandDims")
def _expand(op: Any, joins: Joins) -> Join:
    (new,) = _axes(op, 1, _rank(op.outputs[0]))
    return _first_only(joins, lambda axis: Rows(axis + (new <= axis)))


@_rule("Squeeze Unpack")
def _drop_axes(op: Any, joins: Joins) -> Join:
    given = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    gone = [axis % _rank(op.inputs[0]) for axis in given]
    return _first_only(
        joins,
        lambda axis: (
            Rows(axis - sum(a < axis for a in gone)) if gone and axis not in gone else UNKNOWN
        ),
    )


@_rule("Transpose")
def _transpose(op: Any, joins: Joins) -> Join:
    return _first_only(joins, lambda axis: Rows(_axes(op, 1, _rank(op.inputs[0])).index(axis)))


@_rule("Pack")
def _stack(op: Any, joins: Joins) -> Join:
    first = joins[0]
    if _rank(op.outputs[0]) == 1 and op.outputs[0].dtype.is_integer and set(joins) <= {SAME, COUNT}:
        return _sizes([join is COUNT for join in joins])
    if isinstance(first, Rows) and len(set(joins)) == 1:
        return Rows(first.axis + (op.get_attr("axis") % _rank(op.outputs[0]) <= first.axis))
    return _added(joins)


@_rule("ConcatV2")
def _concatenate(op: Any, joins: Joins) -> Join:
    *parts, _ = joins
    if any(isinstance(join, Sizes) for join in parts):
        return _sizes([c for pair in zip(op.inputs, parts, strict=False) for c in _counts(*pair)])
    (axis,) = _axes(op, len(parts), _rank(op.outputs[0]))
    if isinstance(parts[0], Rows) and len(set(parts)) == 1:
        return UNKNOWN if parts[0].axis == axis else parts[0]
    return _added(parts)


@_rule("Split SplitV")
def _split(op: Any, joins: Joins) -> Join:
    value, where = (1, 0) if op.type == "Split" else (0, 2)
    (cut,) = _axes(op, where, _rank(op.inputs[value]))
    ordered = [joins[value], *joins[:value], *joins[value + 1 :]]
    return _first_only(ordered, lambda axis: UNKNOWN if axis == cut else Rows(axis))


@_rule("MirrorPad Pad PadV2")
def _pad(op: Any, joins: Joins) -> Join:
    if not isinstance(first := joins[0], Rows) or not _same(joins[1:]):
        return UNKNOWN
    return UNKNOWN if constant(op.inputs[1])[first.axis].any() else first


@_rule("Slice")
def _slice(op: Any, joins: Joins) -> Join:
    begin, size = constant(op.inputs[1]), constant(op.inputs[2])
    if isinstance(joins[0], Sizes):
        return _sizes(joins[0].counts[begin[0] : None if size[0] < 0 else begin[0] + size[0]])
    return _first_only(joins, lambda a: Rows(a) if (begin[a], size[a]) == (0, -1) else UNKNOWN)


@_rule("StridedSlice")
def _subscript(op: Any, joins: Joins) -> Join:
    def flag(name: str, entry: int) -> bool:
        return bool(op.get_attr(f"{name}_mask") >> entry & 1)

    entries = range(op.inputs[1].shape[0])

    def of_rows(rows: int) -> Join:
        axis = kept = 0  # of the input and of the result
        for i in entries:
            if flag("ellipsis", i):
                named = sum(not flag("new_axis", j) for j in entries) - 1
                covered = _rank(op.inputs[0]) - named
                if rows < axis + covered:
                    break
                axis, kept = axis + covered, kept + covered
            elif flag("new_axis", i):
                kept += 1
            elif axis == rows:
                takes_all = flag("begin", i) and flag("end", i) and not flag("shrink_axis", i)
                return Rows(kept) if takes_all and constant(op.inputs[3])[i] == 1 else UNKNOWN
            else:
                axis, kept = axis + 1, kept + (not flag("shrink_axis", i))
        return Rows(kept + rows - axis)

    if not isinstance(joins[0], Sizes):
        return _first_only(joins, of_rows)
    if len(entries) > 1 or flag("ellipsis", 0) or flag("new_axis", 0):
        return UNKNOWN
    begin, end, step = (int(constant(op.inputs[i])[0]) for i in (1, 2, 3))
    if flag("shrink_axis", 0):
        return COUNT if joins[0].counts[begin] else SAME
    part = slice(None if flag("begin", 0) else begin, None if flag("end", 0) else end, step)
    return _sizes(joins[0].counts[part])


@_rule("OneHot")
def _one_hot(op: Any, joins: Joins) -> Join:
    if not isinstance(first := joins[0], Rows) or not _same(joins[1:]):
        return UNKNOWN
    return Rows(first.axis + (op.get_attr("axis") % _rank(op.outputs[0]) <= first.axis))


@_rule("GatherV2 ResourceGather")
def _gather(op: Any, joins: Joins) -> Join:
    table, indices = joins[:2]
    if isinstance(table, Sizes) and _rank(op.inputs[1]) == 1:
        return _sizes([table.counts[i] for i in constant(op.inputs[1])])
    axis = _axes(op, 2, _rank(op.inputs[0]))[0] if op.type == "GatherV2" else 0
    if op.get_attr("batch_dims"):
        return ROWS if op.get_attr("batch_dims") > 0 and table == indices == ROWS else UNKNOWN
    if table is SAME and isinstance(indices, Rows):
        return Rows(axis + indices.axis)
    return table if isinstance(table, Rows) and table.axis < axis and indices is SAME else UNKNOWN


@_rule("ScatterNd UnsortedSegmentSum")
def _tally(op: Any, joins: Joins) -> Join:
    return SUM if list(joins) == [ROWS, ROWS, SAME] else UNKNOWN
