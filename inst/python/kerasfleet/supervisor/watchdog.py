"""When a trainer counts as stalled. No I/O, no clock."""

from __future__ import annotations

import math
from collections.abc import Hashable

from kerasfleet.wire.protocol import Assign, Clear, Command, Load, Read, RunStep, Variable

_STEP_FLOOR = 30.0
_STEP_FACTOR = 10.0
_SLOWEST_COPY = 5e6  # values of the model's state per second

# The session waits in short slices. A longer one means that it was not running
# itself (the job was suspended), and that is no fault of the trainer.
_LONGEST_SLICE = 0.25


class Watchdog:
    """Counts only the time for which the session waited on a silent trainer."""

    def __init__(self, step_timeout: float | None, startup_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._startup_timeout = startup_timeout
        self._warm: set[Hashable] = set()
        self._compiled: set[int] = set()  # the steps that XLA compiles for each new shape
        self._slowest = 0.0
        self._largest = 0
        self.silence = 0.0
        self._sizes: dict[str, int] = {}  # the size of each variable

    @property
    def warm(self) -> bool:
        """Whether this trainer has finished a step."""
        return bool(self._warm)

    def waited(self, seconds: float) -> None:
        self.silence += min(seconds, _LONGEST_SLICE)

    def heard(self) -> None:
        self.silence = 0.0

    def restarted(self) -> None:
        self._warm.clear()
        self.heard()

    def is_startup(self, command: Command) -> bool:
        if isinstance(command, RunStep):
            return self._kind_of(command) not in self._warm
        return not self._warm or not isinstance(command, Read | Assign)

    def finished(self, command: Command, seconds: float) -> None:
        if isinstance(command, Clear):
            self._warm.clear()
            self._compiled.clear()
            self._sizes.clear()
        if isinstance(command, Load):
            for captured in command.step.captures:
                if isinstance(captured, Variable):
                    self._sizes[captured.key] = math.prod(filter(None, captured.type.shape))
            if command.step.xla:
                self._compiled.add(command.step.number)
        if isinstance(command, RunStep):
            if self._kind_of(command) in self._warm:
                self._slowest = max(self._slowest, seconds)
                self._largest = max(self._largest, command.ticket.size)
            self._warm.add(self._kind_of(command))

    def limit(self, command: Command) -> float:
        """The seconds of silence after which `command` has stalled."""
        if self.is_startup(command):
            return self._startup_timeout
        if not isinstance(command, RunStep):
            return (self._step_timeout or _STEP_FLOOR) + sum(self._sizes.values()) / _SLOWEST_COPY
        if self._step_timeout is not None:
            return self._step_timeout
        if not self._largest:
            return self._startup_timeout
        growth = max(1.0, command.ticket.size / self._largest)
        return max(_STEP_FLOOR, _STEP_FACTOR * self._slowest * growth)

    def _kind_of(self, run: RunStep) -> Hashable:
        """Runs that share this share their compiled code, so only the first is slow."""
        if run.step not in self._compiled:
            return run.step
        cells = tuple((cell.shape[1:], cell.transposed) for cell in run.ticket.cells)
        return run.step, run.all_rows, cells
