"""One step of the program, run on every replica over bundles of batches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.backends.tensorflow.running.dataset import run_dataset
from kerasfleet.backends.tensorflow.running.library import Adaptation, Library
from kerasfleet.backends.tensorflow.running.predictions import PackedRows, unpack_rows
from kerasfleet.backends.tensorflow.running.printing import Printing
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.backends.tensorflow.running.xla import XlaStep
from kerasfleet.feed.runs import RunQueue
from kerasfleet.protocol import Kind, Predictions, RunStep, Step, Variable, Xla
from kerasfleet.values import Array, Copies, Role

# Batches are cut up here, so that each replica's rows go straight to its own device.
# TensorFlow would put an operation without a device on the first GPU.
_HOST = "CPU:0"


@dataclass(frozen=True)
class _Ran:
    """`results` are as `_call` returns them. A graph's predictions are packed."""

    results: list[list[Any]]
    is_packed: bool

    def is_over(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def outputs(self) -> tuple[Array, ...]:
        parts = zip(*self.results, strict=True)
        return tuple(np.asarray(np.sum([t.numpy() for t in part], axis=0)) for part in parts)

    def predictions(self) -> Predictions:
        if self.is_packed:
            return tuple(unpack_rows(*packed) for packed in self.results)
        return tuple([t.numpy() for t in output] for output in zip(*self.results, strict=True))


class ReplicatedStep:
    def __init__(
        self, step: Step, replicas: Strategy, queue: RunQueue, group_key: int, printing: Printing
    ) -> None:
        self._step = step
        self._queue = queue
        self._replicas = replicas
        self._group_key = group_key
        seeds = [1 + replicas.first + i for i in range(len(replicas.devices))]
        seeds = seeds if step.raw_random and replicas.deterministic else [0]
        strict = replicas.deterministic and "GPU" in replicas.devices[0]
        self._libraries = [
            Library(step, Adaptation(replicas.communication, printing.redirect, strict, seed))
            for seed in seeds
        ]
        self._captures = [replicas.capture(captured) for captured in step.captures]
        variables = (captured for captured in step.captures if isinstance(captured, Variable))
        self._per_row = [v.key for v in variables if v.per_row and v.key in step.writes]
        with tf.device(_HOST):
            self._runs = iter(run_dataset(queue, step.batch, len(replicas.devices), replicas.rank))
        xla = step.xla.under(deterministic_on_gpu=strict)
        self._predicts = step.kind is Kind.PREDICT
        self._is_graph = not xla
        self._call = self._through_xla(xla) if xla else self._as_graph()

    def close(self) -> None:
        self._queue.close()
        for library in self._libraries:
            library.close()

    def start(self, run: RunStep) -> _Ran:
        """TensorFlow queues a GPU's work by itself, and has no call that returns any earlier."""
        keys = self._per_row if run.rows < len(self._replicas.devices) else []
        before = self._replicas.read(keys)
        with tf.device(_HOST):
            count, outputs = self._call()
        int(count)  # Waits for the devices.
        for key, after in self._replicas.read(keys).items():
            role = self._replicas.variables[key].role
            self._replicas.write(key, _without_spare_rows(before[key], after, run.rows, role))
        return _Ran(outputs, self._is_graph)

    def skip(self) -> None:
        next(self._runs)

    def _as_graph(self) -> Any:
        body = self._predict_batches if self._predicts else self._run_batches

        def on_host() -> tuple[Any, list[list[Any]]]:
            with tf.device(_HOST):
                return body()

        return tf.function(on_host, autograph=False).get_concrete_function()

    def _through_xla(self, xla: Xla) -> Any:
        """Its calls return the outputs of each batch if they are predictions, else of the last."""

        def body(*arrays: Any) -> list[Any]:
            rows = tf.shape(arrays[0])[0]
            return self._libraries[0].call(self._inputs(0, [rows, rows, tf.constant(0)], arrays))

        specs = [tf.TensorSpec(type_.shape, type_.dtype) for type_ in self._step.batch]
        compiled = XlaStep(body, specs, optional=xla is Xla.AUTO)

        def call() -> tuple[int, list[list[Any]]]:
            schedule, *arrays = next(self._runs)
            count = len(schedule)
            parts = [tf.split(array, count) if count > 1 else [array] for array in arrays]
            with tf.device(self._replicas.devices[0]):
                outputs = list(map(compiled, zip(*parts, strict=True)))
            return count, outputs if self._predicts else outputs[-1:]

        return call

    def _inputs(self, replica: int, share: list[Any], arrays: Iterable[Any]) -> list[Any]:
        """`share` has the `rows`, `total` and `start` of the replica's `Group`."""
        place = self._replicas.first + replica, self._replicas.total, self._group_key
        captures = [copies[replica] for copies in self._captures]
        return [*share, *map(tf.constant, place), *arrays, *captures]

    def _predict_batches(self) -> tuple[Any, list[list[Any]]]:
        """Returns each output's rows, as `PackedRows` has them."""
        schedule, *arrays = next(self._runs)
        count, replicas = tf.shape(schedule)[0], len(self._replicas.devices)

        def body(i: Any, collected: list[PackedRows]) -> tuple[Any, list[PackedRows]]:
            for replica, outputs in enumerate(self._on_replicas(schedule[i], arrays)):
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

    def _run_batches(self) -> tuple[Any, list[list[Any]]]:
        """Returns each replica's outputs for the last batch."""
        # A single batch takes this loop too: another graph might round
        # differently, and then results would depend on how batches were bundled.
        schedule, *arrays = next(self._runs)
        outputs = [
            [tf.zeros(()) for _ in self._libraries[0].output_types] for _ in self._replicas.devices
        ]
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), outputs)
        count, outputs = tf.while_loop(
            lambda i, _: i < tf.shape(schedule)[0],
            lambda i, _: (i + 1, self._on_replicas(schedule[i], arrays)),
            (tf.constant(0), outputs),
            shape_invariants=(tf.TensorShape(()), any_shape),
            parallel_iterations=1,
        )
        return count, outputs

    def _on_replicas(self, schedule: Any, arrays: list[Any]) -> list[list[Any]]:
        inputs = []
        for replica, part in enumerate(tf.unstack(schedule)):
            start, stop, *share = tf.unstack(part)
            inputs.append(self._inputs(replica, share, (a[start:stop] for a in arrays)))
        outputs: list[list[Any]] = [[] for _ in inputs]

        def on_replica(replica: int) -> None:
            library = self._libraries[replica % len(self._libraries)]
            outputs[replica] = library.call(inputs[replica])

        self._replicas.run(on_replica)
        return outputs


def _without_spare_rows(before: Copies, after: Copies, active: int, role: Role) -> Copies:
    """A variable's copies after a step in which only the first `active` replicas had rows.

    The others keep their part of a sum. Of an average they take the active replicas' change,
    since they would otherwise dilute it.
    """
    if role is not Role.AVERAGED or not active:
        return after[:active] + before[active:]
    change = np.mean(after[:active], axis=0) - np.mean(before[:active], axis=0)
    return after[:active] + tuple((old + change).astype(old.dtype) for old in before[active:])
