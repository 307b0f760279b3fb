"""Batch normalisation, whose statistics are those of the replica's rows or of the whole batch."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import Combiner, scaled
from kerasfleet.program.dialects import Keras3


class Statistics(enum.Enum):
    """What the layers that are not `synchronized` themselves normalise by."""

    OWN = "those of the replica's own rows"
    WHOLE = "those of the whole batch"
    MOVING = "the moving ones, which no row affects"


class Normalisation:
    """The methods `moments` and `fused` are hooks. `combiner` refuses inside control flow."""

    def __init__(
        self, dialect: Keras3, statistics: Statistics, combiner: Callable[[str], Combiner]
    ) -> None:
        self.uses_own_rows = False
        self._dialect = dialect
        self._statistics = statistics
        self._combiner = combiner

    def moments(self, original: Any, layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(layer, "synchronized", False) or self._statistics is Statistics.WHOLE:
            axes, keepdims, mask = self._dialect.moments_arguments(layer, *args, **kwargs)
            both = self._of_whole_batch(inputs, axes, mask)[:2]
            return both if keepdims else tuple(tf.squeeze(part, axes) for part in both)
        self.uses_own_rows = True
        own = original(layer, inputs, *args, **kwargs)
        if self._statistics is Statistics.OWN:
            return own
        moving = zip((layer.moving_mean, layer.moving_variance), own, strict=True)
        return tuple(tf.reshape(tf.cast(v, like.dtype), tf.shape(like)) for v, like in moving)

    def fused(self, original: Any, _module: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras 2 normalises images with TensorFlow's fused_batch_norm()."""
        if not kwargs.get("is_training", True):
            return original(None, *args, **kwargs)
        if self._statistics is Statistics.WHOLE:
            return self._fused_on_whole_batch(*args, **kwargs)
        self.uses_own_rows = True
        return original(None, *args, **kwargs | {"is_training": self._statistics is Statistics.OWN})

    def _fused_on_whole_batch(
        self, inputs: Any, scale: Any, offset: Any, *, mean: Any, variance: Any, **options: Any
    ) -> Any:
        rank = len(inputs.shape)
        channels = 1 if options["data_format"].startswith("NC") else rank - 1
        wide = tf.cast(inputs, scale.dtype)
        axes = [axis for axis in range(rank) if axis != channels]
        centre, spread, count = self._of_whole_batch(wide, axes, None)
        offset, scale = (tf.reshape(v, centre.shape) for v in (offset, scale))
        output = tf.nn.batch_normalization(wide, centre, spread, offset, scale, options["epsilon"])
        # As in the fused operation, the moving variance is the unbiased one.
        new = [tf.reshape(v, [-1]) for v in (centre, spread * count / tf.maximum(count - 1, 1))]
        if (factor := options.get("exponential_avg_factor")) is not None:
            new = [old + factor * (v - old) for old, v in zip((mean, variance), new, strict=True)]
        return tf.cast(output, inputs.dtype), *new

    def _of_whole_batch(self, inputs: Any, axes: Sequence[int], mask: Any) -> tuple[Any, Any, Any]:
        """The mean, the variance and the number of values, over the rows of all replicas."""
        combiner = self._combiner("synchronised batch normalisation")
        counted = tf.ones_like(inputs)
        if mask is not None:
            counted *= tf.cast(mask[..., None], inputs.dtype)
        counted = tf.stop_gradient(scaled(counted, combiner.active))
        shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)]

        def own_sum(values: Any) -> Any:
            return tf.reshape(tf.reduce_sum(values, axes), shape)

        total, count = combiner.sum([own_sum(inputs * counted), own_sum(counted)])
        mean = tf.math.divide_no_nan(total, count)
        (spread,) = combiner.sum([own_sum(tf.square(inputs - tf.stop_gradient(mean)) * counted)])
        return mean, tf.math.divide_no_nan(spread, count), count
