"""What each command does to the replicas, on any backend."""

from __future__ import annotations

import time

import numpy as np

from kerasfleet import protocol
from kerasfleet.backends.running import LoadedStep, Replicas
from kerasfleet.protocol import Command, Done, Kind, Reading, RunStep, Step, Variable
from kerasfleet.trainer.inbox import Inbox
from kerasfleet.values import Role

_PROGRESS_SECONDS = 0.2


class Commands:
    def __init__(self, inbox: Inbox, replicas: Replicas) -> None:
        self._inbox = inbox
        self._replicas = replicas
        self._steps: dict[int, tuple[Step, LoadedStep]] = {}
        self._roles: dict[str, Role] = {}
        self._latest: int | None = None  # the step that ran last, unless it predicts
        self._changed: set[str] = set()  # the variables that have changed since the last snapshot
        self._steps_held = 0
        self._guard_tripped = False
        self._progress_at = 0.0

    def carry_out(self, command: Command) -> Done:
        began = time.monotonic()
        result = None
        match command:
            case RunStep():
                return self._run(command)
            case protocol.Load(step):
                runner = self._replicas.load(step, self._inbox.claim_queue())
                self._steps[step.number] = step, runner
                self._roles |= {v.key: v.role for v in step.captures if isinstance(v, Variable)}
            case protocol.Clear():
                self._steps, self._roles, self._latest, self._changed = {}, {}, None, set()
                self._replicas.clear()
            case protocol.Assign(values, steps):
                for key in list(values):  # Each is freed once the devices have it.
                    self._replicas.assign({key: values.pop(key)})
                self._steps_held = self._steps_held if steps is None else steps
            case protocol.Read(snapshot, resume):
                result = self._read(snapshot)
                self._guard_tripped &= not resume
        return Done(time.monotonic() - began, result)

    def _run(self, run: RunStep) -> Done:
        step, runner = self._steps[run.step]
        if self._inbox.halted.is_set() or self._guard_tripped:
            runner.skip()
            return Done(0, skipped=True)
        began = time.monotonic()
        runner.run(run)
        now = time.monotonic()
        self._changed |= step.writes
        self._steps_held += run.batches * run.counted
        if step.kind is Kind.PREDICT:
            return Done(now - began, runner.predictions())
        self._latest = run.step
        self._guard_tripped = run.guard is not None and not self._finite(run.guard)
        progress = None
        if now >= self._progress_at:
            self._progress_at = now + _PROGRESS_SECONDS
            progress = self._read(snapshot=False)
        return Done(now - began, progress, guard_tripped=self._guard_tripped)

    def _finite(self, key: str) -> bool:
        return bool(np.isfinite(self._replicas.read([key])[key]).all())

    def _read(self, snapshot: bool) -> Reading:
        if snapshot:
            keys = {key for key, role in self._roles.items() if role is not Role.SHARED}
            keys, self._changed = keys | self._changed, set()
        else:
            keys = {key for key, role in self._roles.items() if role is Role.SUMMED}
        values = self._replicas.read(keys)
        if self._latest is None:
            return Reading(values, None, (), self._steps_held)
        outputs = self._steps[self._latest][1].outputs()
        return Reading(values, self._latest, outputs, self._steps_held)
