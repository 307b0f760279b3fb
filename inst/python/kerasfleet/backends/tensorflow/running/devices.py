"""Sets a fresh process up for its devices, and as the session is set up."""

from __future__ import annotations

import sys
from collections import Counter

import tensorflow as tf

from kerasfleet.backends.running import MissingGpuError
from kerasfleet.wire.protocol import Start


def claim_devices(start: Start) -> None:
    """TensorFlow accepts this only before its first operation."""
    for path in start.op_libraries:
        try:
            tf.load_op_library(path)
        except tf.errors.OpError as error:  # The model may well not need it.
            print(f"Could not load {path}: {error.message}", file=sys.stderr, flush=True)
    numbers = [int(name.partition(":")[2]) for name in start.devices]
    if start.devices[0].startswith("GPU"):
        _claim_gpus(numbers, start.part_mb)
    else:
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * (1 + max(numbers)),
        )
    tf.config.experimental.enable_tensor_float_32_execution(start.tf32)
    if start.deterministic:
        tf.config.experimental.enable_op_determinism()


def local_names(start: Start) -> tuple[str, ...]:
    """What the trainer calls its devices. TensorFlow numbers the visible GPUs from 0."""
    if start.in_session or not start.devices[0].startswith("GPU"):
        return start.devices
    return tuple(f"GPU:{i}" for i in range(len(start.devices)))


def _claim_gpus(numbers: list[int], part_mb: float | None) -> None:
    """Hides all others. Given a GPU that it lacks, TensorFlow would use the CPU without a word."""
    gpus = tf.config.list_physical_devices("GPU")
    if max(numbers) >= len(gpus):
        raise MissingGpuError(max(numbers), len(gpus))
    counts = Counter(numbers)
    tf.config.set_visible_devices([gpus[number] for number in counts], "GPU")
    for number, count in counts.items():
        if len(counts) < len(numbers):
            part = tf.config.LogicalDeviceConfiguration(part_mb)
            tf.config.set_logical_device_configuration(gpus[number], [part] * count)
        else:
            tf.config.experimental.set_memory_growth(gpus[number], True)
