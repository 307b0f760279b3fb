"""What came of a run, as plain lists and numbers for R."""

from __future__ import annotations

import time
from typing import Any

from kerasfleet.jobs.job import Job
from kerasfleet.r_protocol.routines import Status

_NOT_FINITE = "The weights were not finite after this step."


def describe(job: Job | None, status: Status, began: float) -> dict[str, Any]:
    if job is None:
        return {"status": status.value}
    tally, driver = job.tally, job.driver
    bad_steps = [(number, "skip") for number in tally.skipped]
    bad_steps += [(tally.bad_step.number, "none")] if tally.bad_step else []
    return {
        "status": status.value,
        "steps": driver.steps_held - len(tally.skipped),
        "drawn": [stream.drawn for stream in job.streams],
        "devices": list(driver.devices),
        "timing": _timing(job, began),
        "starting": driver.times.starting,
        "incidents": [
            {
                "step": incident.step,
                "kind": incident.diagnosis.fault.value,
                "evidence": incident.diagnosis.text,
                "remedy": incident.remedy.value if incident.remedy else "none",
            }
            for incident in tally.incidents
        ]
        + [
            {"step": number, "kind": "divergence", "evidence": _NOT_FINITE, "remedy": remedy}
            for number, remedy in bad_steps
        ],
        **job.result(),
    }


def _timing(job: Job, began: float) -> dict[str, float]:
    """Parts of the wall time."""
    times, total = job.driver.times, time.monotonic() - began
    parts = {
        "computing": times.computing,
        "snapshots": times.snapshots + job.snapshot_seconds(),
        "callbacks": job.callbacks.seconds,
        **times.causes_of_idling(),
    }
    left = max(0.0, total - sum(parts.values()))
    waiting = min(left, job.input_seconds())
    return {"startup": left - waiting, "input": waiting, **parts}
