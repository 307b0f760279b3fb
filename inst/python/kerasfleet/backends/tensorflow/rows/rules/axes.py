"""Rules for operations that compute along some axes, and treat the others alike."""

from __future__ import annotations

import math
from typing import Any

from kerasfleet.backends.tensorflow.rows.constants import constant, known_sizes
from kerasfleet.backends.tensorflow.rows.joins import (
    MEAN,
    SAME,
    SUM,
    Count,
    Join,
    Rows,
    Shifted,
    Sizes,
)
from kerasfleet.backends.tensorflow.rows.rules.table import (
    Joins,
    aligned,
    axes_in,
    first_only,
    linear,
    need,
    need_same,
    rank,
    rows_in_shape,
    rows_of,
    rule,
    times,
)


@rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(op: Any, joins: Joins) -> Join:
    first, tensor = joins[0], op.inputs[0]
    need_same(joins[1:])
    # The mean of whole numbers is rounded.
    is_linear = op.type == "Sum" or (op.type == "Mean" and tensor.dtype.is_floating)
    if isinstance(first, Sizes):
        need(op.type == "Prod" and rank(op.outputs[0]) == 0)
        rows = rows_in_shape(tensor, first)
        others = [size for axis, size in enumerate(known_sizes(tensor)) if axis != rows.axis]
        return times(rows.count, math.prod(size or 0 for size in others))
    if not isinstance(first, Rows | Shifted):
        need(is_linear)
        return linear(first)
    rows = first.rows if isinstance(first, Shifted) else first
    axes = axes_in(op, 1, rank(tensor))
    need(is_linear or (rows is first and rows.axis not in axes))
    if rows.axis in axes:
        return SUM if op.type == "Sum" else MEAN
    keeps_axes = rank(op.outputs[0]) == rank(tensor)
    left = rows if keeps_axes else rows.at(rows.axis - sum(axis < rows.axis for axis in axes))
    return left if rows is first else Shifted(left)


@rule("L2Loss")
def _half_the_sum_of_squares(op: Any, joins: Joins) -> Join:
    rows_of(joins[0])
    return SUM


@rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along_given_axes(op: Any, joins: Joins) -> Join:
    def of_rows(rows: Rows) -> Join:
        need(rows.axis not in axes_in(op, len(joins) - 1, rank(op.inputs[0])))
        return rows

    need(isinstance(joins[0], Rows) or op.type in ("Cumsum", "ReverseV2", "Roll"))
    return first_only(joins, of_rows)


def _before_the_last(count: int, op: Any, joins: Joins) -> Rows:
    """The rule of an operation that works on the last axes of its first input."""
    need_same(joins[1:])
    need(rows_of(joins[0]).axis < rank(op.inputs[0]) - count)
    return rows_of(joins[0])


@rule("FFT HSVToRGB IFFT IRFFT LogSoftmax RFFT RGBToHSV Softmax TopKV2")
def _vector_by_vector(op: Any, joins: Joins) -> Join:
    return _before_the_last(1, op, joins)


@rule("MatrixDiagV3")
def _diagonal_matrices(op: Any, joins: Joins) -> Join:
    need(rank(op.outputs[0]) > rank(op.inputs[0]))  # The operation then makes one diagonal.
    return _before_the_last(1, op, joins)


@rule(
    """Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant
    MatrixDiagPartV3 MatrixInverse RFFT2D"""
)
def _matrix_by_matrix(op: Any, joins: Joins) -> Join:
    return _before_the_last(2, op, joins)


@rule("MatrixSolve MatrixTriangularSolve")
def _solution(op: Any, joins: Joins) -> Join:
    need(rank(op.inputs[0]) == rank(op.inputs[1]))
    return _before_the_last(2, op, [aligned(joins)])


def _on_first_axis(joins: Joins) -> Rows:
    rows = aligned(joins)
    need(rows.axis == 0)
    return rows


@rule(
    """AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv2D Conv3D DepthToSpace
    DepthwiseConv2dNative ExtractImagePatches LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth"""
)
def _image_by_image(op: Any, joins: Joins) -> Join:
    need_same(joins[1:])
    need(rank(op.inputs[0]) > 3)
    return _on_first_axis(joins[:1])


@rule("FusedBatchNormV3")
def _normalisation_by_stored_statistics(op: Any, joins: Joins) -> list[Join]:
    need_same(joins[1:])
    need(not op.get_attr("is_training"))
    return [_on_first_axis(joins[:1]), SAME, SAME]


@rule("ImageProjectiveTransformV3")
def _warp(op: Any, joins: Joins) -> Join:
    need_same(joins[2:])
    has_one_transform = joins[1] is SAME and op.inputs[1].shape[0] == 1
    return _on_first_axis(joins[: 1 if has_one_transform else 2])


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: Any, joins: Joins) -> Join:
    shape, kernel, images = joins
    need(kernel is SAME and rows_in_shape(op.inputs[0], shape).axis == 0)
    return _on_first_axis([images])


@rule("BatchToSpaceND SpaceToBatchND")
def _dilation(op: Any, joins: Joins) -> Join:
    """A dilated convolution stacks one batch for each offset in a block."""
    need_same(joins[1:])
    count, offsets = _on_first_axis(joins[:1]).count, int(constant(op.inputs[1]).prod())
    if op.type == "SpaceToBatchND":
        return Rows(0, Count(count.each and count.each * offsets, count.stacked * offsets))
    need(count.stacked % offsets == 0)
    return Rows(0, Count(count.each and count.each // offsets, count.stacked // offsets))


@rule(
    "InTopKV2 LowerBound SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits "
    "UpperBound"
)
def _pairs_of_rows(op: Any, joins: Joins) -> Join:
    need_same(joins[2:])
    return _on_first_axis(joins[:2])


@rule("DenseBincount")
def _counts_of_each_row(op: Any, joins: Joins) -> Join:
    values, size, weights = joins
    is_weighted = op.inputs[2].shape.num_elements() != 0
    need(size is SAME)
    rows = aligned([values, weights] if is_weighted else [values])
    if rank(op.inputs[0]) == 2:
        return _on_first_axis([rows])
    need(not op.get_attr("binary_output"))
    return SUM


@rule("ReverseSequence")
def _reversal(op: Any, joins: Joins) -> Join:
    rows = aligned([joins[0], rows_of(joins[1]).at(op.get_attr("batch_dim"))])
    need(rows.axis != op.get_attr("seq_dim"))
    return rows


@rule("CudnnRNNV3")
def _recurrent_layer_of_cudnn(op: Any, joins: Joins) -> list[Join]:
    """The sequences have their rows on one of the first two axes, and the states on that too."""
    sequences, hidden, cell, weights, lengths = joins
    axis, has_cell = int(op.get_attr("time_major")), op.get_attr("rnn_mode") == b"lstm"
    need(weights is SAME and op.get_attr("dropout") == 0)
    rows = aligned([sequences, hidden, rows_of(lengths).at(axis), *[cell] * has_cell])
    return [rows] * (2 + has_cell)


@rule("ScatterNd UnsortedSegmentSum")
def _tally(op: Any, joins: Joins) -> Join:
    need(joins[2] is SAME and rank(op.inputs[0]) > (op.type == "ScatterNd"))
    _on_first_axis(joins[:2])
    return SUM
