"""What came of a run, as plain lists and numbers for R."""

from __future__ import annotations

import time
from typing import Any

from kerasfleet.jobs.job import Job
from kerasfleet.routines import Status

_NOT_FINITE = "The weights were not finite after this step."


def describe(job: Job | None, status: Status, began: float) -> dict[str, Any]:
    if job is None:
        return {"status": status.value}
    activity = job.engine.activity
    bad_steps = [(number, "skip") for number in activity.skipped]
    bad_steps += [(activity.bad_step.number, "none")] if activity.bad_step else []
    return {
        "status": status.value,
        "steps": activity.steps_held - sum(n <= activity.steps_held for n in activity.skipped),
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
        ]
        + [
            {"step": number, "kind": "divergence", "evidence": _NOT_FINITE, "remedy": remedy}
            for number, remedy in bad_steps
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
    if job.settings.control.launcher:
        parts["link"] = effort.link
    left = max(0.0, total - sum(parts.values()))
    waiting = min(left, job.input_seconds())
    return {"startup": left - waiting, "input": waiting, **parts}
