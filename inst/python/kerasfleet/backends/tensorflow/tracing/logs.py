"""Turns what a step returns into outputs that add up over the replicas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import scaled
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.program.logs import LogSources, MetricLog, flattened


def log_outputs(
    result: Any,
    results: Sequence[tuple[Any, Any, str | None]],
    splitting: Splitting | None,
) -> tuple[list[Any], LogSources]:
    """`results` has each tensor that is a metric's result, with that metric and its key."""
    outputs: list[Any] = []
    logs = result if isinstance(result, Mapping) else {}
    by_name: dict[str, MetricLog | int] = {}
    for name, value in dict(flattened(logs)).items():
        if source := next((MetricLog(m, key) for t, m, key in results if t is value), None):
            by_name[name] = source
            continue
        value = tf.cast(value, tf.float32)
        value = value if value.shape.is_fully_defined() else tf.reduce_mean(value)
        if splitting is not None:
            value = scaled(value, splitting.combiner.weight_for(splitting.join_of(value)))
        by_name[name] = len(outputs)
        outputs.append(value)
    return outputs, LogSources(by_name, set(logs))
