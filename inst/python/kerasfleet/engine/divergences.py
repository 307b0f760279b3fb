"""Takes the trainer back to just before a *bad step*: one that leaves the training unable to go on.

Such a step makes the weights or the optimizer's state not finite, or the loss scale too small to be
of use. A replay also finds the first step whose loss alone is not finite, which is no bad step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kerasfleet.feed.store import Feed
from kerasfleet.protocol import LEAST_LOSS_SCALE, Command, Read, RunStep, Spoilt, Step
from kerasfleet.supervisor.replay import Entry
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.values import Array

MOST_IN_A_ROW = 10  # The bad step that makes so many in a row stops a fit that skips them.


@dataclass(frozen=True)
class BadStep:
    """`number` counts this call's steps from 1. `arrays` are its batch, for the step `traced`."""

    number: int
    traced: int
    arrays: tuple[Array, ...]


class Divergences:
    """With `skips`, the steps go on after a bad one, as if its batch had never been."""

    def __init__(self, supervisor: Supervisor, feed: Feed, skips: bool) -> None:
        self.skipped: tuple[int, ...] = ()  # the numbers of the steps that were left out
        self.stopped_at: BadStep | None = None
        self.bad_loss_at: int | None = None  # the first step whose loss alone was not finite
        self._searches_loss = False
        self._scale = ""  # the key of the loss scale
        self._supervisor = supervisor
        self._feed = feed
        self._skips = skips

    def watching(self, step: Step) -> Step:
        """The step, with its loss looked at as that now has to be."""
        self._scale = step.scale or self._scale
        loss = step.loss if self.bad_loss_at is None else ""
        return replace(step, loss=loss, searches_loss=self._searches_loss)

    @property
    def has_used_up_scale(self) -> bool:
        """Whether the snapshot's loss scale cannot be halved again."""
        copies = self._supervisor.log.state().get(self._scale)
        return copies is not None and bool(copies[0] < 2 * LEAST_LOSS_SCALE)

    def rewind(self, spoilt: Spoilt) -> Entry | None:
        """Has the trainer, which must be idle, start again from the snapshot.

        Returns the request for a snapshot that it has put in after a skipped step. Without that,
        each bad step nearby would need the same long replay.
        """
        supervisor, log, read = self._supervisor, self._supervisor.log, None
        if spoilt.only_loss or (self._searches_loss and spoilt.step is not None):
            self._searches_loss, self.bad_loss_at = spoilt.only_loss, spoilt.step
            log.change_steps(self.watching)
            supervisor.start_again()
            return None
        if spoilt.step is None:  # The replay is to tell which step it was.
            log.watch_each_step()
            supervisor.start_again()
            return None
        entry, good = log.find_step(spoilt.step)
        run = entry.command
        assert isinstance(run, RunStep)
        parts: list[Command] = [self._part(run, 0, good)] if good else []
        earlier = range(spoilt.step - MOST_IN_A_ROW + 1, spoilt.step)
        may_skip = self._skips and not self.has_used_up_scale
        if may_skip and not all(number in self.skipped for number in earlier):
            self.skipped += (spoilt.step,)
            parts += [replace(self._part(run, good, good + 1), left_out=True), Read()]
            parts += [self._part(run, good + 1, run.batches)] if good + 1 < run.batches else []
        else:
            arrays = tuple(map(np.array, self._arrays(run, good, good + 1)))
            self.stopped_at = BadStep(spoilt.step, run.step, arrays)
        entries = log.replace_run(entry, parts, keeps_later=self.stopped_at is None)
        read = next((each for each in entries if isinstance(each.command, Read)), None)
        if good:
            entries[0].done = True
        supervisor.start_again(steps_done=spoilt.step - 1)
        return read

    def _part(self, run: RunStep, start: int, stop: int) -> RunStep:
        """The run of a bundle's batches from `start` to before `stop`."""
        dtypes = [cell.dtype for cell in run.ticket.cells]
        ticket = self._feed.put(self._arrays(run, start, stop), dtypes, stop - start)
        return replace(run, ticket=ticket, batches=stop - start)

    def _arrays(self, run: RunStep, start: int, stop: int) -> list[Array]:
        """A worker that has no rows has one spare row for all the batches."""
        rows = slice(start * run.rows, stop * run.rows) if run.rows else slice(None)
        return [self._feed.view(run.ticket, i)[rows] for i in range(len(run.ticket.cells))]
