"""The one record of what an engine has done so far."""

from __future__ import annotations

from typing import NamedTuple

from kerasfleet.protocol import Reading
from kerasfleet.supervisor.supervisor import Effort, Incident


class Activity(NamedTuple):
    """Steps are those of this call, apart from a fit's validation."""

    devices: tuple[str, ...]
    incidents: tuple[Incident, ...]
    effort: Effort
    update_seconds: float  # that the session has spent on writing snapshots into the model
    has_trainer: bool
    has_run_a_step: bool  # whether the present trainer has run one
    has_steps_in_flight: bool  # whether the trainer may hold steps that the snapshot lacks
    steps_held: int  # in the snapshot
    steps_done: int  # by a trainer, whether or not the snapshot has them
    backlog: int  # the batches that the trainer has yet to answer for
    step_seconds: float | None  # in the latest pass, apart from start-up
    guard_tripped: bool  # whether the trainer skips the rest of this pass; see `RunStep`
    snapshots: int  # how many have been committed
    awaits_snapshot: bool
    latest: Reading  # the outputs of the last step in the snapshot
