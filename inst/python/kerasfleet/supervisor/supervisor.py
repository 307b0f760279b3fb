"""A trainer that the session can rely on: one that fails is replaced, and catches up."""

from __future__ import annotations

import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.supervisor import remedies
from kerasfleet.supervisor.arrival import Arrival
from kerasfleet.supervisor.diagnosis import Diagnosis, Failure, Fault
from kerasfleet.supervisor.events import Event, Incident, Printed, StepsDone
from kerasfleet.supervisor.host import Host, Trainer
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.supervisor.replay import Entry, ReplayLog
from kerasfleet.supervisor.watchdog import Watchdog
from kerasfleet.wire import protocol
from kerasfleet.wire.protocol import Command, Done, Read, Reading, RunStep, Start


@dataclass(frozen=True)
class Placement:
    """Where and how a trainer is started, and how often that is tried again."""

    host: Host
    start: Start
    env: Mapping[str, str]
    max_restarts: int
    remedies: frozenset[Remedy] = frozenset()


class Supervisor:
    def __init__(self, placement: Placement, watchdog: Watchdog) -> None:
        self.host = placement.host
        self.log = ReplayLog(self.host.feed.release)
        self.watchdog = watchdog
        self.steps_done = 0  # counted steps, whether or not a snapshot has them yet
        self.backlog = 0  # the batches that the trainer has yet to answer for
        self.is_spoilt = False  # whether the trainer has found something that is not finite
        self._placement = placement
        self._faults: set[Fault] = set()  # the kinds of fault that have occurred
        self._failures = 0  # the restarts since a trainer last finished a new step
        self._trainer: Trainer | None = None
        self._unanswered: deque[Entry] = deque()
        self._moved = 0  # the bytes that had gone to or come from the trainer at the last poll
        self._arriving: tuple[Entry, Done, Arrival] | None = None  # a snapshot that lacks pieces

    @property
    def alive(self) -> bool:
        return self._trainer is not None

    @property
    def devices(self) -> tuple[str, ...]:
        return remedies.devices_with(self._placement.remedies, self._placement.start.devices)

    @property
    def deterministic(self) -> bool:
        return self._settings()[0].deterministic

    @property
    def nccl(self) -> bool:
        return self._placement.start.nccl

    @property
    def is_idle(self) -> bool:
        """Whether the trainer has nothing left to do but set variables."""
        commands = (entry.command for entry in self._unanswered)
        return not self._arriving and all(isinstance(c, protocol.Assign) for c in commands)

    @property
    def transferring(self) -> bool:
        return self._trainer is not None and self._trainer.channel.busy

    def launch(self, peers: Sequence[str] = (), nccl: bool = True) -> None:
        """In a cluster, `nccl` says whether all the `peers` can use it."""
        if peers:
            start = replace(self._placement.start, peers=tuple(peers), nccl=nccl)
            self._placement = replace(self._placement, start=start)
        start, env = self._settings()
        self._trainer = self.host.launch(start, env)
        self.watchdog.restarted()
        self._replay(start)

    def start_again(self, steps_done: int | None = None) -> None:
        """Has an idle trainer replay the log, which may have changed after `steps_done`."""
        for entry in self.log.entries:
            if isinstance(entry.command, Read):
                entry.done, entry.result = False, None
        if steps_done is not None:
            self.steps_done = steps_done
        self._replay(protocol.Clear())

    def submit(self, command: Command) -> Entry:
        entry = self.log.add(command)
        self._send(entry)
        return entry

    def keep_to_one_device(self) -> None:
        """Ends the trainer. The next one will have the first device alone."""
        self.close()
        self._apply(Remedy.ONE_DEVICE)

    def halt(self) -> bool:
        """Has the trainer skip the batches that it has not begun.

        Returns whether to wait for its snapshot. A trainer that is starting has no new steps.
        """
        if self._trainer is None or not self.watchdog.warm:
            return False
        self._trainer.channel.send(protocol.Halt())
        return True

    def poll(
        self, timeout: float, wakeup: socket.socket | None = None
    ) -> tuple[list[Event], Failure | None]:
        """Waits up to `timeout` for answers. Returns what they tell, and any failure after them."""
        trainer, times = self._trainer, self.host.times
        assert trainer is not None
        channel, began, waits = trainer.channel, time.monotonic(), bool(timeout)
        if self._arriving and not self._unanswered:  # Only the snapshot's pieces are to come.
            self._arriving[2].wait(timeout)
            times.waited_for_snapshot(time.monotonic() - began)
            timeout = 0
        received, waits_from = channel.receiving_seconds, time.monotonic()
        answers = channel.exchange(timeout, wakeup)
        times.waited_for_answers((time.monotonic() - waits_from) * bool(timeout))
        events: list[Event] = []
        for answer in answers:
            if isinstance(answer, protocol.Failed):
                events += [Printed(*each) for each in answer.printed]
                at_start = any(isinstance(its.command, Start) for its in self._unanswered)
                log = trainer.log(False)
                return events, Failure("raised an error", log, error=answer.text, at_start=at_start)
            events += self._answered(answer, channel.receiving_seconds - received)
        if error := self._take_arrival():
            return events, Failure("raised an error", trainer.log(False), error=error)
        if channel.closed:
            return events, trainer.failure()
        return events, self._check_silence(trainer, time.monotonic() - began if waits else None)

    def give_up_on(self, diagnosis: Diagnosis, may_restart: bool = True) -> Incident:
        """Ends a failed trainer, and picks a remedy for the next one if there is any."""
        self.close()
        placement, fault = self._placement, diagnosis.fault
        again, self._faults = fault in self._faults, self._faults | {fault}
        remedy = remedies.next_remedy(fault, again, placement.remedies, placement.start)
        if remedy is None or not may_restart or self._failures >= placement.max_restarts:
            return Incident(self.steps_done + 1, diagnosis, None)
        self._failures += 1
        self._apply(remedy)
        return Incident(self.steps_done + 1, diagnosis, remedy)

    def error_for(self, incident: Incident) -> TrainerError:
        """The error for an incident that has no remedy."""
        diagnosis, fault = incident.diagnosis, incident.diagnosis.fault
        kind = "" if fault in (Fault.CRASH, Fault.ERROR) else f" ({fault.value})"
        hints = [diagnosis.advice]
        if self._failures:
            hints.insert(0, f"It had been restarted {self._failures} time(s) without progress.")
        if diagnosis.evidence:
            heading = "" if fault is Fault.ERROR else "Its last words:\n"
            hints.insert(0, heading + diagnosis.evidence)
        text = f"The trainer {diagnosis.summary} at step {incident.step}{kind}."
        return TrainerError(text, *hints)

    def close(self, may_keep: bool = False) -> None:
        """Ends the trainer. With `may_keep`, an idle one goes back to its host instead."""
        trainer, is_kept = self._trainer, may_keep and self.is_idle
        self._trainer, self.backlog = None, 0
        self._drop_arrival()
        self._unanswered.clear()
        if trainer is not None and is_kept:
            self.host.keep(trainer)
        elif trainer is not None:
            trainer.close()

    def _apply(self, remedy: Remedy) -> None:
        self._placement = replace(self._placement, remedies=self._placement.remedies | {remedy})

    def _replay(self, first: Command) -> None:
        self.is_spoilt = False
        for entry in [Entry(first), *self.log.replay()]:
            self._send(entry)

    def _settings(self) -> tuple[Start, dict[str, str]]:
        return remedies.apply(self._placement.remedies, self._placement.start, self._placement.env)

    def _send(self, entry: Entry) -> None:
        if self._trainer is not None:
            self._unanswered.append(entry)
            self.backlog += entry.batches
            self._trainer.channel.send(entry.command)

    def _check_silence(self, trainer: Trainer, waited: float | None) -> Failure | None:
        before, side = self._moved, trainer.side.bytes_read if trainer.side else 0
        self._moved = trainer.channel.bytes_read + trainer.channel.bytes_sent + side
        awaited = self._unanswered or self._arriving
        if self._moved != before or not awaited:
            self.watchdog.heard()
        elif waited is not None:
            self.watchdog.waited(waited)
            limit = self.watchdog.limit(awaited[0].command)
            if self.watchdog.silence > limit and trainer.confirms_silence():
                summary = f"made no progress for {limit:.3g} seconds"
                return Failure(summary, trainer.log(True), stalled=True)
        return None

    def _take_arrival(self) -> str | None:
        """Completes the snapshot whose pieces have all come. Returns the error if they cannot."""
        if self._arriving is None:
            return None
        entry, done, arrival = self._arriving
        if arrival.is_whole:
            assert isinstance(done.result, Reading)
            done.result.values.update(arrival.values)
            entry.done, entry.result = True, done.result
            # At the end of an epoch, the steps would have to wait for the pieces too.
            self.host.times.last_snapshot += arrival.seconds
            self._drop_arrival()
        return arrival.failure

    def _drop_arrival(self) -> None:
        if self._arriving is not None:
            self._arriving[2].close()
            self._arriving = None

    def _answered(self, done: Done, receiving: float) -> list[Event]:
        entry = self._unanswered.popleft()
        command, watchdog = entry.command, self.watchdog
        self.backlog -= entry.batches
        entry.spoilt, self.is_spoilt = done.spoilt, done.spoilt is not None
        if not (done.skipped or (isinstance(command, RunStep) and command.left_out)):
            receiving *= isinstance(command, Read)
            is_startup = watchdog.is_startup(command)
            self.host.times.count(command, done, receiving, watchdog.warm, is_startup)
            if done.emptied:
                watchdog.restarted()  # The batches of every other shape must be compiled again.
            watchdog.finished(command, done.seconds)
        if done.pieces and self._trainer and self._trainer.side:
            self._arriving = entry, done, Arrival(self._trainer.side, done.pieces)
            return []
        if entry.done:
            return []  # The session has had this answer before the replay.
        entry.done = True
        events: list[Event] = [Printed(*each) for each in done.printed]
        if isinstance(command, RunStep) and not done.skipped:
            self._failures = 0
            self.steps_done += entry.counted * entry.batches
            events.append(StepsDone(done.result))
        elif isinstance(done.result, Reading):
            entry.result = done.result
        return events
