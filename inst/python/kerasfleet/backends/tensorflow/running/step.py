"""One step of a model, run on every replica over bundles of batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Array, Copies, Role
from kerasfleet.backends.tensorflow.running.dataset import run_dataset
from kerasfleet.backends.tensorflow.running.predictions import unpack_rows
from kerasfleet.backends.tensorflow.running.program import HOST, ReplicatedProgram
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.feed.runs import RunQueue
from kerasfleet.wire.protocol import Predictions, RunStep, Step, Variable


@dataclass(frozen=True)
class Ran:
    """`results` are as a `Call` returns them. A graph's predictions are packed."""

    results: list[list[Any]]
    is_packed: bool
    good: int | None

    def is_over(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def outputs(self) -> tuple[Array, ...]:
        parts = zip(*self.results, strict=True)
        return tuple(np.asarray(np.sum([t.numpy() for t in part], axis=0)) for part in parts)

    def good_batches(self) -> int | None:
        return self.good

    def predictions(self) -> Predictions:
        if self.is_packed:
            return tuple(unpack_rows(*packed) for packed in self.results)
        return tuple([t.numpy() for t in output] for output in zip(*self.results, strict=True))


class ReplicatedStep:
    def __init__(
        self, step: Step, program: ReplicatedProgram, replicas: Strategy, queue: RunQueue
    ) -> None:
        self._queue = queue
        self._replicas = replicas
        captures = [replicas.capture(captured) for captured in step.captures]
        variables = (captured for captured in step.captures if isinstance(captured, Variable))
        self._per_row = [v.key for v in variables if v.per_row and v.key in step.writes]
        with tf.device(HOST):
            self._runs = iter(run_dataset(queue, step.batch, len(replicas.devices), replicas.rank))
        self._call = program.bind(self._runs, captures)
        self._is_packed = program.packs_predictions

    def close(self) -> None:
        self._queue.close()

    def start(self, run: RunStep) -> Ran:
        """TensorFlow queues a GPU's work by itself, and has no call that returns any earlier."""
        keys = self._per_row if run.rows < len(self._replicas.devices) else []
        before = self._replicas.read(keys)
        with tf.device(HOST):
            count, outputs = self._call()
        good = int(count)  # Waits for the devices.
        for key, after in self._replicas.read(keys).items():
            role = self._replicas.variables[key].role
            self._replicas.write(key, _without_spare_rows(before[key], after, run.rows, role))
        return Ran(outputs, self._is_packed, good if good < run.batches else None)

    def skip(self) -> None:
        next(self._runs)


def _without_spare_rows(before: Copies, after: Copies, active: int, role: Role) -> Copies:
    """A variable's copies after a step in which only the first `active` replicas had rows.

    The others keep their part of a sum. Of an average they take the active replicas' change,
    since they would otherwise dilute it.
    """
    if role is not Role.AVERAGED or not active:
        return after[:active] + before[active:]
    change = np.mean(after[:active], axis=0) - np.mean(before[:active], axis=0)
    return after[:active] + tuple((old + change).astype(old.dtype) for old in before[active:])
