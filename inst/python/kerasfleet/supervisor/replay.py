"""The last snapshot and every command since: enough to rebuild a trainer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kerasfleet.arrays.values import Copies
from kerasfleet.wire.protocol import (
    Assign,
    Clear,
    Command,
    Load,
    Read,
    Reading,
    RunStep,
    Spoilt,
    Step,
    Ticket,
)


@dataclass(eq=False)
class Entry:
    """A command and what came of it."""

    command: Command
    done: bool = False
    result: Reading | None = None  # of a `Read`
    spoilt: Spoilt | None = None

    @property
    def counted(self) -> bool:
        return isinstance(self.command, RunStep) and self.command.counted

    @property
    def batches(self) -> int:
        return self.command.batches if isinstance(self.command, RunStep) else 0


class ReplayLog:
    def __init__(self, release: Callable[[Ticket], None]) -> None:
        self._release = release
        self._loads: list[Load] = []
        self.entries: deque[Entry] = deque()
        self.snapshot: dict[str, Copies] = {}
        self.steps = 0  # the steps in the snapshot, as the trainer counted them
        self.counted_runs = 0  # how many entries are counted runs

    def add(self, command: Command) -> Entry:
        self.entries.append(Entry(command))
        self.counted_runs += self.entries[-1].counted
        return self.entries[-1]

    def runs(self) -> Iterator[RunStep]:
        """The steps that have been submitted since the snapshot."""
        return (entry.command for entry in self.entries if isinstance(entry.command, RunStep))

    def commit(self, read: Entry, of_all_workers: Mapping[str, Copies]) -> None:
        """Makes an answered `Read` the snapshot, and forgets the commands that it covers.

        `of_all_workers` has every replica's copy of the variables in which replicas differ.
        """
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
                    self.snapshot.update(entry.result.values)  # `read` has only what changed since.
                case RunStep(ticket=ticket):
                    self._release(ticket)
                    self.counted_runs -= entry.counted
        self.snapshot.update({**read.result.values, **of_all_workers})
        self.steps = read.result.steps_held

    def state(self) -> dict[str, Copies]:
        """The snapshot, with what the session has assigned before any further step."""
        state = dict(self.snapshot)
        for entry in self.entries:
            if isinstance(entry.command, RunStep):
                break
            if isinstance(entry.command, Clear):
                state.clear()
            if isinstance(entry.command, Assign):
                state.update(entry.command.values)
        return state

    def change_steps(self, change: Callable[[Step], Step]) -> None:
        """Changes the steps that were loaded. A trainer gets the change with the next replay."""
        self._loads = [Load(change(load.step)) for load in self._loads]
        for entry in self.entries:
            if isinstance(entry.command, Load):
                entry.command = Load(change(entry.command.step))

    def find_step(self, number: int) -> tuple[Entry, RunStep, int]:
        """The entry and the run that have the step of this number, and its place in the run."""
        before = number - 1 - self.steps
        for entry in filter(lambda entry: entry.counted, self.entries):
            if before < entry.batches:
                break
            before -= entry.batches
        assert isinstance(entry.command, RunStep)
        return entry, entry.command, before

    def replace_run(
        self, run: Entry, commands: Sequence[Command], keeps_later: bool
    ) -> list[Entry]:
        """Puts `commands` in a run's place. Later runs are to be done again, or are dropped."""
        entries, new = list(self.entries), list(map(Entry, commands))
        place = entries.index(run)
        self.entries = deque([*entries[:place], *new])
        for entry in entries[place:]:
            if isinstance(entry.command, RunStep) and (entry is run or not keeps_later):
                self._release(entry.command.ticket)
            else:
                entry.done = False
                self.entries.append(entry)
        self.counted_runs = sum(entry.counted for entry in self.entries)
        return new

    def forget_values(self) -> None:
        """Frees the snapshot at the end of a run, without waiting for Python's collector."""
        self.snapshot, self._loads, self.counted_runs = {}, [], 0
        self.entries.clear()

    def replay(self) -> list[Entry]:
        """What brings a new trainer to where the last one would have got."""
        restore: list[Command] = [*self._loads, Assign(dict(self.snapshot), self.steps)]
        return [*map(Entry, restore), *self.entries]
