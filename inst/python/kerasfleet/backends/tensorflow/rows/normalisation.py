"""Batch normalisation, whose statistics are those of the replica's rows or of the whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.rows.joins import SAME, Unknown
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.program.dialects import Keras3


class Normalisation:
    """The methods `moments` and `fused` are hooks. `synchronises` is `sync_batch_norm`."""

    def __init__(self, splitting: Splitting, dialect: Keras3, synchronises: bool) -> None:
        self._splitting = splitting
        self._dialect = dialect
        self._synchronises = synchronises

    def moments(self, original: Any, layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._synchronises or getattr(layer, "synchronized", False)):
            return tuple(map(self._as_if_same, original(layer, inputs, *args, **kwargs)))
        if not self._can_synchronise(inputs):
            return original(layer, inputs, *args, **kwargs)
        axes, keepdims, mask = self._dialect.moments_arguments(layer, *args, **kwargs)
        both = self._of_whole_batch(inputs, axes, mask)[:2]
        return both if keepdims else tuple(tf.squeeze(part, axes) for part in both)

    def fused(self, original: Any, _module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras 2 normalises images with TensorFlow's fused_batch_norm()."""
        is_training = kwargs.get("is_training", True) and tf.is_symbolic_tensor(inputs)
        if is_training and self._synchronises and self._can_synchronise(inputs):
            return self._fused_on_whole_batch(inputs, *args, **kwargs)
        output, *statistics = original(None, inputs, *args, **kwargs)
        if is_training and not self._synchronises:
            self._splitting.assume(output, self._splitting.join_of(inputs))
            statistics = list(map(self._as_if_same, statistics))
        return output, *statistics

    def _as_if_same(self, statistic: Any) -> Any:
        """The user has asked for each replica's own."""
        is_traced = tf.is_symbolic_tensor(statistic)
        return self._splitting.assume(statistic, SAME) if is_traced else statistic

    def _can_synchronise(self, inputs: Any) -> bool:
        """Replicas might take different branches, and would then wait for each other for ever."""
        splitting = self._splitting
        if splitting.is_local(inputs) and not splitting.at_top_level:
            deed = "takes the statistics of a batch inside a condition or a loop"
            splitting.doubts.add_difference(Unknown((tf.reduce_mean(inputs).op,)), deed)
        return splitting.is_local(inputs) and splitting.at_top_level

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
        counted = tf.ones_like(inputs)
        if mask is not None:
            counted *= tf.cast(mask[..., None], inputs.dtype)
        counted, totals = tf.stop_gradient(counted), self._splitting.totals
        shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)]

        def own_sum(values: Any) -> Any:
            return tf.reshape(tf.reduce_sum(values, axes), shape)

        total, count = totals([own_sum(inputs * counted), own_sum(counted)])
        mean = tf.math.divide_no_nan(total, count)
        (spread,) = totals([own_sum(tf.square(inputs - tf.stop_gradient(mean)) * counted)])
        return mean, tf.math.divide_no_nan(spread, count), count
