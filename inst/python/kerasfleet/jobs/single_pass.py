"""The jobs that make one pass over their data: an evaluation and a prediction."""

from __future__ import annotations

from typing import Any

import numpy as np

from kerasfleet.jobs.job import Job
from kerasfleet.jobs.passes import Pass
from kerasfleet.protocol import Kind
from kerasfleet.requests import ShowPass
from kerasfleet.routines import Routine, Status


class Evaluation(Job):
    kind, name = Kind.TEST, "evaluation"
    _logs: dict[str, Any] | None = None

    def run(self) -> Routine[Status]:
        self.engine.start()
        yield from self.callbacks.attach(self.model, self.params())
        this = Pass(self.kind, self.streams[0])
        yield from self.evaluate(this)
        self._logs = this.logs
        self.notices.show(ShowPass(this.step, this.logs))
        return Status.STOPPED if self.model.stop_evaluating else Status.COMPLETED

    def result(self) -> dict[str, Any]:
        return {"value": self._logs}


class Prediction(Job):
    kind, name = Kind.PREDICT, "prediction"
    joins_cluster = False  # Each worker gets the predictions for what it passes.
    _pass: Pass | None = None

    def run(self) -> Routine[Status]:
        self.engine.start()
        yield from self.callbacks.attach(self.model, self.params())
        self.model.stop_predicting = False
        yield from self.passes.call("on_predict_begin", {})
        this = self._pass = Pass(self.kind, self.streams[0])
        yield from self.passes.run(this)
        self.check_not_empty(this)
        self.warn_if_short(this)
        yield from self.passes.call("on_predict_end", {})
        self.notices.show(ShowPass(this.step, {}))
        return Status.STOPPED if self.model.stop_predicting else Status.COMPLETED

    def result(self) -> dict[str, Any]:
        entries = self._pass.entries if self._pass else []
        batches = [entry.result for entry in entries if isinstance(entry.result, tuple)]
        if not batches:
            return {"value": None}
        outputs = [_join(parts) for parts in zip(*batches, strict=True)]
        return {"value": self.program.predictions(outputs)}


def _join(parts: tuple[Any, ...]) -> Any:
    """One array, or a list of rows where their shapes differ from batch to batch."""
    if len({part.shape[1:] for part in parts}) > 1:
        return [row for part in parts for row in part]
    return np.concatenate(parts)
