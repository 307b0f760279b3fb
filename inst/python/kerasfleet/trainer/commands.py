"""What each command does to the replicas, on any backend."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

from kerasfleet.arrays.values import Role, is_finite
from kerasfleet.backends.running import LoadedStep, Replicas
from kerasfleet.trainer.aside import send_aside
from kerasfleet.trainer.inbox import Inbox
from kerasfleet.trainer.runs import Runs
from kerasfleet.wire import protocol
from kerasfleet.wire.channel import Channel
from kerasfleet.wire.protocol import Command, Done, Read, Reading, RunStep, Spoilt, Step, Variable

_SMALLEST_PIECE = 1 << 16  # bytes


class Commands:
    """`side` is the side channel, which a trainer on a thread does not have."""

    def __init__(self, inbox: Inbox, replicas: Replicas, side: Channel | None) -> None:
        self._inbox = inbox
        self._replicas = replicas
        self._side = side
        self._runs = Runs(replicas)
        self._steps: dict[int, tuple[Step, LoadedStep]] = {}
        self._variables: dict[str, Variable] = {}
        self._metrics: list[str] = []  # the keys of the variables that are summed
        self._changed: set[str] = set()  # the variables that have changed since the last snapshot
        self._unchecked: set[str] = set()  # the watched variables that the next `Read` looks at
        self._unchecked_loss = ""  # the key of the loss's sum, if the next `Read` looks at it
        self._scale = ""
        self._steps_held = 0

    def carry_out(self, command: Command) -> Iterator[Done]:
        """Yields the answers that are ready, in the order of their commands.

        A run may still be computing when this returns. A later call then yields its answer.
        """
        skips = self._inbox.halted.is_set()
        if isinstance(command, RunStep) and not (skips or command.left_out):
            yield from self._run(command)
            return
        yield from self._runs.finish()
        began, done = time.perf_counter(), Done(0)
        match command:
            case RunStep():
                self._steps[command.step][1].skip()
                self._steps_held += 0 if skips else command.batches
                done = Done(0, skipped=skips)
            case protocol.Load(step):
                loaded = self._replicas.load(step, self._inbox.claim_queue())
                self._steps[step.number] = step, loaded
                self._variables |= {v.key: v for v in step.captures if isinstance(v, Variable)}
                self._metrics = [k for k, v in self._variables.items() if v.role is Role.SUMMED]
            case protocol.Clear():
                self._steps, self._variables, self._metrics, self._changed = {}, {}, [], set()
                self._runs, self._unchecked, self._unchecked_loss = Runs(self._replicas), set(), ""
                self._replicas.clear()
            case protocol.Assign(values, steps):
                for key in list(values):  # Each is freed once the devices have it.
                    self._replicas.assign({key: values.pop(key)})
                self._steps_held = self._steps_held if steps is None else steps
            case Read():
                done = self._read(command)
        seconds, idle = self._runs.account(began)
        yield replace(done, seconds=seconds, idle=idle, spoilt=self._runs.spoilt)
        self._runs.free_at = time.perf_counter()  # To send an answer is not to be idle.

    def _run(self, run: RunStep) -> Iterator[Done]:
        step, loaded = self._steps[run.step]
        self._changed |= step.writes
        self._unchecked.update(() if step.watches_each_step else step.watched)
        if step.kind is protocol.Kind.TRAIN:
            self._scale, self._unchecked_loss = step.scale, "" if step.searches_loss else step.loss
        started = self._runs.start(run, step, loaded, self._metrics, self._steps_held)
        self._steps_held += run.batches * run.counted
        yield from started
        if self._inbox.is_empty:
            yield from self._runs.finish()

    def _read(self, read: Read) -> Done:
        unchecked, self._unchecked = sorted(self._unchecked), set()
        loss, self._unchecked_loss = self._unchecked_loss, ""
        if not all(map(self._is_good, unchecked)):
            self._runs.spoilt = self._runs.spoilt or Spoilt(None)
        if loss and not self._is_good(loss):
            self._runs.spoilt = self._runs.spoilt or Spoilt(None, only_loss=True)
        if self._runs.spoilt:
            return Done(0, Reading({}, None, ()))
        keys, pieces = set(self._metrics), 0
        if read.snapshot:
            keys = {key for key, its in self._variables.items() if its.role is not Role.SHARED}
            pieces = self._send_aside(read)
            keys, self._changed = keys | self._changed, set()
        step, started = self._runs.latest or (None, None)
        values, outputs = self._replicas.read(keys), started.outputs() if started else ()
        return Done(0, Reading(values, step, outputs, self._steps_held), pieces=pieces)

    def _is_good(self, key: str) -> bool:
        copies = self._replicas.read([key])[key]
        if key == self._scale and copies[0] < protocol.LEAST_LOSS_SCALE:
            return False
        return all(map(is_finite, copies))

    def _send_aside(self, read: Read) -> int:
        """Starts sending the large changed variables on the side channel. Returns their number."""
        changed = (self._variables[key] for key in self._changed)
        sizes = {its.key: its.type.nbytes for its in changed if its.role is Role.SHARED}
        large = [key for key, size in sizes.items() if size >= _SMALLEST_PIECE]
        if self._side is None or not large:
            return 0
        if not (read.last or (read.aside and self._replicas.room.has(sum(sizes.values())))):
            return 0
        send_aside(self._side, self._replicas.hold(large, give_up=read.last))
        self._changed.difference_update(large)
        return len(large)
