"""A step's code as one function of all the replicas. It holds nothing of any one model.

The variables and the batches are arguments of that function. So a model whose step has the same
code can call it too, and TensorFlow does not optimise or compile it again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.arrays.values import Role
from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.running.library import Adaptation, Library
from kerasfleet.backends.tensorflow.running.predictions import PackedRows
from kerasfleet.backends.tensorflow.running.printing import Printing
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.backends.tensorflow.running.xla import XlaStep
from kerasfleet.wire.protocol import LEAST_LOSS_SCALE, Kind, Step, Variable, Xla

# Batches are cut up here, so that each replica's rows go straight to its own device.
# TensorFlow would put an operation without a device on the first GPU.
HOST = "CPU:0"

Captures = list[list[Any]]
"""For each captured input of a step, what each replica passes."""

Call = Callable[[], tuple[Any, list[list[Any]]]]
"""Runs the next bundle. Returns the number of its first batches that were good, and their outputs.

Unless the step watches each of them, all count as good.
"""


class ReplicatedProgram:
    def __init__(self, step: Step, replicas: Strategy, group_key: int, printing: Printing) -> None:
        self._replicas = replicas
        self._group_key = group_key
        seeds = [1 + replicas.first + i for i in range(len(replicas.devices))]
        seeds = seeds if step.raw_random and replicas.deterministic else [0]
        strict = replicas.deterministic and "GPU" in replicas.devices[0]
        self._libraries = [
            Library(step, Adaptation(replicas.communication, printing.redirect, strict, seed))
            for seed in seeds
        ]
        self._predicts = step.kind is Kind.PREDICT
        self._watched = {
            place: captured
            for place, captured in enumerate(step.captures)
            if isinstance(captured, Variable) and captured.key in step.watched_by_devices
        }
        self._scale = step.scale
        self._count_good_once: Any = None  # `_count_good` as a graph, for the steps that XLA runs
        self._graph: Any = None  # traced for the first model, unless XLA runs the step
        self._xla: XlaStep | None = None
        if xla := step.xla.under(deterministic_on_gpu=strict):
            specs = [tf.TensorSpec(type_.shape, type_.dtype) for type_ in step.batch]
            self._xla = XlaStep(self._one_batch, specs, optional=xla is Xla.AUTO)
        self.packs_predictions = not xla
        self.has_hidden_state = self._libraries[0].has_hidden_state

    def bind(self, runs: Any, captures: Captures) -> Call:
        """Joins the program to one model's `captures`, and to an iterator of `run_dataset`."""
        if self._xla is not None:
            return partial(self._through_xla, self._xla, runs, captures)
        if self._graph is None:
            function = tf.function(self._on_host, autograph=False)
            self._graph = function.get_concrete_function(runs, captures)
        inputs = tf.nest.flatten([runs, captures], expand_composites=True)
        return partial(private.call_with_tensors, self._graph, inputs)

    def close(self) -> None:
        self._graph = self._xla = self._count_good_once = None
        for library in self._libraries:
            library.close()

    def _on_host(self, runs: Any, captures: Captures) -> tuple[Any, list[list[Any]]]:
        with tf.device(HOST):
            return (self._predict_batches if self._predicts else self._run_batches)(runs, captures)

    def _through_xla(
        self, xla: XlaStep, runs: Any, captures: Captures
    ) -> tuple[Any, list[list[Any]]]:
        """Returns the outputs of each batch if they are predictions, else of the last."""
        schedule, *arrays = next(runs)
        count, own = len(schedule), [copies[0] for copies in captures]
        parts = [tf.split(array, count) if count > 1 else [array] for array in arrays]
        outputs = []
        with tf.device(self._replicas.devices[0]):
            good = tf.constant([0.0, 1.0]) if self._watched else None
            for batch in zip(*parts, strict=True):
                outputs.append(xla(batch, own))
                if self._watched:
                    self._count_good_once = self._count_good_once or tf.function(
                        self._count_good, autograph=False
                    ).get_concrete_function(good, own)
                    good = private.call_with_tensors(self._count_good_once, [good, *own])
        return count if good is None else good[0], outputs if self._predicts else outputs[-1:]

    def _count_good(self, good: Any, own: list[Any], captures: Captures | None = None) -> Any:
        """Adds a step to `good`: the number of good steps so far, and 1 for as long as all were.

        These are floats, since TensorFlow keeps whole numbers on the host, which would then wait.
        `own` has the first replica's captures. Of a sum, all `captures` have a part.
        """
        with tf.device(self._replicas.devices[0]):
            are_good = []
            for place, variable in self._watched.items():
                is_sum = variable.role is Role.SUMMED
                for handle in captures[place] if captures and is_sum else [own[place]]:
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.type.dtype)
                    are_good.append(tf.reduce_all(tf.math.is_finite(value)))
                    if variable.key == self._scale:
                        are_good.append(value >= LEAST_LOSS_SCALE)
            still_good = good[1] * tf.cast(tf.reduce_all(are_good), tf.float32)
            return tf.stack([good[0] + still_good, still_good])

    def _one_batch(self, arrays: list[Any], own: list[Any]) -> list[Any]:
        rows, captures = tf.shape(arrays[0])[0], [[tensor] for tensor in own]
        share = [rows, rows, tf.constant(0)]
        return self._libraries[0].call(self._inputs(0, share, arrays, captures))

    def _inputs(
        self, replica: int, share: list[Any], arrays: Iterable[Any], captures: Captures
    ) -> list[Any]:
        """`share` has the `rows`, `total` and `start` of the replica's `Group`."""
        place = self._replicas.first + replica, self._replicas.total, self._group_key
        own = [copies[replica] for copies in captures]
        return [*share, *map(tf.constant, place), *arrays, *own]

    def _predict_batches(self, runs: Any, captures: Captures) -> tuple[Any, list[list[Any]]]:
        """Returns each output's rows, as `PackedRows` has them."""
        schedule, *arrays = next(runs)
        count, replicas = tf.shape(schedule)[0], len(self._replicas.devices)

        def body(i: Any, collected: list[PackedRows]) -> tuple[Any, list[PackedRows]]:
            for replica, outputs in enumerate(self._on_replicas(schedule[i], arrays, captures)):
                place, counts = i * replicas + replica, schedule[i, replica, 2] > 0
                pairs = zip(collected, outputs, strict=True)
                collected = [rows.with_piece(place, output, counts) for rows, output in pairs]
            return i + 1, collected

        types = self._libraries[0].output_types
        empty = [PackedRows.empty(dtype, count * replicas) for dtype in types]
        done, collected = tf.while_loop(
            lambda i, _: i < count, body, (tf.constant(0), empty), parallel_iterations=1
        )
        return done, [rows.tensors() for rows in collected]

    def _run_batches(self, runs: Any, captures: Captures) -> tuple[Any, list[list[Any]]]:
        """Returns each replica's outputs for the last batch."""
        # A single batch takes this loop too: another graph might round
        # differently, and then results would depend on how batches were bundled.
        schedule, *arrays = next(runs)
        outputs = [
            [tf.zeros(()) for _ in self._libraries[0].output_types] for _ in self._replicas.devices
        ]
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), outputs)
        own = [copies[0] for copies in captures]

        def body(i: Any, _: Any, good: list[Any]) -> tuple[Any, Any, list[Any]]:
            outputs = self._on_replicas(schedule[i], arrays, captures)
            return i + 1, outputs, [self._count_good(each, own, captures) for each in good]

        good = [tf.constant([0.0, 1.0])] if self._watched else []
        count, outputs, good = tf.while_loop(
            lambda i, *_: i < tf.shape(schedule)[0],
            body,
            (tf.constant(0), outputs, good),
            shape_invariants=(tf.TensorShape(()), any_shape, [each.shape for each in good]),
            parallel_iterations=1,
        )
        return good[0][0] if good else count, outputs

    def _on_replicas(self, schedule: Any, arrays: list[Any], captures: Captures) -> list[list[Any]]:
        inputs = []
        for replica, part in enumerate(tf.unstack(schedule)):
            start, stop, *share = tf.unstack(part)
            inputs.append(self._inputs(replica, share, (a[start:stop] for a in arrays), captures))
        outputs: list[list[Any]] = [[] for _ in inputs]

        def on_replica(replica: int) -> None:
            library = self._libraries[replica % len(self._libraries)]
            outputs[replica] = library.call(inputs[replica])

        self._replicas.run(on_replica)
        return outputs
