"""What can come of the commands that were sent to a trainer. `Driver.poll` returns these.

Step numbers count the steps of this call from 1, and leave out a fit's validation.
"""

from __future__ import annotations

from dataclasses import dataclass

from kerasfleet.arrays.values import Array
from kerasfleet.supervisor.diagnosis import Diagnosis
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.wire.protocol import Predictions, Reading


@dataclass(frozen=True)
class StepsDone:
    """A bundle has run. Its `result` is its predictions, or now and then the metrics so far."""

    result: Reading | Predictions | None


@dataclass(frozen=True)
class SnapshotReady:
    """A new trainer would now start from this snapshot. `latest` has its last step's outputs."""

    latest: Reading
    size: int  # in bytes


@dataclass(frozen=True)
class MetricsReady:
    """The metrics of all steps that were submitted have come, without a snapshot."""

    reading: Reading


@dataclass(frozen=True)
class BadStep:
    """The training has stopped before this step, which would make the weights not finite.

    `arrays` are its batch, unless other workers have a part of that. `traced` numbers its trace.
    """

    number: int
    traced: int
    arrays: tuple[Array, ...]


@dataclass(frozen=True)
class StepSkipped:
    """This bad step was left out, and the training goes on. It still counts as a step."""

    number: int


@dataclass(frozen=True)
class BadLoss:
    """This is the first step whose loss was not finite, though it left the weights finite."""

    number: int
    is_last: bool  # whether the training has stopped after it


@dataclass(frozen=True)
class Printed:
    stream: str  # "stdout" or "stderr"
    text: str


@dataclass(frozen=True)
class Incident:
    """The trainer has failed. Without a `remedy`, it is not replaced."""

    step: int
    diagnosis: Diagnosis
    remedy: Remedy | None


Event = (
    StepsDone | SnapshotReady | MetricsReady | BadStep | StepSkipped | BadLoss | Printed | Incident
)
