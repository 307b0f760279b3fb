"""Raises the learning rate from step to step, notes each step's loss, and undoes it all."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Copies
from kerasfleet.engine.context import RunContext
from kerasfleet.jobs.job import Job
from kerasfleet.jobs.passes import Pass, Update
from kerasfleet.program import compiling
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.r_protocol.routines import Routine, Status
from kerasfleet.resuming.restoring import rate_key
from kerasfleet.system.patching import replaced
from kerasfleet.wire.protocol import Kind

_MEMORY = 0.9  # the weight of the earlier steps in the smoothed loss
_FIRST_STEPS = 10  # The smoothed loss is too uncertain to judge by until after these.
# The loss has taken off once it exceeds its lowest value by so many times the size of that value.
_TAKE_OFF = 3


class RateSweep(Job):
    """The steps are taken by a fresh optimizer of the model's kind, so its own is never touched."""

    kind, name = Kind.TRAIN, "training"
    joins_cluster = False

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._losses: list[float] = []
        self._smoothed: list[float] = []
        self._first_values: dict[str, Copies] = {}
        self._restoring = contextlib.ExitStack()

    def run(self) -> Routine[Status]:
        rates, model = self.settings.rates, self.model
        self._restoring.enter_context(self.randomness.keeping_shared())
        optimizer = compiling.fresh_optimizer(model, self.program.dialect, rates[0])
        self._restoring.enter_context(replaced(model, "optimizer", optimizer))
        state = self.program.state
        state.first_values = self._first_values
        metrics = {k: v for k, v in state.declared_variables().items() if k.startswith("metric/")}
        state.read([state.add(variable, key) for key, variable in metrics.items()])
        stream = self.streams[0]
        stream.source.start_at(int(np.random.randint(2**31 - 1)), 0, None)
        self.driver.start()
        for epoch in itertools.count():
            this = Pass(self.kind, stream, epoch, update=Update.METRICS)
            yield from self.passes.begin(this)
            end = sys.maxsize if this.limit is None else this.limit
            while this.step < end and not this.ran_out and not self._is_over():
                yield from self._step(this)
            self.check_not_empty(this)
            yield from stream.end()
            if self._is_over() or not this.step:
                break
        return Status.COMPLETED

    def save(self) -> None:
        self.program.state.write(self._first_values)

    def close(self) -> None:
        self._restoring.close()
        super().close()

    def result(self) -> dict[str, Any]:
        return {"value": {"loss": np.array(self._losses), "smoothed": np.array(self._smoothed)}}

    def _step(self, this: Pass) -> Routine[None]:
        program, mirror = self.program, self.mirror
        if program.steps and (key := rate_key(program)):
            rate = self.settings.rates[len(self._losses)]
            mirror.assign({key: (np.asarray(rate, program.state.known[key].dtype),)})
        mirror.reset_metrics()
        this.limit = this.step + 1
        while (yield from self.passes.advance(this)):
            pass
        if this.ran_out:
            return
        yield from self.passes.wait_for_steps(this)
        if (loss := mirror.logs().get("loss")) is None:
            raise ModelError(
                "The model's step logs no `loss`, by which the rates could be compared.",
                "Have `train_step` return one under that name.",
            )
        self._note(float(np.mean(loss)))

    def _note(self, loss: float) -> None:
        self._losses.append(loss)
        share = (1 - _MEMORY) / (1 - _MEMORY ** len(self._losses))
        before = self._smoothed[-1] if self._smoothed else 0
        self._smoothed.append(before + share * (loss - before))

    def _is_over(self) -> bool:
        smoothed = self._smoothed
        if len(smoothed) == len(self.settings.rates) or not all(map(math.isfinite, smoothed[-1:])):
            return True
        if len(smoothed) <= _FIRST_STEPS:
            return False
        lowest = min(smoothed[_FIRST_STEPS:])
        return smoothed[-1] > max(smoothed[_FIRST_STEPS], lowest + _TAKE_OFF * abs(lowest))
