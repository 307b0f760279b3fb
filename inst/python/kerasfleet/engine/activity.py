"""The one record of what an engine has done so far."""

from __future__ import annotations

from typing import NamedTuple

from kerasfleet.engine.divergences import BadStep
from kerasfleet.protocol import Reading
from kerasfleet.supervisor.supervisor import Effort, Incident


class Activity(NamedTuple):
    """The counts of steps are for this call, and leave out a fit's validation."""

    devices: tuple[str, ...]
    incidents: tuple[Incident, ...]
    effort: Effort
    update_seconds: float  # time that the session has spent writing snapshots into the model
    has_trainer: bool
    has_run_a_step: bool  # whether the present trainer has run a step
    has_steps_in_flight: bool  # whether the trainer may hold steps that the snapshot lacks
    steps_held: int  # the steps that the snapshot holds
    steps_done: int  # the steps that a trainer has run, whether or not the snapshot has them
    backlog: int  # the batches that the trainer has yet to answer for
    step_seconds: float | None  # the time per step in the latest pass, apart from start-up
    guard_tripped: bool  # whether the trainer skips the rest of this pass; see `RunStep`
    snapshot_cost: float  # in seconds, or a guess at that
    snapshots: int  # how many snapshots have been committed
    awaits_snapshot: bool
    latest: Reading  # the outputs of the last step in the snapshot
    skipped: tuple[int, ...]  # the bad steps that were left out; the counts of steps include them
    bad_step: BadStep | None  # the one before which the steps have stopped
    bad_loss_at: int | None  # the first step whose loss was not finite, though its weights were
