"""Finds out whether a step of the user's own averages over rows, as it is taken to.

A step that averages makes the same gradients when every row comes twice.
"""

from __future__ import annotations

import numpy as np

from kerasfleet.batches.batch import Batch
from kerasfleet.program.program import Traced
from kerasfleet.protocol import Read, Reading
from kerasfleet.routines import Routine
from kerasfleet.session.engine import Engine
from kerasfleet.values import Array

WARNING = (
    "The model's loss seems to sum over rows, not to average, so on several replicas its "
    "gradients will be smaller than on one device. If the whole loss is a sum, say so with "
    '`fleet_control(step_reduction = "sum")`; if it is a mean, "mean" turns this check off.'
)


def sums_over_rows(engine: Engine, traced: Traced, batch: Batch) -> Routine[bool]:
    """Runs the trial steps and undoes them. Nothing else may be under way."""
    replicas = len(engine.supervisor.devices)
    rows = np.arange(min(batch.rows, 16, max(2, batch.rows // (2 * replicas))))
    before = engine.supervisor.log.state()
    seeds = engine.program.seed_keys

    def norms(copies: int) -> Routine[Array]:
        reads = []

        def undo() -> None:
            """Queued with the trial, so that an interrupt cannot leave that in the weights."""
            reads.append(engine.supervisor.submit(Read(snapshot=False)))
            engine.assign({k: before[k] for k in traced.step.writes if k not in seeds})

        trial = batch.take(np.tile(rows, copies * replicas))
        yield from engine.submit(traced, trial, trial.rows, undo=undo)
        (read,) = reads
        yield from engine.until(lambda: read.done)
        assert isinstance(read.result, Reading)
        (first, *_) = yield from engine.gather(read.result.outputs[-1])
        return np.asarray(first)  # so that all workers make as many trials

    # Noise can pass for a sum once, but hardly three times.
    trials, threshold = (3, 1.6) if traced.random else (1, 1.02)
    try:
        for _ in range(trials):
            single, double = (yield from norms(1)), (yield from norms(2))
            if not np.any((double > threshold * single) & (single > 1e-6) & np.isfinite(double)):
                return False
        return True
    finally:
        engine.assign({key: before[key] for key in traced.step.writes & seeds})
