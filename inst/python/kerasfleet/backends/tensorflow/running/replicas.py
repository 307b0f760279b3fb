"""The TensorFlow backend in the trainer; `backends/running.py` says what each method is for."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping

import tensorflow as tf

from kerasfleet.backends.room import Room
from kerasfleet.backends.running import Held
from kerasfleet.backends.tensorflow.running.devices import claim_devices
from kerasfleet.backends.tensorflow.running.printing import Printing
from kerasfleet.backends.tensorflow.running.step import ReplicatedStep
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.feed.runs import RunQueue
from kerasfleet.protocol import Printed, Start, Step
from kerasfleet.values import Copies

_FIRST_GROUP_KEY = 1 << 20  # TensorFlow's own count up from 1.


class Replicas:
    times_emptied = 0

    def __init__(self, start: Start) -> None:
        if not start.in_session:
            claim_devices(start)
        self.room = Room(start.devices)
        self._strategy = Strategy(start)
        self._printing = Printing()
        self._steps: list[ReplicatedStep] = []
        # TensorFlow remembers the shapes under a collective's keys for the life of the process.
        # So each plan has a key of its own, and so has each trainer on a session's threads.
        self._first_key = _FIRST_GROUP_KEY + start.in_session * secrets.randbelow(1 << 30)
        self._plans: dict[str, int] = {}

    def load(self, step: Step, runs: RunQueue) -> ReplicatedStep:
        key = self._first_key + self._plans.setdefault(step.plan, len(self._plans))
        self._steps.append(ReplicatedStep(step, self._strategy, runs, key, self._printing))
        return self._steps[-1]

    def assign(self, values: Mapping[str, Copies]) -> None:
        self._strategy.assign(values)

    def read(self, keys: Iterable[str]) -> dict[str, Copies]:
        return self._strategy.read(keys)

    def hold(self, keys: Iterable[str], give_up: bool = False) -> Held:
        return self._strategy.hold(keys)

    def printed(self) -> Printed:
        return self._printing.take()

    def describe(self, error: Exception) -> str | None:
        # The error's stack would be the trainer's, which says nothing about the model.
        if isinstance(error, tf.errors.OpError):
            return f"{type(error).__name__}: {error.message}"
        return None

    def clear(self) -> None:
        while self._steps:
            self._steps.pop().close()
        self._strategy.clear()
        self.room.forget()

    def close(self) -> None:
        self.clear()
        self._printing.close()
