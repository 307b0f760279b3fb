"""Joins the program, the feed and the trainer: runs batches, and keeps the model in step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from kerasfleet.batches.batch import Batch
from kerasfleet.feed.store import Feed
from kerasfleet.program.program import Program, Traced
from kerasfleet.protocol import Assign, Load, Read, Reading, Run
from kerasfleet.routines import Routine, Wait
from kerasfleet.session.notices import Notices
from kerasfleet.session.settings import Settings
from kerasfleet.supervisor.devices import memory_is_back
from kerasfleet.supervisor.diagnosis import Failure, diagnose
from kerasfleet.supervisor.nvidia import query_gpus
from kerasfleet.supervisor.remedies import describe
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.supervisor.watchdog import Backlog, snapshot_due
from kerasfleet.values import Copies, Role

_SLICE = 0.05  # the longest that R goes without looking for an interrupt
_PREFETCH_SECONDS = 0.1
_PREFETCH_BYTES = 1 << 26
_PREFETCH_BATCHES = (4, 256)
_GPU_RETURN_SECONDS = 60


class Engine:
    def __init__(
        self,
        program: Program,
        supervisor: Supervisor,
        feed: Feed,
        settings: Settings,
        notices: Notices,
    ) -> None:
        self.program = program
        self.supervisor = supervisor
        self.latest = Reading({}, None, ())  # the outputs of the last step in the snapshot
        self.slice = _SLICE
        self.on_snapshot: Callable[[], None] = lambda: None
        self.on_poll: Callable[[], None] = lambda: None
        self.snapshot_deadline = float("inf")
        self._feed = feed
        self._settings = settings
        self._notices = notices
        self._loaded: set[str] = set()
        self._reads: list[Entry] = []  # snapshots asked for and not yet committed
        self._batch_bytes = 1
        self._snapshot_at = self._yielded_at = time.monotonic()

    def start(self) -> None:
        on_gpus = self.supervisor.devices[0].startswith("GPU")
        self._gpus_before = query_gpus(self._settings.env) if on_gpus else []
        self.supervisor.launch()
        self._notices.tell("open")  # R starts its own workers now, if it has any.

    def load(self, traced: Traced) -> None:
        """Sends a new step to the trainer, with the variables that it does not have yet."""
        state = self.program.state
        new = set(traced.keys) - self._loaded
        values = state.read(key for key in state.roles if key in new or key not in state.known)
        self._loaded |= new
        self.supervisor.watchdog.state_bytes += sum(values[key][0].nbytes for key in new)
        self.supervisor.submit(Load(traced.step))
        self.assign({key: values[key] for key in new})

    def assign(self, values: Mapping[str, Copies]) -> None:
        if values := {key: copies for key, copies in values.items() if key in self._loaded}:
            self.supervisor.submit(Assign(values))

    def submit(
        self, traced: Traced, batch: Batch, counted: bool = False, guard: str | None = None
    ) -> Entry:
        ticket = self._feed.put(batch.arrays, traced.signature.dtypes)
        self._batch_bytes = ticket.size
        run = Run(traced.step.number, ticket, batch.rows, batch.rows, guard)
        return self.supervisor.submit(run, counted)

    def make_room(self) -> Routine[None]:
        """Waits until another batch is wanted, and asks for a snapshot if one is due."""
        supervisor = self.supervisor
        if not self._reads and self._snapshot_due():
            self._reads.append(supervisor.submit(Read()))
        yield from self.poll(0)
        yield from self.until(
            lambda: supervisor.backlog < self._prefetch() and not supervisor.transferring
        )
        if time.monotonic() > self._yielded_at + _SLICE:
            self._yielded_at = time.monotonic()
            yield Wait()

    def barrier(self) -> Routine[None]:
        """Waits for all that was submitted, and brings the session's model up to date."""
        self._reads.append(self.supervisor.submit(Read(resume=True)))
        yield from self.until(lambda: not self._reads)
        self.update_model()

    def has_steps_in_flight(self) -> bool:
        """Whether the trainer may hold steps that the snapshot lacks."""
        entries = self.supervisor.log.entries
        return any(entry.counted for entry in entries)

    def update_model(self) -> None:
        state = self.program.state
        state.write(
            {
                key: copies
                for key, copies in self.supervisor.log.state().items()
                if len(copies) > 1 or copies[0] is not state.known[key]
            }
        )

    def push_changes(self) -> None:
        """Sends on what callbacks have done to the model."""
        self.assign(self.program.state.changes())

    def reset_metrics(self) -> None:
        self.program.model.reset_metrics()
        self.assign(self.program.state.read(self.program.state.with_role(Role.SUMMED)))

    def until(self, ready: Callable[[], bool]) -> Routine[None]:
        while not ready():
            yield from self.poll(self.slice)
            if time.monotonic() > self._yielded_at + _SLICE:
                self._yielded_at = time.monotonic()
                yield Wait()

    def poll(self, timeout: float) -> Routine[None]:
        failure = self.supervisor.poll(timeout)
        while self._reads and self._reads[0].done:
            self._commit(self._reads.pop(0))
        if failure is not None:
            yield from self._recover(failure)
        self.on_poll()

    def _prefetch(self) -> int:
        if self._settings.control.prefetch is not None:
            return self._settings.control.prefetch
        fewest, most = _PREFETCH_BATCHES
        by_time = _PREFETCH_SECONDS / (self.supervisor.step_seconds or 1)
        return int(max(fewest, min(most, by_time, _PREFETCH_BYTES / self._batch_bytes)))

    def _snapshot_due(self) -> bool:
        now, entries = time.monotonic(), len(self.supervisor.log.entries)
        cost = self.supervisor.snapshot_seconds
        backlog = Backlog(self._feed.held_bytes, entries, now - self._snapshot_at, cost)
        return backlog.bytes > 0 and (now >= self.snapshot_deadline or snapshot_due(backlog))

    def _commit(self, read: Entry) -> None:
        assert isinstance(read.result, Reading)
        self.supervisor.log.commit(read)
        if read.result.step is not None:
            self.latest = replace(read.result, values={})
        self._snapshot_at = time.monotonic()
        self.on_snapshot()

    def _recover(self, failure: Failure) -> Routine[None]:
        incident = self.supervisor.give_up_on(diagnose(failure))
        assert incident.remedy is not None
        self._notices.inform(
            "incident",
            f"The trainer {failure.summary} at step {incident.step} "
            f"({incident.diagnosis.fault.value}). {describe(incident.remedy)}",
        )
        deadline = time.monotonic() + _GPU_RETURN_SECONDS
        while self._gpus_before and time.monotonic() < deadline:
            if memory_is_back(self._gpus_before, query_gpus(self._settings.env)):
                break
            time.sleep(0.5)
            yield Wait()
        self.supervisor.launch()
