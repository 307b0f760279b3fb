"""Keeps the devices busy: the next run is started before the last one's end is awaited."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from kerasfleet.backends.running import Held, LoadedStep, Replicas, Started
from kerasfleet.wire.protocol import Done, Kind, Predictions, Reading, RunStep, Spoilt, Step

# A halt waits for two runs that overlap. After a longer run, the pause is too short to matter.
_LONGEST_OVERLAPPED_SECONDS = 1.5
_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class _InFlight:
    step: Step
    started: Started
    began: float
    metrics: Held | None  # for a progress bar, if that is due
    emptied: bool
    steps_before: int


class Runs:
    """Each run's answer comes from `start` or `finish`, in order. Its time is the devices'."""

    def __init__(self, replicas: Replicas) -> None:
        self.latest: tuple[int, Started] | None = None  # the last run's step, unless it predicts
        self.spoilt: Spoilt | None = None
        self.free_at = time.perf_counter()  # when the last command ended
        self._replicas = replicas
        self._in_flight: _InFlight | None = None
        self._compiled: set[Hashable] = set()
        self._last_seconds = 0.0
        self._progress_at = 0.0

    def start(
        self,
        run: RunStep,
        step: Step,
        loaded: LoadedStep,
        metrics: Sequence[str],
        steps_before: int,
    ) -> Iterator[Done]:
        """Yields the answer to the run before, and to this run if it is over already."""
        # While a new form is compiled, the session would take the run before it for stalled.
        form = run.step, run.all_rows, tuple(cell.transposed for cell in run.ticket.cells)
        if form not in self._compiled or self._last_seconds > _LONGEST_OVERLAPPED_SECONDS:
            yield from self.finish()
        began, times_emptied = time.perf_counter(), self._replicas.times_emptied
        try:
            started, held = loaded.start(run), None
            if step.kind is not Kind.PREDICT and began >= self._progress_at:
                self._progress_at, held = began + _PROGRESS_SECONDS, self._replicas.hold(metrics)
        finally:
            yield from self.finish()
        if emptied := self._replicas.times_emptied > times_emptied:
            self._compiled.clear()
        self._in_flight = _InFlight(step, started, began, held, emptied, steps_before)
        if step.kind is not Kind.PREDICT:
            self.latest = step.number, started
        if form not in self._compiled or started.is_over():
            self._compiled.add(form)
            yield from self.finish()

    def finish(self) -> Iterator[Done]:
        """Waits for the run in flight, if there is one, and yields its answer."""
        run, self._in_flight = self._in_flight, None
        if run is None:
            return
        run.started.wait()
        if self.spoilt is None and (good := run.started.good_batches()) is not None:
            self.spoilt = Spoilt(run.steps_before + good + 1)
        result: Reading | Predictions | None = None
        if run.step.kind is Kind.PREDICT:
            result = run.started.predictions()
        elif run.metrics is not None:
            values = {key: read() for key, read in run.metrics.items()}
            result = Reading(values, run.step.number, run.started.outputs())
        self._last_seconds, idle = self.account(run.began)
        yield Done(self._last_seconds, result, idle=idle, emptied=run.emptied, spoilt=self.spoilt)

    def account(self, began: float) -> tuple[float, float]:
        """A command has just ended. Returns its own time, and the devices' idle time before it."""
        before, self.free_at = self.free_at, time.perf_counter()
        return self.free_at - max(began, before), max(0.0, began - before)
