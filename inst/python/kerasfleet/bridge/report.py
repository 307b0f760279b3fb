"""What came of a run, as plain lists and numbers for R."""

from __future__ import annotations

import time
from typing import Any

from kerasfleet.jobs.job import Job
from kerasfleet.routines import Status


def describe(job: Job | None, status: Status, began: float) -> dict[str, Any]:
    if job is None:
        return {"status": status.value}
    activity = job.engine.activity
    return {
        "status": status.value,
        "steps": activity.steps_held,
        "drawn": [stream.drawn for stream in job.streams],
        "devices": list(activity.devices),
        "timing": _timing(job, began),
        "starting": activity.effort.starting,
        "incidents": [
            {
                "step": incident.step,
                "kind": incident.diagnosis.fault.value,
                "evidence": incident.diagnosis.text,
                "remedy": incident.remedy.value if incident.remedy else "none",
            }
            for incident in activity.incidents
        ],
        **job.result(),
    }


def _timing(job: Job, began: float) -> dict[str, float]:
    """Parts of the wall time."""
    effort, total = job.engine.activity.effort, time.monotonic() - began
    parts = {
        "computing": effort.computing,
        "snapshots": effort.snapshots + job.snapshot_seconds(),
        "callbacks": job.callbacks.seconds,
    }
    left = max(0.0, total - sum(parts.values()))
    waiting = min(left, job.input_seconds())
    return {"startup": left - waiting, "input": waiting, **parts}
