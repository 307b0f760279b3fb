"""The one mechanism for values that are not finite: the trainer goes back, and replays.

A *bad step* makes the weights or the optimizer's state not finite, or the loss scale too small to
be of use. It is cut out of the replay log. A step whose loss alone is not finite is no bad step,
and stays in. Such a loss is looked for only once all the weights are known to be finite.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.supervisor.events import BadLoss, BadStep, StepSkipped
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.wire.protocol import LEAST_LOSS_SCALE, Command, Read, RunStep, Spoilt, Step

MOST_IN_A_ROW = 10  # The bad step that makes so many in a row stops a fit that skips them.

Finding = BadStep | StepSkipped | BadLoss


def replay_repeats(step: Step, devices: tuple[str, ...]) -> bool:
    """Whether a replay is sure to give the same bits, and so to meet the same fault."""
    return devices[0].startswith("CPU") and not step.raw_random


class Divergences:
    """`on_nan` is that of fleet_control()."""

    def __init__(self, supervisor: Supervisor, on_nan: str) -> None:
        self.stops_at_bad_loss = False  # to be set before the first step is loaded
        self.has_stopped = False  # whether the log has been cut, so that no training may follow
        self._supervisor = supervisor
        self._feed = supervisor.host.feed
        self._on_nan = on_nan
        self._unconfirmed: list[Finding] = []  # the findings that no snapshot has reached yet
        self._skipped: set[int] = set()
        self._watches_each_step = self._searches_loss = self._has_found_loss = False
        self._scale = ""  # the key of the loss scale

    def watching(self, step: Step) -> Step:
        """The step, with what the trainer is now to watch.

        A look after each step costs a small model some percent of its speed. So where a replay can
        find the step later, the trainer looks only when it is asked for a snapshot.
        """
        if self._on_nan == "continue":
            step = replace(step, watched=(), scale="", loss=step.loss * self.stops_at_bad_loss)
        self._scale = step.scale or self._scale
        each = self._watches_each_step or not replay_repeats(step, self._supervisor.devices)
        return replace(
            step,
            watches_each_step=each and bool(step.watched),
            loss="" if self._has_found_loss else step.loss,
            searches_loss=self._searches_loss,
        )

    @property
    def has_used_up_scale(self) -> bool:
        """Whether the snapshot's loss scale cannot be halved again."""
        copies = self._supervisor.log.state().get(self._scale)
        return copies is not None and bool(copies[0] < 2 * LEAST_LOSS_SCALE)

    def confirmed_by(self, steps: int) -> list[Finding]:
        """The findings that a snapshot of so many steps makes final. Each is returned once."""
        found = [f for f in self._unconfirmed if f.number <= steps + isinstance(f, BadStep)]
        self._unconfirmed = [f for f in self._unconfirmed if not any(f is its for its in found)]
        return found

    def rewind(self, spoilt: Spoilt) -> Entry | None:
        """Has the trainer, which must be idle, start again from the snapshot.

        After a step that it leaves out, it asks for a snapshot, and returns that request.
        Otherwise each further bad step nearby would need the same long replay.
        """
        if spoilt.only_loss:
            self._searches_loss = True
            self._replay()
        elif spoilt.step is None:
            self._search_for_bad_step()
        elif self._searches_loss:
            self._take_bad_loss(spoilt.step)
        else:
            return self._take_bad_step(spoilt.step)
        return None

    def _search_for_bad_step(self) -> None:
        self._watches_each_step = True
        self._replay()

    def _replay(self, steps_done: int | None = None) -> None:
        self._supervisor.log.change_steps(self.watching)
        self._supervisor.start_again(steps_done)

    def _take_bad_loss(self, number: int) -> None:
        self._searches_loss, self._has_found_loss = False, True
        if not self.stops_at_bad_loss:
            self._unconfirmed.append(BadLoss(number, is_last=False))
            self._replay()
            return
        earlier = [found for found in self._unconfirmed if found.number < number]
        self._unconfirmed, self.has_stopped = [*earlier, BadLoss(number, is_last=True)], True
        entry, run, before = self._supervisor.log.find_step(number)
        part = self._part(run, 0, before + 1)
        self._supervisor.log.replace_run(entry, [part], keeps_later=False)[0].done = True
        self._replay(steps_done=number)

    def _take_bad_step(self, number: int) -> Entry | None:
        entry, run, good = self._supervisor.log.find_step(number)
        parts: list[Command] = [self._part(run, 0, good)] if good else []
        is_too_many = self._skipped.issuperset(range(number - MOST_IN_A_ROW + 1, number))
        skips = self._on_nan == "skip" and not (is_too_many or self.has_used_up_scale)
        if skips:
            self._skipped.add(number)
            self._unconfirmed.append(StepSkipped(number))
            parts += [replace(self._part(run, good, good + 1), left_out=True), Read()]
            parts += [self._part(run, good + 1, run.batches)] if good + 1 < run.batches else []
        else:
            whole = self._arrays(run, good, good + 1) if run.all_rows == (run.rows,) else []
            self._unconfirmed.append(BadStep(number, run.step, tuple(map(np.array, whole))))
            self.has_stopped = True
        entries = self._supervisor.log.replace_run(entry, parts, keeps_later=skips)
        if good:
            entries[0].done = True
        self._replay(steps_done=number - 1)
        return next((each for each in entries if isinstance(each.command, Read)), None)

    def _part(self, run: RunStep, start: int, stop: int) -> RunStep:
        """The run of a bundle's batches from `start` to before `stop`."""
        dtypes = [cell.dtype for cell in run.ticket.cells]
        ticket = self._feed.put(self._arrays(run, start, stop), dtypes, stop - start)
        return replace(run, ticket=ticket, batches=stop - start)

    def _arrays(self, run: RunStep, start: int, stop: int) -> list[Array]:
        """A worker that has no rows has one spare row for all the batches."""
        rows = slice(start * run.rows, stop * run.rows) if run.rows else slice(None)
        return [self._feed.view(run.ticket, i)[rows] for i in range(len(run.ticket.cells))]
