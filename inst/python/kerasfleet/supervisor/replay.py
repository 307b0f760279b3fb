"""The last snapshot and every command since: enough to rebuild a trainer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kerasfleet.protocol import Assign, Clear, Command, Load, Read, Reading, Run, Ticket
from kerasfleet.values import Array, Copies


@dataclass(eq=False)
class Entry:
    """A command and what came of it."""

    command: Command
    done: bool = False
    result: Reading | tuple[Array, ...] | None = None

    @property
    def counted(self) -> bool:
        return isinstance(self.command, Run) and self.command.counted


class ReplayLog:
    def __init__(self, release: Callable[[Ticket], None]) -> None:
        self._release = release
        self._loads: list[Load] = []
        self.entries: deque[Entry] = deque()
        self.snapshot: dict[str, Copies] = {}
        self.steps = 0  # in the snapshot, as the trainer counted them

    def commit(self, read: Entry) -> None:
        """Makes an answered `Read` the snapshot, and forgets the commands that it covers."""
        assert isinstance(read.result, Reading)
        while (entry := self.entries.popleft()) is not read:
            match entry.command:
                case Load():
                    self._loads.append(entry.command)
                case Clear():
                    self._loads, self.snapshot = [], {}
                case Assign(values):
                    self.snapshot.update(values)
                case Read(snapshot=True) if isinstance(entry.result, Reading):
                    self.snapshot.update(entry.result.values)  # A later one has only what is newer.
                case Run(ticket=ticket):
                    self._release(ticket)
        self.snapshot.update(read.result.values)
        self.steps = read.result.steps_held

    def state(self) -> dict[str, Copies]:
        """The snapshot, with what the session has assigned before any further step."""
        state = dict(self.snapshot)
        for entry in self.entries:
            if isinstance(entry.command, Run):
                break
            if isinstance(entry.command, Clear):
                state.clear()
            if isinstance(entry.command, Assign):
                state.update(entry.command.values)
        return state

    def replay(self) -> list[Entry]:
        """What brings a new trainer to where the last one would have got."""
        restore: list[Command] = [*self._loads, Assign(dict(self.snapshot), self.steps)]
        return [*map(Entry, restore), *self.entries]
