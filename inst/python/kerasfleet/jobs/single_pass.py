"""The jobs that make one pass over their data: an evaluation and a prediction."""

from __future__ import annotations

from typing import Any

from kerasfleet.jobs.job import Job
from kerasfleet.jobs.passes import Pass
from kerasfleet.r_protocol.requests import ShowPass
from kerasfleet.r_protocol.routines import Routine, Status
from kerasfleet.wire.protocol import Kind


class Evaluation(Job):
    kind, name = Kind.TEST, "evaluation"
    _logs: dict[str, Any] | None = None

    def run(self) -> Routine[Status]:
        self.driver.start()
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

    def run(self) -> Routine[Status]:
        self.driver.start()
        yield from self.build_for_callbacks()
        yield from self.callbacks.attach(self.model, self.params())
        self.model.stop_predicting = False
        yield from self.passes.call("on_predict_begin", {})
        this = Pass(self.kind, self.streams[0])
        yield from self.passes.run(this)
        self.check_not_empty(this)
        self.warn_if_short(this)
        yield from self.passes.call("on_predict_end", {})
        self.notices.show(ShowPass(this.step, {}))
        return Status.STOPPED if self.model.stop_predicting else Status.COMPLETED

    def result(self) -> dict[str, Any]:
        batches = self.tally.predictions
        return {"value": self.program.predictions(batches) if batches else None}
