"""One step of the program, run on every replica over chunks of batches."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.feed.dataset import Lane
from kerasfleet.protocol import Kind, Step, Variable
from kerasfleet.trainer.library import Library
from kerasfleet.trainer.printing import Printing
from kerasfleet.trainer.replicas import Replicas
from kerasfleet.values import Array

# TensorFlow remembers a collective's keys for the life of the process, and a
# session may host many trainers. Its own keys count up from 1.
_group_keys = itertools.count(1 << 20)


class Groups:
    """A collective group for each plan, so that no key is ever used with two shapes."""

    def __init__(self) -> None:
        self._keys: dict[str, int] = {}

    def key(self, plan: str) -> int:
        if plan not in self._keys:
            self._keys[plan] = next(_group_keys)
        return self._keys[plan]


class ReplicatedStep:
    def __init__(
        self, step: Step, replicas: Replicas, lane: Lane, group_key: int, printing: Printing
    ) -> None:
        self.step = step
        self.lane = lane
        self._replicas = replicas
        self._group_key = group_key
        seeds = [1 + replicas.first + i for i in range(len(replicas.devices))]
        seeds = seeds if step.raw_random and replicas.deterministic else [0]
        self._libraries = [Library(step, replicas.communication, printing, seed) for seed in seeds]
        self._captures = [replicas.capture(captured) for captured in step.captures]
        variables = (captured for captured in step.captures if isinstance(captured, Variable))
        self.per_row = [v.key for v in variables if v.per_row and v.key in step.writes]
        self._chunks = iter(lane.dataset())
        # A collective in a loop is known by its turn, and workers would not chunk alike.
        self.takes_chunks = step.kind is not Kind.PREDICT and not replicas.in_cluster
        body = self._many_batches if self.takes_chunks else self._one_batch
        self._call = tf.function(body, autograph=False).get_concrete_function()
        self._outputs: list[list[Any]] = []

    def close(self) -> None:
        self.lane.close()
        for library in self._libraries:
            library.close()

    def run(self) -> int:
        """Runs the lane's next chunk, and returns how many batches it held."""
        count, self._outputs = self._call()
        return int(count)

    def skip(self) -> int:
        return len(next(self._chunks)[0])

    def sums(self) -> tuple[Array, ...]:
        """The latest outputs, each summed over the replicas."""
        parts = zip(*self._outputs, strict=True)
        return tuple(np.asarray(np.sum([t.numpy() for t in part], axis=0)) for part in parts)

    def rows(self, rows: int) -> tuple[Array, ...]:
        """The latest outputs, each joined over the replicas that had any of `rows`."""
        parts = zip(*self._outputs[: max(rows, 1)], strict=True)
        return tuple(np.concatenate([t.numpy() for t in part]) for part in parts)

    def _one_batch(self) -> tuple[Any, list[list[Any]]]:
        schedule, *arrays = next(self._chunks)
        return tf.constant(1), self._on_replicas(schedule[0], arrays)

    def _many_batches(self) -> tuple[Any, list[list[Any]]]:
        # A chunk of one batch takes this loop too: another graph might round
        # differently, and then results would depend on how batches happened to queue.
        schedule, *arrays = next(self._chunks)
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
        first, size = self._replicas.first, self._replicas.total
        inputs = []
        for replica, part in enumerate(tf.unstack(schedule)):
            start, stop, rows, total = tf.unstack(part)
            group = [rows, total, *map(tf.constant, (first + replica, size, self._group_key))]
            captures = [copies[replica] for copies in self._captures]
            inputs.append([*group, *(array[start:stop] for array in arrays), *captures])
        outputs: list[list[Any]] = [[] for _ in inputs]

        def on_replica(replica: int) -> None:
            library = self._libraries[replica % len(self._libraries)]
            outputs[replica] = library.call(inputs[replica])

        self._replicas.run(on_replica)
        return outputs
