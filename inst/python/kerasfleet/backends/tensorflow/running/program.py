"""A step's code as one function of all the replicas. It holds nothing of any one model.

The variables and the batches are arguments of that function. So a model whose step has the same
code can call it too, and TensorFlow does not optimise or compile it again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.running.library import Adaptation, Library
from kerasfleet.backends.tensorflow.running.predictions import PackedRows
from kerasfleet.backends.tensorflow.running.printing import Printing
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.backends.tensorflow.running.xla import XlaStep
from kerasfleet.protocol import Kind, Step, Xla

# Batches are cut up here, so that each replica's rows go straight to its own device.
# TensorFlow would put an operation without a device on the first GPU.
HOST = "CPU:0"

Captures = list[list[Any]]
"""For each captured input of a step, what each replica passes."""

Call = Callable[[], tuple[Any, list[list[Any]]]]
"""Runs the next bundle. Returns the number of its batches, and their outputs."""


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
        self._graph = self._xla = None
        for library in self._libraries:
            library.close()

    def _on_host(self, runs: Any, captures: Captures) -> tuple[Any, list[list[Any]]]:
        with tf.device(HOST):
            return (self._predict_batches if self._predicts else self._run_batches)(runs, captures)

    def _through_xla(
        self, xla: XlaStep, runs: Any, captures: Captures
    ) -> tuple[int, list[list[Any]]]:
        """Returns the outputs of each batch if they are predictions, else of the last."""
        schedule, *arrays = next(runs)
        count, own = len(schedule), [copies[0] for copies in captures]
        parts = [tf.split(array, count) if count > 1 else [array] for array in arrays]
        with tf.device(self._replicas.devices[0]):
            outputs = [xla(batch, own) for batch in zip(*parts, strict=True)]
        return count, outputs if self._predicts else outputs[-1:]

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
        count, outputs = tf.while_loop(
            lambda i, _: i < tf.shape(schedule)[0],
            lambda i, _: (i + 1, self._on_replicas(schedule[i], arrays, captures)),
            (tf.constant(0), outputs),
            shape_invariants=(tf.TensorShape(()), any_shape),
            parallel_iterations=1,
        )
        return count, outputs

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
