"""Whatever happens in whatever order, the position is the one that the weights are at.

The ending, the tally and all below them are the real ones, on a fake host.
"""

from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fake_host import FakeRun
from kerasfleet.ending.ending import Ending
from kerasfleet.ending.states import Event, Phase
from kerasfleet.ending.winding_down import WindingDown
from kerasfleet.engine import driver
from kerasfleet.jobs.tally import Tally
from kerasfleet.r_protocol.errors import GeneratorError, TrainerError
from kerasfleet.r_protocol.routines import Status
from kerasfleet.wire.protocol import Read

pytestmark = pytest.mark.guarantee("work is kept")


def first(count):
    return list(range(1, count + 1))


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = mock.patch.object(driver, "SLICE", -1)  # so that each poll yields
        self.patch.start()
        self.run = FakeRun(max_restarts=3)
        self.driver = self.run.driver
        self.ending, self.causes = Ending(), set()
        self.model, self.saved = [], []
        self.job = None  # what the job is waiting in
        self.winding_down = None

    def update_model(self):
        self.model = self.run.trained

    def teardown(self):
        """Every ending comes to its end, with the model at the position that is saved."""
        try:
            if self.ending.state.phase is Phase.RUNNING:
                self.ending.take(Event.INTERRUPT)
            for _ in range(50):
                self.session_goes_on(100)
            assert self.ending.state.phase is Phase.ENDED
            steps = self.driver.steps_held
            assert self.saved == [steps]
            assert self.model == first(steps)
            if self.causes == {"error"}:
                assert (self.ending.state.status, steps) == (Status.FAILED, self.run.submitted)
        finally:
            self.patch.stop()

    def is_free(self):
        return self.ending.state.phase is Phase.RUNNING and self.job is None

    @precondition(is_free)
    @rule(count=st.integers(1, 5), bundled=st.integers(1, 3))
    def submit(self, count, bundled=1):
        for _ in range(count):
            self.run.submit(bundled)

    @precondition(is_free)
    @rule()
    def snapshot(self):
        self.driver.snapshots.deadline = 0
        self.submit(1)
        self.driver.snapshots.deadline = np.inf

    @precondition(is_free)
    @rule()
    def end_epoch(self):
        self.driver.snapshots.request(Read())
        self.job = self.driver.wait_for_snapshot()

    @rule(commands=st.integers(0, 6))
    def session_goes_on(self, commands):
        self.run.trainer.work(commands)
        if self.ending.state.phase is Phase.RUNNING:
            try:
                if self.job is None:
                    list(self.driver.listen(wait=True))
                elif next(self.job, None) is None:
                    self.job = None
                    self.update_model()
                    assert self.model == first(self.run.submitted)
            except TrainerError as error:
                self.ending.fail(error)
            return
        if self.winding_down is None:
            job = mock.Mock(driver=self.driver, tally=Tally(mock.Mock()))
            job.mirror.update_model = self.update_model
            job.save = lambda: self.saved.append(self.driver.steps_held)
            self.winding_down = WindingDown(self.ending, self.run.notices).run(job)
        next(self.winding_down, None)

    @rule(how=st.sampled_from(["closed", "stalled"]), commands=st.integers(0, 6))
    def trainer_fails(self, how, commands):
        setattr(self.run.trainer, how, True)
        self.causes.add(how)
        self.session_goes_on(0)
        self.session_goes_on(commands)

    @precondition(lambda self: self.run.submitted > 3)
    @rule(event=st.sampled_from([Event.INTERRUPT, Event.SIGNAL, Event.OVERDUE, Event.TIME_UP]))
    def told_to_stop(self, event):
        if event is Event.OVERDUE:  # It is the time after a signal that runs out.
            self.ending.take(Event.SIGNAL)
        self.causes.add(event)
        self.ending.take(event)

    @precondition(lambda self: self.is_free() and self.run.submitted > 3)
    @rule()
    def generator_fails(self):
        self.causes.add("error")
        self.ending.fail(GeneratorError("It failed."))

    @invariant()
    def the_snapshot_is_at_its_position(self):
        assert self.run.trained == first(self.driver.steps_held)


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=400, stateful_step_count=30)
