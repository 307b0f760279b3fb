"""The jobs that make one pass over their data: an evaluation and a prediction."""

from __future__ import annotations

from typing import Any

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
        yield from self.build_for_callbacks()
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
        yield from self.build_for_callbacks()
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
        return {"value": self.program.predictions(batches)}
