"""Works out what a trainer's time has gone into, from its answers."""

from __future__ import annotations

import time

from kerasfleet.wire.protocol import Command, Done, Read, RunStep, Start

NOTICEABLE_SECONDS = 2.0  # A shorter loss of time gets no advice.


class Stopwatch:
    """The time per step of one pass, apart from starting, tracing and compiling."""

    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._batches = 0
        self._waited = self._computed = 0.0

    def skip(self) -> None:
        """Leaves out the time since the last call."""
        self._since = time.perf_counter()

    def count(self, batches: int, computed: float) -> None:
        """Adds the time since the last call. The trainer `computed` the `batches` in part of it."""
        before, self._since = self._since, time.perf_counter()
        self._batches += batches
        self._waited += self._since - before
        self._computed += computed

    @property
    def step_seconds(self) -> float | None:
        # Answers that came while the session was tracing are read at once, and take no time.
        return max(self._waited, self._computed) / self._batches if self._batches else None


class Timekeeper:
    """All figures are in seconds."""

    def __init__(self) -> None:
        self.starting = 0.0  # importing the backend, and claiming the devices
        self.idle = 0.0  # waiting for commands, after the first step
        self.computing = 0.0
        self.snapshots = 0.0  # reading and sending them
        self.last_snapshot = 0.0
        self.per_batch: dict[int, float] = {}  # by the number of the traced step
        self.stopwatch = Stopwatch()

    def waited_for_answers(self, seconds: float) -> None:
        """The session has waited on the trainer's channel."""

    def waited_for_snapshot(self, seconds: float) -> None:
        """The session has waited for nothing but a snapshot on the side channel."""
        self.snapshots += seconds

    def count(
        self, command: Command, done: Done, receiving: float, is_warm: bool, is_startup: bool
    ) -> None:
        """The answer took `receiving` seconds to arrive, during which the steps had to wait.

        A trainer `is_warm` once it has run a step. A command `is_startup` if it may compile.
        """
        seconds = done.seconds + receiving
        self.starting += seconds * isinstance(command, Start)
        self.idle += done.idle * is_warm
        if is_startup:
            self.stopwatch.skip()
        elif isinstance(command, RunStep):
            self.stopwatch.count(command.batches, seconds)
            self.computing += seconds
            self.per_batch[command.step] = seconds / command.batches
        else:
            self.stopwatch.count(0, seconds)
            self.snapshots += seconds
        if isinstance(command, Read) and command.snapshot and not done.spoilt:
            self.last_snapshot = seconds

    def causes_of_idling(self) -> dict[str, float]:
        """The parts of `idle` that the host itself has caused, by their names in a report."""
        return {}

    def advice(self) -> str:
        """What to tell the user if those parts are large, or else an empty text."""
        return ""
