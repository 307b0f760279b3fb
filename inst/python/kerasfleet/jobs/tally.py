"""The one place where a job acts on the driver's events."""

from __future__ import annotations

from collections.abc import Iterable

from kerasfleet.engine.context import RunContext
from kerasfleet.r_protocol.requests import Print
from kerasfleet.supervisor.events import (
    BadLoss,
    BadStep,
    Event,
    Incident,
    MetricsReady,
    Printed,
    SnapshotReady,
    StepsDone,
    StepSkipped,
)
from kerasfleet.wire.protocol import Predictions, Reading

_LARGE_BYTES = 1 << 28  # A larger snapshot is not held beside the model until the pass ends.


class Tally:
    """What has come of this call's steps so far."""

    def __init__(self, context: RunContext) -> None:
        self.predictions: list[Predictions] = []
        self.progress: Reading | None = None  # metrics that a progress bar has not shown yet
        self.needs_record = False  # whether there is a new state for a fit's checkpoint
        self.skipped: list[int] = []
        self.bad_step: BadStep | None = None
        self.bad_loss: BadLoss | None = None
        self.incidents: list[Incident] = []
        self._context = context

    @property
    def has_stopped(self) -> bool:
        """Whether the training has been cut off at a value that is not finite."""
        return self.bad_step is not None or (self.bad_loss is not None and self.bad_loss.is_last)

    def take(self, events: Iterable[Event]) -> None:
        mirror, settings = self._context.mirror, self._context.settings
        for event in events:
            match event:
                case StepsDone(Reading() as reading):
                    self.progress = reading
                case StepsDone(tuple() as predictions):
                    self.predictions.append(predictions)
                case SnapshotReady(latest, size):
                    self.progress, self.needs_record = None, True
                    mirror.note_outputs(latest)
                    # A generator may call the model. With a seed, timing must not matter to it.
                    may_update = settings.seed is None or settings.data.kind == "arrays"
                    if size >= _LARGE_BYTES and may_update:
                        mirror.update_model()
                case MetricsReady(reading):
                    self.progress = None
                    mirror.note_outputs(reading)
                    self._context.program.state.write(reading.values)
                case StepSkipped(number):
                    self.skipped.append(number)
                case BadStep():
                    self.bad_step = event
                case BadLoss():
                    self.bad_loss = event
                case Printed(stream, text):
                    self._context.notices.post(Print(stream, text))
                case Incident():
                    self.incidents.append(event)
