"""The trainer's main loop: carries out the session's commands, in order."""

from __future__ import annotations

import itertools
import queue
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from kerasfleet import protocol
from kerasfleet.channel import Channel
from kerasfleet.feed.dataset import Lane
from kerasfleet.feed.store import Blocks
from kerasfleet.protocol import Command, Done, Kind, Reading, Run
from kerasfleet.trainer.printing import Printing
from kerasfleet.trainer.replicas import Replicas
from kerasfleet.trainer.step import Groups, ReplicatedStep
from kerasfleet.values import Role

_CHUNK_SECONDS = 0.03  # the longest that a chunk of several batches should delay a halt
_CHUNK_BATCHES = 64
_PROGRESS_SECONDS = 0.2


class Trainer:
    """`prepare` sets the process up for its devices; `on_close` runs when the session goes."""

    def __init__(
        self,
        channel: Channel,
        fds: Sequence[int],
        prepare: Callable[[protocol.Start], None] = lambda _: None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._channel = channel
        self._blocks = Blocks(fds)
        self._prepare = prepare
        self._on_close = on_close
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._halted = threading.Event()
        self._guard_tripped = False
        self._steps_held = 0
        self._lanes: deque[Lane] = deque()  # of the steps that wait to be loaded
        self._printing = Printing()
        self._steps: dict[int, ReplicatedStep] = {}
        self._groups = Groups()
        self._latest: ReplicatedStep | None = None
        self._changed: set[str] = set()
        self._progress_at = 0.0

    def serve(self) -> None:
        listener = threading.Thread(target=self._listen, name="kerasfleet-listener", daemon=True)
        listener.start()
        try:
            free_at = time.monotonic()
            while not self._channel.closed and (command := self._commands.get()) is not None:
                idle = time.monotonic() - free_at
                done = self._carry_out(command)
                self._send(replace(done, idle=idle, printed=self._printing.take()))
                free_at = time.monotonic()
        except tf.errors.OpError as error:
            # Its stack would be the trainer's, which says nothing about the model.
            text = f"{type(error).__name__}: {error.message}"
            self._send(protocol.Failed(text, self._printing.take()))
        except Exception:
            self._send(protocol.Failed(traceback.format_exc()))
        finally:
            while listener.is_alive():
                listener.join(1)  # It ends with the session's end of the channel.
            self._drop_steps()
            self._printing.close()
            self._blocks.close()
            self._channel.close()

    def _listen(self) -> None:
        """Runs beside the steps, so that batches are prefetched and a halt is heard."""
        positions = itertools.count()
        replicas = 0
        lanes: dict[int, Lane] = {}
        all_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
        while not self._channel.closed:
            for message in self._channel.receive(1):
                position = next(positions)
                match message:
                    case protocol.Halt():
                        self._halted.set()
                        continue
                    case protocol.Start(devices):
                        replicas = len(devices)
                    case protocol.Load(step):
                        lanes[step.number] = Lane(step.batch, self._blocks, replicas)
                        self._lanes.append(lanes[step.number])
                        all_lanes.add(lanes[step.number])
                    case Run():
                        lanes[message.step].push(position, message)
                self._commands.put(message)
        self._on_close()
        for lane in list(all_lanes):
            lane.close()
        self._commands.put(None)

    def _send(self, event: Done | protocol.Failed) -> None:
        self._channel.send(event)
        while not self._channel.flush(1) and not self._channel.closed:
            pass  # The session reads when R lets it, and its going closes the channel.

    def _carry_out(self, command: Command) -> Done:
        began = time.monotonic()
        result = None
        match command:
            case Run():
                return self._run(command)
            case protocol.Start():
                self._prepare(command)
                self._replicas = Replicas(command)
            case protocol.Load(step):
                lane, key = self._lanes.popleft(), self._groups.key(step.plan)
                self._steps[step.number] = ReplicatedStep(
                    step, self._replicas, lane, key, self._printing
                )
            case protocol.Clear():
                self._drop_steps()
                self._replicas.clear()
            case protocol.Assign(values, steps):
                self._replicas.assign(values)
                self._steps_held = self._steps_held if steps is None else steps
            case protocol.Read(snapshot, resume):
                result = self._read(snapshot)
                self._guard_tripped &= not resume
        return Done(1, time.monotonic() - began, result)

    def _drop_steps(self) -> None:
        self._latest, self._changed = None, set()
        while self._steps:
            self._steps.popitem()[1].close()

    def _run(self, run: Run) -> Done:
        step = self._steps[run.step]
        if self._halted.is_set() or self._guard_tripped:
            return Done(self._passed(step.skip()), 0, skipped=True)
        began = time.monotonic()
        idle = run.rows < len(self._replicas.devices)
        count = self._passed(self._run_with_idle(step, run.rows) if idle else step.run())
        now = time.monotonic()
        self._changed |= step.step.writes
        self._steps_held += count * run.counted
        if step.step.kind is Kind.PREDICT:
            return Done(count, now - began, step.rows(run.rows))
        self._latest = step
        fitting = int(_CHUNK_SECONDS * count / max(now - began, 1e-6))
        step.lane.longest = max(1, min(_CHUNK_BATCHES, fitting)) if step.takes_chunks else 1
        self._guard_tripped = run.guard is not None and not self._finite(run.guard)
        progress = None
        if now >= self._progress_at:
            self._progress_at = now + _PROGRESS_SECONDS
            progress = self._read(snapshot=False)
        return Done(count, now - began, progress, halted=self._guard_tripped)

    def _passed(self, count: int) -> int:
        """Drops the commands of a chunk's further batches."""
        for _ in range(count - 1):
            self._commands.get(timeout=60)
        return count

    def _run_with_idle(self, step: ReplicatedStep, rows: int) -> int:
        """Runs a batch that is too short for every replica, and undoes the lent rows."""
        keys = step.per_row
        before = self._replicas.read(keys)
        count = step.run()
        after = self._replicas.read(keys)
        for key in keys:
            self._replicas.write(key, after[key][:rows] + before[key][rows:])
        return count

    def _finite(self, key: str) -> bool:
        return bool(np.isfinite(self._replicas.read([key])[key]).all())

    def _read(self, snapshot: bool) -> Reading:
        variables = self._replicas.variables
        if snapshot:
            keys = {key for key in variables if variables[key].role is not Role.SHARED}
            keys, self._changed = keys | self._changed, set()
        else:
            keys = {key for key in variables if variables[key].role is Role.SUMMED}
        values = self._replicas.read(keys)
        if self._latest is None:
            return Reading(values, None, (), self._steps_held)
        return Reading(values, self._latest.step.number, self._latest.sums(), self._steps_held)
