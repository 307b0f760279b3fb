"""A trainer that the session can rely on: one that fails is replaced, and catches up."""

from __future__ import annotations

import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kerasfleet import protocol
from kerasfleet.errors import TrainerError
from kerasfleet.launcher.launcher import Launcher
from kerasfleet.protocol import Command, Done, Read, Reading, RunStep, Start
from kerasfleet.supervisor import remedies
from kerasfleet.supervisor.arrival import Arrival
from kerasfleet.supervisor.diagnosis import Diagnosis, Failure, Fault
from kerasfleet.supervisor.hosts import Host
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.supervisor.replay import Entry, ReplayLog
from kerasfleet.supervisor.stopwatch import Stopwatch
from kerasfleet.supervisor.watchdog import Watchdog


@dataclass(frozen=True)
class Incident:
    step: int
    diagnosis: Diagnosis
    remedy: Remedy | None


@dataclass(frozen=True)
class Recovery:
    """How to start a trainer, and how often to try again."""

    launch: Callable[[Start, Mapping[str, str]], Host]
    start: Start
    env: Mapping[str, str]
    max_restarts: int
    remedies: frozenset[Remedy] = frozenset()
    launcher: Launcher | None = None  # for a far trainer; it must be connected before a `launch`


@dataclass
class Effort:
    """The seconds that the trainer has spent, by what on."""

    starting: float = 0.0  # importing its backend, and claiming its devices
    idle: float = 0.0  # waiting for commands, after its first step
    computing: float = 0.0
    snapshots: float = 0.0  # reading and sending them
    link: float = 0.0  # waiting for what is on its way to or from a far trainer; mostly in `idle`


class Supervisor:
    def __init__(self, recovery: Recovery, watchdog: Watchdog, log: ReplayLog) -> None:
        self.log = log
        self.launcher = recovery.launcher
        self.watchdog = watchdog
        self.incidents: list[Incident] = []
        self._remedies = set(recovery.remedies)
        self.effort = Effort()
        self.steps_done = 0  # counted steps, whether or not a snapshot has them yet
        self.step_seconds: dict[int, float] = {}  # for one batch, by the step's number
        self.backlog = 0  # the batches that the trainer has yet to answer for
        self.stopwatch = Stopwatch()
        self.snapshot_seconds = 0.0
        self.progress: Reading | None = None
        self.guard_tripped = False
        self.is_spoilt = False  # whether the trainer's weights are not finite
        self._printed: list[tuple[str, str]] = []  # what steps have printed, until it is shown
        self._recovery = recovery
        self._failures = 0  # the restarts since a trainer last finished a new step
        self._unanswered: deque[Entry] = deque()
        self._host: Host | None = None
        self._waited = 0.0  # how long the session has waited for the answers that come next
        self._moved = 0  # the bytes that had gone to or come from the trainer at the last poll
        self._arriving: tuple[Entry, Done, Arrival] | None = None  # a snapshot that lacks pieces

    @property
    def alive(self) -> bool:
        return self._host is not None

    @property
    def devices(self) -> tuple[str, ...]:
        return remedies.devices_with(self._remedies, self._recovery.start.devices)

    @property
    def deterministic(self) -> bool:
        return self._settings()[0].deterministic

    @property
    def nccl(self) -> bool:
        return self._recovery.start.nccl

    @property
    def is_idle(self) -> bool:
        """Whether the trainer has nothing left to do but set variables."""
        commands = (entry.command for entry in self._unanswered)
        return not self._arriving and all(isinstance(c, protocol.Assign) for c in commands)

    @property
    def transferring(self) -> bool:
        return self._host is not None and self._host.channel.busy

    def launch(self, peers: Sequence[str] = (), nccl: bool = True) -> None:
        """In a cluster, `nccl` says whether all the `peers` can use it."""
        if peers:
            start = replace(self._recovery.start, peers=tuple(peers), nccl=nccl)
            self._recovery = replace(self._recovery, start=start)
        start, env = self._settings()
        self._host = self._recovery.launch(start, env)
        self.watchdog.restarted()
        self._replay(start)

    def start_again(self, steps_done: int | None = None) -> None:
        """Has an idle trainer replay the log, which may have changed after `steps_done`."""
        for entry in self.log.entries:
            if isinstance(entry.command, Read):
                entry.done, entry.result = False, None
        if steps_done is not None:
            self.steps_done, self.guard_tripped, self.progress = steps_done, False, None
        self._replay(protocol.Clear())

    def submit(self, command: Command) -> Entry:
        entry = self.log.add(command)
        self._send(entry)
        return entry

    def begin_pass(self) -> None:
        self.progress, self.guard_tripped = None, False
        self.stopwatch = Stopwatch()

    def take_printed(self) -> list[tuple[str, str]]:
        printed, self._printed = self._printed, []
        return printed

    def keep_to_one_device(self) -> None:
        """Ends the trainer. The next one will have the first device alone."""
        self.close()
        self._remedies.add(Remedy.ONE_DEVICE)

    def halt(self) -> bool:
        """Has the trainer skip the batches that it has not begun.

        Returns whether to wait for its snapshot. One that is still starting has no new steps.
        """
        if self._host is None or not self.watchdog.warm:
            return False
        self._host.channel.send(protocol.Halt())
        return True

    def poll(self, timeout: float, wakeup: socket.socket | None = None) -> Failure | None:
        """Takes in what the trainer has said, waiting up to `timeout` for it."""
        assert self._host is not None
        channel, began, waits = self._host.channel, time.monotonic(), bool(timeout)
        if self._arriving and not self._unanswered:  # Only the snapshot's pieces are to come.
            self._arriving[2].wait(timeout)
            self._count_transfer(time.monotonic() - began)
            timeout = 0
        received, waits_from = channel.receiving_seconds, time.monotonic()
        events = channel.exchange(timeout, wakeup)
        self._waited += (time.monotonic() - waits_from) * bool(timeout)
        receiving = channel.receiving_seconds - received
        for event in events:
            if isinstance(event, protocol.Failed):
                self._printed += event.printed
                return Failure("raised an error", self._host.log(False), error=event.text)
            self._answered(event, receiving)
        self._waited *= not events
        if error := self._take_arrival():
            return Failure("raised an error", self._host.log(False), error=error)
        if channel.closed:
            return Failure(
                self._host.ending(), self._host.log(False), cut_off=self._host.is_cut_off
            )
        return self._check_silence(self._host, time.monotonic() - began if waits else None)

    def give_up_on(self, diagnosis: Diagnosis, may_restart: bool = True) -> Incident:
        """Ends a failed trainer and picks a remedy for the next, or raises if there is none."""
        self.close()
        again = any(earlier.diagnosis.fault is diagnosis.fault for earlier in self.incidents)
        remedy = remedies.next_remedy(diagnosis.fault, again, self._remedies, self._recovery.start)
        if not may_restart or self._failures >= self._recovery.max_restarts:
            remedy = None
        self.incidents.append(Incident(self.steps_done + 1, diagnosis, remedy))
        if remedy is None:
            raise self._error(diagnosis)
        self._failures += 1
        self._remedies.add(remedy)
        return self.incidents[-1]

    def close(self) -> None:
        if (host := self.release()) is not None:
            host.close()

    def release(self) -> Host | None:
        """Hands the trainer over, without ending it."""
        host, self._host, self.backlog = self._host, None, 0
        self._drop_arrival()
        self._unanswered.clear()
        return host

    def _replay(self, first: Command) -> None:
        self.is_spoilt = False
        for entry in [Entry(first), *self.log.replay()]:
            self._send(entry)

    def _settings(self) -> tuple[Start, dict[str, str]]:
        return remedies.apply(self._remedies, self._recovery.start, self._recovery.env)

    def _send(self, entry: Entry) -> None:
        if self._host is not None:
            self._unanswered.append(entry)
            self.backlog += entry.batches
            self._host.channel.send(entry.command)

    def _check_silence(self, host: Host, waited: float | None) -> Failure | None:
        before, side = self._moved, host.side.bytes_read if host.side else 0
        self._moved = host.channel.bytes_read + host.channel.bytes_sent + side
        awaited = self._unanswered or self._arriving
        if self._moved != before or not awaited:
            self.watchdog.heard()
        elif waited is not None:
            self.watchdog.waited(waited)
            limit = self.watchdog.limit(awaited[0].command)
            if self.watchdog.silence > limit and host.confirms_silence():
                summary = f"made no progress for {limit:.3g} seconds"
                return Failure(summary, host.log(True), stalled=True)
        return None

    def _count_transfer(self, seconds: float) -> None:
        if self.launcher:
            self.effort.link += seconds
        else:
            self.effort.snapshots += seconds

    def _take_arrival(self) -> str | None:
        """Completes the snapshot whose pieces have all come. Returns the error if they cannot."""
        if self._arriving is None:
            return None
        entry, done, arrival = self._arriving
        if arrival.is_whole:
            assert isinstance(done.result, Reading)
            done.result.values.update(arrival.values)
            entry.done, entry.result = True, done.result
            self.snapshot_seconds += arrival.seconds  # At an epoch's end, the steps would wait.
            self._drop_arrival()
        return arrival.failure

    def _drop_arrival(self) -> None:
        if self._arriving is not None:
            self._arriving[2].close()
            self._arriving = None

    def _answered(self, done: Done, receiving: float) -> None:
        entry = self._unanswered.popleft()
        command = entry.command
        if not isinstance(command, Read):
            receiving = 0
        elif self.launcher and self.watchdog.warm:
            self.effort.link += receiving
            self.effort.snapshots -= receiving
        done = replace(done, seconds=done.seconds + receiving)  # Steps wait for such an answer.
        self.backlog -= entry.batches
        entry.spoilt, self.is_spoilt = done.spoilt, done.spoilt is not None
        if not (done.skipped or (isinstance(command, RunStep) and command.left_out)):
            self._account(command, done, entry.batches)
        if done.pieces and self._host and self._host.side:
            self._arriving = entry, done, Arrival(self._host.side, done.pieces)
            return
        if entry.done:
            return  # A replay: the session has had this answer.
        self._printed += done.printed
        if isinstance(command, RunStep) and not done.skipped:
            self._failures = 0
            self.steps_done += entry.counted * entry.batches
            self.guard_tripped |= done.guard_tripped
        if isinstance(command, RunStep) and isinstance(done.result, Reading):
            self.progress = done.result
        else:
            entry.result = done.result
        entry.done = True

    def _account(self, command: Command, done: Done, batches: int) -> None:
        if isinstance(command, Start):
            self.effort.starting += done.seconds
        if self.watchdog.warm:
            self.effort.idle += done.idle
        if self.watchdog.warm and self.launcher:  # If both ends waited, they did so for the link.
            both = min(done.idle, self._waited)
            self.effort.link, self._waited = self.effort.link + both, self._waited - both
        if self.watchdog.is_startup(command):
            self.stopwatch.skip()
        else:
            self.stopwatch.count(batches, done.seconds)
            if isinstance(command, RunStep):
                self.effort.computing += done.seconds
                self.step_seconds[command.step] = done.seconds / batches
            else:
                self.effort.snapshots += done.seconds
        if isinstance(command, Read) and command.snapshot and not done.spoilt:
            self.snapshot_seconds = done.seconds
        if done.emptied:
            self.watchdog.restarted()  # The batches of every other shape must be compiled again.
        self.watchdog.finished(command, done.seconds)

    def _error(self, diagnosis: Diagnosis) -> TrainerError:
        kind = (
            "" if diagnosis.fault in (Fault.CRASH, Fault.ERROR) else f" ({diagnosis.fault.value})"
        )
        hints = [diagnosis.advice]
        if self._failures:
            hints.insert(0, f"It had been restarted {self._failures} time(s) without progress.")
        if diagnosis.evidence:
            is_error = diagnosis.fault is Fault.ERROR
            hints.insert(0, ("" if is_error else "Its last words:\n") + diagnosis.evidence)
        step = self.steps_done + 1
        return TrainerError(f"The trainer {diagnosis.summary} at step {step}{kind}.", *hints)
