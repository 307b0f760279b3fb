"""Submits commands to the trainer, and returns what comes of them as events. It knows no Keras."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from kerasfleet.arrays import bundles
from kerasfleet.arrays.values import Copies, Role
from kerasfleet.batches.batch import Batch
from kerasfleet.cluster.restarts import restarts_for
from kerasfleet.cluster.team import Team
from kerasfleet.engine.divergences import Divergences
from kerasfleet.engine.snapshots import Snapshots
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.requests import OpenSources, Wait
from kerasfleet.r_protocol.routines import SLICE, Routine
from kerasfleet.r_protocol.settings import Settings
from kerasfleet.supervisor.events import Event
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.wire.protocol import Assign, Clear, Kind, Load, Read, RunStep, Step

_DATASET_SLICE = 0.001  # A dataset's call of R is only served when a wait ends.


class Driver:
    """The counts of steps are for this call, and leave out a fit's validation.

    `roles` will have each variable's role by the time that the variable is assigned.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        team: Team,
        roles: Mapping[str, Role],
        settings: Settings,
        notices: Notices,
    ) -> None:
        self.host, self.times = supervisor.host, supervisor.host.times
        self._events: list[Event] = []  # the events that have not been returned yet
        self.divergences = Divergences(supervisor, settings.control.on_nan)
        self.snapshots = Snapshots(supervisor, team, roles, self.divergences, self._events)
        self._supervisor = supervisor
        self._restarts = restarts_for(team, supervisor, notices)
        self._overlaps_snapshots = team.can_step_during_snapshot
        self._notices = notices
        self._prefetch = settings.control.prefetch
        kinds = [data.kind for data in (settings.data, settings.validation) if data]
        self._slice = _DATASET_SLICE if "dataset" in kinds else SLICE
        self._last_runs: dict[Kind, tuple[int, int]] = {}  # the step's number, the batch's size
        self._yielded_at = time.monotonic()

    # Where the trainer stands

    @property
    def devices(self) -> tuple[str, ...]:
        return self._supervisor.devices

    @property
    def has_trainer(self) -> bool:
        return self._supervisor.alive

    @property
    def has_run_a_step(self) -> bool:
        """Whether the present trainer has run a step, and so is no longer starting."""
        return self._supervisor.watchdog.warm

    @property
    def steps_held(self) -> int:
        """The steps that the snapshot holds."""
        return self._supervisor.log.steps

    @property
    def steps_done(self) -> int:
        """The steps that a trainer has run, whether or not the snapshot holds them."""
        return self._supervisor.steps_done

    @property
    def has_steps_in_flight(self) -> bool:
        """Whether steps have been submitted that the snapshot does not hold."""
        return self._supervisor.log.counted_runs > 0

    @property
    def backlog(self) -> int:
        """The batches that the trainer has yet to answer for."""
        return self._supervisor.backlog

    def room_for(self, kind: Kind, step: int | None = None) -> int:
        """How many batches may now come in one bundle. It is 0 while the trainer has enough.

        The bundle is for the `step` with that number, or else for the last one of its kind.
        """
        supervisor, (last, size) = self._supervisor, self._last_runs.get(kind, (-1, 0))
        is_in_doubt = supervisor.is_spoilt or self.divergences.has_stopped
        must_wait = self.snapshots.pending and (is_in_doubt or not self._overlaps_snapshots)
        if must_wait or supervisor.transferring:
            return 0
        seconds = self.times.per_batch.get(last if step is None else step, 0)
        return bundles.room(seconds, size, self._prefetch, supervisor.backlog, self.host.delay)

    # Commands

    def start(self) -> None:
        self._restarts.launch()
        self._notices.post(OpenSources())

    def load(self, step: Step, written_bytes: int) -> None:
        """Adds a traced step. The variables that it changes take `written_bytes`."""
        self.snapshots.expect(written_bytes)
        self.times.stopwatch.skip()  # The time since the last answer went to tracing.
        self._supervisor.submit(Load(self.divergences.watching(step)))

    def assign(self, values: dict[str, Copies]) -> None:
        self._supervisor.submit(Assign(values))

    def clear(self) -> None:
        """Drops all traced steps and all variables."""
        self._supervisor.submit(Clear())

    def submit(
        self,
        step: Step,
        batch: Batch,
        dtypes: Sequence[str],
        rows: tuple[int, tuple[int, ...]],
        counted: bool,
        then_snapshot: bool,
    ) -> None:
        """Runs a bundle. `rows` are the `rows` and `all_rows` of `RunStep`."""
        ticket = self.host.feed.put(batch.arrays, dtypes, batch.count)
        self._last_runs[step.kind] = step.number, batch.size
        self._supervisor.submit(RunStep(step.number, ticket, *rows, counted, batch.count))
        if then_snapshot:
            self.snapshots.request(Read(aside=self._overlaps_snapshots))

    def halt(self) -> bool:
        """See `Supervisor.halt`."""
        return self._supervisor.halt()

    def keep_to_one_device(self) -> Routine[None]:
        """Ends the trainer, once the snapshot holds its steps. The next will have one device."""
        if any(self._supervisor.log.runs()):
            self.snapshots.request(Read())
            yield from self.wait_for_snapshot()
        self._supervisor.keep_to_one_device()

    # Events

    def poll(self, wait: bool) -> Routine[list[Event]]:
        """What has happened since the last call. With `wait`, it waits a moment for news."""
        yield from self.listen(wait)
        return self.take_events()

    def take_events(self) -> list[Event]:
        """Returns the events that are waiting, without looking at the trainer."""
        events, self._events[:] = self._events[:], []
        return events

    def listen(self, wait: bool, may_restart: bool = True) -> Routine[None]:
        """Looks after the trainer, and keeps the events for the next `poll`.

        A trainer that has failed is replaced. Without `may_restart`, its failure is an error.
        """
        events, failure = self._restarts.wait(self._slice if wait else 0)
        self._events += events
        if diagnosis := self._restarts.judge(failure):
            self._events.append(incident := self._supervisor.give_up_on(diagnosis, may_restart))
            self.snapshots.retake()
            yield from self._restarts.recover(incident)
        self.snapshots.collect()
        if time.monotonic() > self._yielded_at + SLICE:
            self._yielded_at = time.monotonic()
            yield Wait()

    def wait_until(self, is_ready: Callable[[], bool], may_restart: bool = True) -> Routine[None]:
        while not is_ready():
            yield from self.listen(True, may_restart)

    def wait_for_snapshot(self, may_restart: bool = True) -> Routine[None]:
        return self.wait_until(lambda: not self.snapshots.pending, may_restart)
