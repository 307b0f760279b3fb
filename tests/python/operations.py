"""Random uses of each operation that has a rule, on tensors with every kind of join.

A *recipe* makes its operands from a `Draw`. Its choices depend on the seed alone, so it does the
same to a placeholder, to a whole batch and to each replica's rows. Many choices are invalid.
"""

import random

import numpy as np
from tensorflow.python.framework import op_def_registry

from driving import tf

raw = tf.raw_ops
WIDTH = 200  # of the batch from which operands are cut
TABLE = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [5, 6]), -1)
VARIABLE = tf.Variable(np.arange(18, dtype="f4").reshape(3, 3, 2))


class Draw(random.Random):
    def __init__(self, seed, batch):
        super().__init__(seed)
        self.batch = batch
        self.n = tf.shape(batch)[0]

    def flag(self):
        return self.random() < 0.5

    def dims(self, least=1, most=3):
        """A shape in which None stands for the rows."""
        dims = [self.choice([1, 2, 2, 3]) for _ in range(self.randint(least, most))]
        dims[self.choice([0, self.randrange(len(dims))])] = None
        return dims

    def rows(self, dims, stacked=None):
        """Values between 0.1 and 0.9."""
        axis, others = dims.index(None), [size for size in dims if size]
        size, parts = int(np.prod(others)), []
        for _ in range(stacked or self.choice([1, 1, 1, 2])):
            start = self.randrange(WIDTH - size)
            parts.append(tf.reshape(self.batch[:, start : start + size], [-1, *others]))
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
        return tf.transpose(tf.concat(parts, 0) if parts[1:] else parts[0], order)

    def same(self, dims):
        dims = [size or self.choice([1, 1, 1, 2]) for size in dims]
        rng = np.random.default_rng(self.randrange(999))
        return tf.constant(rng.uniform(0.1, 0.9, dims), tf.float32)

    def like(self, dims, stacked=1):
        """A tensor of any join, which mostly goes with one of those `dims`."""
        kind = self.choice(["rows"] * 6 + ["same"] * 2 + ["total"] * 2 + ["moved", "shifted"])
        if kind == "same" or None not in dims:
            return self.same(dims)
        if kind == "total":
            return self.total([size or 1 for size in dims])
        if kind == "shifted":
            return self.rows(dims, stacked) + tf.reduce_mean(self.rows([None]))
        return self.rows(self.sample(dims, len(dims)) if kind == "moved" else dims, stacked)

    def total(self, dims):
        kind = self.choice(["mean", "sum", "count"])
        if kind == "count":
            return self.same(dims) * tf.cast(self.n, tf.float32)
        reduce = tf.reduce_mean if kind == "mean" else tf.reduce_sum
        return reduce(self.rows([None, *dims]), 0)

    def any(self, least=1, most=3):
        return self.like(self.dims(least, most), self.choice([1, 1, 2]))

    def several(self, count, least=1, most=3):
        dims, stacked = self.dims(least, most), self.choice([1, 1, 2])
        return [self.like(dims, self.choice([stacked] * 5 + [1])) for _ in range(count)]

    def size(self):
        return self.choice([self.n, self.n, 2 * self.n, self.n + self.n, 1, 2, 3])

    def shape(self, dims=None):
        dims = dims or self.dims()
        return tf.stack([size or self.choice([self.n, self.n, self.size()]) for size in dims])

    def axis(self, tensor, more=0):
        rank = len(tensor.shape) + more
        return self.randrange(-rank, rank)

    def images(self, *dims):
        return self.like([None, *(dims or (4, 4, 3))], self.choice([1, 2]))


def whole(tensor, below=3):
    return tf.cast(tensor * below, tf.int32)


def text(tensor):
    return tf.strings.as_string(whole(tensor, 9))


def complex_(tensor):
    return tf.complex(tensor, tensor * 2)


def plain(name):
    """The recipe for an operation that needs no settings but those below."""
    definition = op_def_registry.get(name)
    convert = next((to for names, to in CONVERSIONS.items() if name in names.split()), tf.identity)

    def recipe(d):
        names = [argument.name for argument in definition.input_arg]
        operands = map(convert, d.several(len(names)))
        return getattr(raw, name)(
            **dict(zip(names, operands, strict=True)), **SETTINGS.get(name, {})
        )

    return recipe


CONVERSIONS = {
    "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift": whole,
    "LogicalAnd LogicalNot LogicalOr": lambda x: x > 0.5,
    "Angle ComplexAbs Conj Imag Real": complex_,
    "Acosh": lambda x: x + 1,
    "StaticRegexReplace StringLower StringStrip StringToHashBucketFast StringToHashBucketStrong "
    "StringToNumber": text,
}
SETTINGS = {
    "Bucketize": {"boundaries": [0.3, 0.6]},
    "CheckNumerics": {"message": ""},
    "StaticRegexReplace": {"pattern": "[1-4]", "rewrite": "x"},
    "StringToHashBucketFast": {"num_buckets": 5},
    "StringToHashBucketStrong": {"num_buckets": 5, "key": [1, 2]},
}


def on(operand, function):
    """Calls `function(d, x)`."""
    return lambda d: function(d, operand(d))


def any_(function, least=1, most=3):
    return on(lambda d: d.any(least, most), function)


def images(function, *dims):
    return on(lambda d: d.images(*dims), lambda d, x: function(x))


def pair(function, least=1, most=3):
    return lambda d: function(*d.several(2, least, most))


def counts(function):
    return lambda d: function(tf.identity(d.size()), tf.identity(d.size()))


def one_of(*recipes):
    return lambda d: d.choice(recipes)(d)


def filled(recipe):
    """Uses a size, so that what is claimed of it matters."""
    return lambda d: tf.fill([recipe(d), 2], 1.0)


def reduction(name, convert=tf.identity):
    def recipe(d, x):
        axes = {d.axis(x) % len(x.shape) for _ in range(d.randint(1, 2))}
        return getattr(raw, name)(input=convert(x), axis=list(axes), keep_dims=d.flag())

    return any_(recipe)


def matrices(function):
    def recipe(d):
        dims = d.choice([[None, 2, 2], [2, None, 2, 2], [None, 2]])
        x, y = d.like(dims), d.like(dims)
        return function(tf.matmul(x, x, transpose_b=True) + tf.eye(2) if len(dims) > 2 else x, y)

    return recipe


def product(name):
    def recipe(d):
        dims = [2] * (2 if name == "MatMul" else d.randint(2, 3))
        x, y = (d.like(d.sample([None, *dims[1:]], len(dims))) for _ in range(2))
        if name == "MatMul":
            return raw.MatMul(a=x, b=y, transpose_a=d.flag(), transpose_b=d.flag())
        more = {"Tout": tf.float32} if name.endswith("3") else {}
        return getattr(raw, name)(x=x, y=y, adj_x=d.flag(), adj_y=d.flag(), **more)

    return recipe


def einsum(d):
    left, right = ("".join(d.sample("abc", d.randint(1, 3))) for _ in range(2))
    labels = sorted(set(left + right))
    result = "".join(d.sample(labels, d.randint(0, len(labels))))
    operands = [d.like([None if label == "a" else 2 for label in term]) for term in (left, right)]
    return raw.Einsum(inputs=operands, equation=f"{left},{right}->{result}")


def reshape(d):
    dims, stacked = d.dims(1, 4), d.choice([1, 1, 2])
    x, factors = d.like(dims, stacked), [*filter(None, dims), stacked]
    kept = d.sample(factors, d.randint(0, len(factors)))
    rest = int(np.prod(factors)) // int(np.prod(kept))
    kept.insert(d.choice([0, d.randint(0, len(kept))]), d.choice([-1, -1, d.n * rest]))
    return tf.reshape(x, kept + d.choice([[], [], [], [2]]))


def subscript(d, x):
    def entry():
        ranges = [slice(None)] * 4 + [slice(1, None), slice(None, None, -1), slice(None, 1)]
        by_rows = [slice(None, d.n), slice(d.n, None), slice(d.n, 2 * d.n), slice(0, 2 * d.n)]
        return d.choice([0, None, ..., *ranges, *by_rows])

    return x[tuple(entry() for _ in range(d.randint(1, 3)))]


def slice_(d, x):
    begin = [d.choice([0, 0, 0, 0, 1, d.n]) for _ in x.shape]
    return tf.slice(x, begin, [d.choice([-1, -1, -1, 1, d.n]) for _ in x.shape])


def gather(d):
    shared = d.choice([0, 0, 1])
    table = d.like(d.choice([[None, 3], [3, None], [3, 3], [None, 3, 3], [3, 3, None]]))
    indices = whole(d.like(d.choice([[None], [None, 2], [3, None], [3], [3, 2]])), 1.5)
    return raw.GatherV2(params=table, indices=indices, axis=d.axis(table), batch_dims=shared)


def pad(name, **settings):
    def recipe(d, x):
        paddings = [[d.choice([0, 0, 0, 1]) for _ in range(2)] for _ in x.shape]
        return getattr(raw, name)(input=x, paddings=paddings, **settings)

    return any_(recipe)


def lists(d):
    """A loop over the first axis of a tensor, with a state."""
    x = d.like(d.choice([[3, None, 2], [3, 2, None], [None, 2]]))
    given = tf.TensorArray(x.dtype, tf.shape(x)[0], clear_after_read=False).unstack(x)
    mix = d.choice([tf.tanh, tf.tanh, lambda v: v - tf.reduce_mean(v)])

    def turn(i, state, made):
        state = mix(state + given.read(i))
        return i + 1, state, made.write(i, state)

    start = 0, d.choice([x[0], tf.zeros_like(x[0])]), tf.TensorArray(x.dtype, tf.shape(x)[0])
    _, state, made = tf.while_loop(lambda i, *_: i < tf.shape(x)[0], turn, start)
    return state, made.stack()


def choice(d):
    x, y = d.several(2)
    return tf.cond(tf.reduce_sum(d.like([2, d.choice([None, 2, 2])])) > 2, lambda: x, lambda: y * 2)


def convolution(name, kernel, **settings):
    window = [1] * (len(kernel))
    settings = {"strides": window, "padding": "SAME", **settings}
    return lambda d: getattr(raw, name)(
        input=d.images(*[3] * (len(kernel) - 1)), filter=d.same(kernel), **settings
    )


def transposed(name, kernel):
    def recipe(d):
        x = d.images(*[3] * (len(kernel) - 1))
        return getattr(raw, name)(
            input_sizes=tf.stack([tf.shape(x)[0], *[3] * (len(kernel) - 1)]),
            filter=d.same(kernel),
            out_backprop=x,
            strides=[1] * len(kernel),
            padding="SAME",
        )

    return recipe


def pool(name, axes):
    window = {"ksize": [1, *[2] * axes, 1], "strides": [1] * (axes + 2), "padding": "VALID"}
    first = "value" if name == "AvgPool" else "input"
    return images(lambda x: getattr(raw, name)(**{first: x}, **window), *[3] * (axes + 1))


def warp(d):
    stacked = d.choice([1, 2])
    transforms = d.like([None, 8], stacked) * 0.1 + [1, 0, 0, 0, 1, 0, 0, 0]
    return raw.ImageProjectiveTransformV3(
        images=d.like([None, 4, 4, 3], stacked),
        transforms=transforms,
        output_shape=[4, 4],
        fill_value=0,
        interpolation="BILINEAR",
    )


def normalised(d):
    parts = [d.same([3]) for _ in range(4)]
    return tf.compat.v1.nn.fused_batch_norm(d.images(), *parts, is_training=d.flag())


def dilated(d):
    zeros = [[0, 0]]
    x = tf.space_to_batch(d.images(4, 2), [2], zeros) if d.flag() else d.images(2, 2)
    return x, tf.batch_to_space(x, [2], zeros)


def scores_and_labels(function):
    return lambda d: function(d.like([None, 3]), whole(d.like([None])))


def reversal(d):
    time_first = d.flag()
    x = d.like([3, None] if time_first else [None, 3])
    return tf.reverse_sequence(x, whole(d.like([None])), int(not time_first), int(time_first))


def of_shape(function):
    """Uses what `function` makes of a shape."""
    return lambda d: tf.fill(function(d, tf.shape(d.any(2, 3))), 1.0)


RECIPES = {
    "AddN": lambda d: raw.AddN(inputs=d.several(3)),
    "AddV2 on totals": one_of(
        filled(counts(tf.add)), lambda d: d.total([2]) + d.choice([0.0, 1.0])
    ),
    "AdjustContrastv2": images(lambda x: raw.AdjustContrastv2(images=x, contrast_factor=2.0)),
    "AdjustHue": images(lambda x: raw.AdjustHue(images=x, delta=0.2)),
    "AdjustSaturation": images(lambda x: raw.AdjustSaturation(images=x, scale=0.5)),
    **{name: reduction(name, lambda x: x > 0.5) for name in ("All", "Any")},
    **{name: reduction(name) for name in ("EuclideanNorm", "Max", "Min", "Prod", "Sum")},
    "Mean": one_of(reduction("Mean"), reduction("Mean"), reduction("Mean", whole)),
    "ArgMax": any_(lambda d, x: tf.argmax(x, d.axis(x))),
    "ArgMin": any_(lambda d, x: tf.argmin(x, d.axis(x))),
    **{name: pool(name, 2) for name in ("AvgPool", "MaxPool", "MaxPoolV2")},
    **{name: pool(name, 3) for name in ("AvgPool3D", "MaxPool3D")},
    **{name: product(name) for name in ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul")},
    "BatchToSpaceND": dilated,
    "BiasAdd": any_(lambda d, x: tf.nn.bias_add(x, d.like([2]), d.choice(["NHWC", "NCHW"])), 2),
    "Bitcast": any_(lambda d, x: tf.bitcast(x, d.choice([tf.int32, tf.int16]))),
    "BroadcastArgs": of_shape(
        lambda d, s: tf.broadcast_dynamic_shape(s, d.choice([s, [1], [2, 1]]))
    ),
    "BroadcastTo": on(
        Draw.dims, lambda d, dims: tf.broadcast_to(d.like(dims), d.shape([2, *dims]))
    ),
    "Cast": one_of(
        any_(lambda d, x: tf.cast(x * 3, d.choice([tf.int32, tf.float64, tf.bool]))),
        of_shape(lambda d, shape: tf.cast(shape, tf.int64)),
    ),
    "Cholesky": matrices(lambda x, _: tf.linalg.cholesky(x)),
    "ConcatV2": one_of(
        on(lambda d: d.several(2), lambda d, parts: tf.concat(parts, d.axis(parts[0]))),
        of_shape(lambda d, shape: tf.concat([[2], shape], 0)),
    ),
    "Conv2D": convolution("Conv2D", [2, 2, 3, 2]),
    "Conv2DBackpropInput": transposed("Conv2DBackpropInput", [2, 2, 3, 3]),
    "Conv3D": convolution("Conv3D", [2, 2, 2, 3, 2]),
    "Conv3DBackpropInputV2": transposed("Conv3DBackpropInputV2", [2, 2, 2, 3, 3]),
    "Cumprod": any_(lambda d, x: tf.math.cumprod(x, d.axis(x))),
    "Cumsum": any_(lambda d, x: tf.cumsum(x, d.axis(x))),
    "CumulativeLogsumexp": any_(lambda d, x: tf.math.cumulative_logsumexp(x, d.axis(x))),
    "DenseBincount": lambda d: raw.DenseBincount(
        input=whole(d.any(1, 2)), size=3, weights=tf.zeros([0]), binary_output=d.flag()
    ),
    "DepthToSpace": images(lambda x: tf.nn.depth_to_space(x, 2), 2, 2, 4),
    "DepthwiseConv2dNative": convolution("DepthwiseConv2dNative", [2, 2, 3, 2]),
    "Einsum": einsum,
    "EnsureShape": any_(lambda d, x: tf.ensure_shape(x, x.shape)),
    "ExpandDims": any_(lambda d, x: tf.expand_dims(x, d.axis(x, 1))),
    "ExtractImagePatches": images(
        lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1] * 4, [1] * 4, "VALID")
    ),
    **{
        name: any_(lambda d, x, name=name: getattr(tf.signal, name.lower())(complex_(x)))
        for name in ("FFT", "FFT2D", "IFFT", "IFFT2D")
    },
    "IRFFT": any_(lambda d, x: tf.signal.irfft(complex_(x), [2])),
    "IRFFT2D": any_(lambda d, x: tf.signal.irfft2d(complex_(x), [2, 2]), 2),
    "RFFT": any_(lambda d, x: tf.signal.rfft(x, [2])),
    "RFFT2D": any_(lambda d, x: tf.signal.rfft2d(x, [2, 2]), 2),
    "Fill": lambda d: tf.fill(d.shape(), d.choice([1.0, 1.0, tf.reduce_sum(d.any())])),
    "FloorDiv on sizes": filled(counts(lambda a, b: a * 2 // b)),
    "FusedBatchNormV3": normalised,
    "GatherNd": lambda d: tf.gather_nd(d.like([3, 3]), whole(d.any(2, 3))),
    "GatherV2": one_of(gather, gather, of_shape(lambda d, shape: tf.gather(shape, [1, 0]))),
    "HSVToRGB": images(tf.image.hsv_to_rgb),
    "RGBToHSV": images(tf.image.rgb_to_hsv),
    "If": choice,
    "ImageProjectiveTransformV3": warp,
    "InTopKV2": scores_and_labels(lambda x, labels: tf.math.in_top_k(labels, x, 1)),
    "LRN": images(tf.nn.local_response_normalization),
    "LogMatrixDeterminant": matrices(lambda x, _: raw.LogMatrixDeterminant(input=x)),
    "LookupTableFindV2": any_(lambda d, x: TABLE.lookup(whole(x))),
    **{
        name: pair(
            lambda x, y, name=name: getattr(raw, name)(sorted_inputs=tf.cumsum(x, 1), values=y),
            2,
            2,
        )
        for name in ("LowerBound", "UpperBound")
    },
    "MatrixBandPart": any_(lambda d, x: tf.linalg.band_part(x, 0, -1), 2),
    "MatrixDeterminant": matrices(lambda x, _: tf.linalg.det(x)),
    "MatrixDiagPartV3": any_(lambda d, x: tf.linalg.diag_part(x), 2),
    "MatrixDiagV3": any_(lambda d, x: tf.linalg.diag(x)),
    "MatrixInverse": matrices(lambda x, _: tf.linalg.inv(x)),
    "MatrixSolve": matrices(tf.linalg.solve),
    "MatrixTriangularSolve": matrices(tf.linalg.triangular_solve),
    "Maximum on sizes": filled(counts(tf.maximum)),
    "MirrorPad": pad("MirrorPad", mode="SYMMETRIC"),
    "Mul on totals": one_of(filled(counts(tf.multiply)), lambda d: d.total([2]) * d.total([2])),
    "OneHot": any_(lambda d, x: tf.one_hot(whole(x), 3, axis=d.randint(-1, len(x.shape)))),
    "Pack": on(lambda d: d.several(2), lambda d, parts: tf.stack(parts, d.axis(parts[0], 1))),
    "Pad": pad("Pad"),
    "PadV2": pad("PadV2", constant_values=2.0),
    "Prod of a shape": filled(lambda d: tf.reduce_prod(tf.shape(d.any()))),
    "RealDiv on totals": lambda d: d.total([2]) / d.total([2]),
    "RegexReplace": any_(lambda d, x: raw.RegexReplace(input=text(x), pattern="1", rewrite="x")),
    "Reshape": reshape,
    **{
        name: images(lambda x, name=name: getattr(raw, name)(images=x, size=[3, 5]))
        for name in ("ResizeArea", "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor")
    },
    "ResourceGather": any_(lambda d, x: tf.gather(VARIABLE, whole(x, 1.5))),
    "ReverseSequence": reversal,
    "ReverseV2": any_(lambda d, x: tf.reverse(x, [d.axis(x)])),
    "Roll": any_(lambda d, x: tf.roll(x, 1, d.axis(x))),
    "ScaleAndTranslate": images(lambda x: tf.image.resize(x, [3, 5], "lanczos3")),
    "ScatterNd": lambda d: tf.scatter_nd(whole(d.like([None, 1])), d.like([None, 2]), [9, 2]),
    "Select": on(
        lambda d: d.several(3),
        lambda d, p: raw.Select(condition=d.choice([p[0], d.like([None])]) > 0.5, x=p[1], y=p[2]),
    ),
    "SelectV2": on(lambda d: d.several(3), lambda d, p: tf.where(p[0] > 0.5, p[1], p[2])),
    "ShapeN": lambda d: [tf.fill(shape, 1.0) for shape in tf.shape_n([d.any(), d.any()])],
    "Size": filled(lambda d: tf.size(d.any())),
    "Slice": one_of(any_(slice_), any_(slice_), of_shape(lambda d, s: tf.slice(s, [1], [-1]))),
    "SoftmaxCrossEntropyWithLogits": pair(
        lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y), 2, 2
    ),
    "SpaceToDepth": images(lambda x: tf.nn.space_to_depth(x, 2)),
    "SparseSoftmaxCrossEntropyWithLogits": scores_and_labels(
        lambda x, labels: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)
    ),
    "Split": any_(lambda d, x: tf.split(x, 2, d.axis(x))),
    "SplitV": one_of(
        any_(lambda d, x: tf.split(x, [1, -1], d.axis(x))),
        of_shape(lambda d, s: tf.split(s, [1, s.shape[0] - 1])[d.flag()]),
    ),
    "Squeeze": any_(lambda d, x: tf.squeeze(x, d.choice([None, [d.axis(x)], [d.axis(x)]]))),
    "StridedSlice": one_of(any_(subscript), any_(subscript), of_shape(lambda d, s: s[::-1])),
    "StringJoin": pair(lambda x, y: tf.strings.join([text(x), text(y)])),
    "Tile": one_of(
        any_(lambda d, x: tf.tile(x, [d.choice([1, 2]) for _ in x.shape])),
        on(Draw.dims, lambda d, dims: tf.tile(d.same(dims), d.shape(dims))),
    ),
    "TopKV2": any_(lambda d, x: tuple(tf.math.top_k(x, 1))),
    "Transpose": any_(lambda d, x: tf.transpose(x, d.sample(range(len(x.shape)), len(x.shape)))),
    "Unpack": one_of(
        any_(lambda d, x: tf.unstack(x, 2, d.axis(x))),
        of_shape(lambda d, shape: tf.unstack(shape)[::-1]),
    ),
    "UnsortedSegmentSum": lambda d: tf.math.unsorted_segment_sum(
        d.like([None, 2]), whole(d.like([None])), 9
    ),
    "While": lists,
}
