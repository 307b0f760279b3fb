"""The TensorFlow backend in the trainer; `backends/running.py` says what each method is for."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping

import tensorflow as tf

from kerasfleet.arrays.values import Copies
from kerasfleet.backends.room import Room
from kerasfleet.backends.running import Held
from kerasfleet.backends.tensorflow.running.devices import claim_devices
from kerasfleet.backends.tensorflow.running.pack import PackStep
from kerasfleet.backends.tensorflow.running.printing import Printing
from kerasfleet.backends.tensorflow.running.program import ReplicatedProgram
from kerasfleet.backends.tensorflow.running.step import ReplicatedStep
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.feed.runs import RunQueue
from kerasfleet.program.kept import Kept, identify
from kerasfleet.wire.protocol import Printed, Start, Step

_FIRST_GROUP_KEY = 1 << 20  # TensorFlow's own count up from 1.


class Replicas:
    times_emptied = 0

    def __init__(self, start: Start) -> None:
        if not start.in_session:
            claim_devices(start)
        self.room = Room(start.devices)
        self._strategy = Strategy(start)
        self._printing = Printing()
        self._steps: list[ReplicatedStep | PackStep] = []
        self._kept: Kept[ReplicatedProgram] = Kept()
        self._not_kept: list[ReplicatedProgram] = []  # Another model would inherit their state.
        # TensorFlow remembers the shapes under a collective's keys for the life of the process.
        # So each plan has a key of its own, and so has each trainer on a session's threads.
        self._first_key = _FIRST_GROUP_KEY + start.in_session * secrets.randbelow(1 << 30)
        self._plans: dict[str, int] = {}

    def load(self, step: Step, runs: RunQueue) -> ReplicatedStep | PackStep:
        if step.members:
            self._steps.append(PackStep(step, self._strategy, runs, self._printing))
        else:
            self._steps.append(ReplicatedStep(step, self._program_of(step), self._strategy, runs))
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
        dropped, self._not_kept = self._not_kept + self._kept.trim(), []
        for program in dropped:
            program.close()
        self._strategy.clear()
        self.room.forget()

    def close(self) -> None:
        self.clear()
        for program in self._kept.empty():
            program.close()
        self._printing.close()

    def _program_of(self, step: Step) -> ReplicatedProgram:
        key, size = identify(step)
        if (program := self._kept.find(key)) is not None:
            return program
        group_key = self._first_key + self._plans.setdefault(step.plan, len(self._plans))
        program = ReplicatedProgram(step, self._strategy, group_key, self._printing)
        if program.has_hidden_state:
            self._not_kept.append(program)
        else:
            self._kept.add(key, program, size)
        return program
