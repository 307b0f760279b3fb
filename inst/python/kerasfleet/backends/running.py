"""What a backend does in the trainer. `program/backend.py` has what it does in the session."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from kerasfleet.arrays.values import Array, Copies
from kerasfleet.backends.room import Room
from kerasfleet.feed.runs import RunQueue
from kerasfleet.wire.protocol import Predictions, Printed, RunStep, Step


class MissingGpuError(Exception):
    """`supervisor/diagnosis.py` knows this by its name."""

    def __init__(self, number: int, seen: int) -> None:
        value = os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = "not set" if value is None else f'"{value}"'
        super().__init__(
            f"It needs GPU:{number}, but sees {seen} GPU(s). CUDA_VISIBLE_DEVICES is {setting}."
        )


class Started(Protocol):
    """A run that the devices have been given."""

    def is_over(self) -> bool: ...

    def wait(self) -> None:
        """Raises the error of any step that has failed."""

    def outputs(self) -> tuple[Array, ...]:
        """This worker's part of the last batch's logs. The workers' parts add up."""

    def good_batches(self) -> int | None:
        """How many batches came before the first that left a watched variable not finite.

        None if none did, or if the step does not watch each of them.
        """

    def predictions(self) -> Predictions: ...


class LoadedStep(Protocol):
    def start(self, run: RunStep) -> Started:
        """Starts all the batches of `run`, which is the next in the step's queue."""

    def skip(self) -> None:
        """Drops the next run of the queue instead."""


Held = dict[str, Callable[[], Copies]]
"""For each of some variables, a function that reads the value that it had at one moment."""


class Replicas(Protocol):
    """Made from the command `Start`, whose devices it claims."""

    room: Room

    @property
    def times_emptied(self) -> int:
        """How often all compiled code has been dropped, to make room for more."""

    def load(self, step: Step, runs: RunQueue) -> LoadedStep:
        """Adds a step. Its new variables are assigned before it runs."""

    def assign(self, values: Mapping[str, Copies]) -> None:
        """Takes this trainer's part of values that are for all replicas."""

    def read(self, keys: Iterable[str]) -> dict[str, Copies]: ...

    def hold(self, keys: Iterable[str], give_up: bool = False) -> Held:
        """Keeps the values that the variables have after the runs so far, without waiting.

        Each takes room on its device. With `give_up`, no step will need the variables again.
        """

    def printed(self) -> Printed:
        """What steps have printed since the last call."""

    def describe(self, error: Exception) -> str | None:
        """An error of the backend's own in words. None asks for the Python traceback."""

    def clear(self) -> None:
        """Drops all steps and variables. What was compiled may be kept, as `kept.py` allows."""

    def close(self) -> None: ...
