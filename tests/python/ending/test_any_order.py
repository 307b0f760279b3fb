"""Whatever happens in whatever order, the position is the one that the weights are at.

The engine, the replay log and the ending are the real ones. The trainer is a fake, whose one
variable lists the batches that it has trained on.
"""

from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from defaults import SETTINGS
from kerasfleet import protocol
from kerasfleet.cluster.peers import Share
from kerasfleet.cluster.team import Team
from kerasfleet.ending.ending import Ending
from kerasfleet.ending.states import Event, Phase
from kerasfleet.ending.winding_down import WindingDown
from kerasfleet.engine import engine
from kerasfleet.errors import GeneratorError, TrainerError
from kerasfleet.notices import Notices
from kerasfleet.routines import Status
from kerasfleet.supervisor.replay import ReplayLog
from kerasfleet.supervisor.supervisor import Recovery, Supervisor
from kerasfleet.supervisor.watchdog import Watchdog
from kerasfleet.values import Role


class FakeTrainer:
    """A host and its channel in one. It carries out a command only when told to `work`."""

    busy, side = False, None
    bytes_read = bytes_sent = receiving_seconds = 0

    def __init__(self, feed):
        self.channel, self.closed, self.stalled = self, False, False
        self.feed, self.commands, self.answers = feed, deque(), []
        self.halted, self.trained, self.steps = False, [], 0

    def send(self, command):
        if isinstance(command, protocol.Halt):
            self.halted = True
        else:
            self.commands.append(command)

    def work(self, count):
        for _ in range(0 if self.closed or self.stalled else min(count, len(self.commands))):
            self.answers.append(self.carry_out(self.commands.popleft()))

    def carry_out(self, command):
        match command:
            case protocol.RunStep() if self.halted:
                return protocol.Done(0, skipped=True)
            case protocol.RunStep():
                first = self.feed.batches[command.ticket]
                self.trained += range(first, first + command.batches)
                self.steps += command.counted * command.batches
            case protocol.Assign(values, steps):
                self.trained = list(values["w"][0]) if "w" in values else self.trained
                self.steps = self.steps if steps is None else steps
            case protocol.Read():
                values = {"w": (np.array(self.trained),)}
                return protocol.Done(0, protocol.Reading(values, None, (), self.steps))
        return protocol.Done(0)

    def exchange(self, *_):
        answers, self.answers = self.answers, []
        self.bytes_read += len(answers)
        return answers

    is_cut_off = False

    def confirms_silence(self):
        return True

    def ending(self):
        return "crashed"

    def log(self, _):
        return ""

    def close(self):
        self.closed = True


class FakeFeed:
    held_bytes = 0

    def __init__(self):
        self.batches = {}

    def put(self, number, *_):
        ticket = protocol.Ticket(protocol.Block(0, number, 1), (), 1)
        self.batches[ticket] = number
        return ticket

    def is_full(self, _):
        return False

    def release(self, ticket):
        del self.batches[ticket]  # So a replay of a released batch fails the test.


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = mock.patch.object(engine, "SLICE", -1)  # so that each poll yields
        self.patch.start()
        feed, self.notices, self.team = FakeFeed(), Notices(), Team()
        self.model = {"w": (np.array([]),)}
        state = SimpleNamespace(roles={"w": Role.SHARED}, known={"w": 0})

        def write(values):
            self.model.update(values)
            state.known.update({key: copies[0] for key, copies in values.items()})

        state.write = write

        def launch(*_):
            self.trainer = FakeTrainer(feed)
            return self.trainer

        watchdog = Watchdog(None, 1)
        watchdog.limit = lambda _: -1 if self.trainer.stalled else np.inf
        recovery = Recovery(launch, protocol.Start(("CPU:0",)), {}, max_restarts=3)
        self.supervisor = Supervisor(recovery, watchdog, ReplayLog(feed.release))
        program = SimpleNamespace(state=state, steps=[])
        parts = program, self.supervisor, feed, self.team, SETTINGS, self.notices
        self.engine = engine.Engine(*parts)
        self.engine.start()
        self.ending, self.causes = Ending(), set()
        self.submitted, self.saved = 0, []
        self.job = None  # what the job is waiting in
        self.winding_down = None

    def teardown(self):
        """Every ending comes to its end, with the model at the position that is saved."""
        try:
            if self.ending.state.phase is Phase.RUNNING:
                self.ending.take(Event.INTERRUPT)
            for _ in range(50):
                self.session_goes_on(100)
            assert self.ending.state.phase is Phase.ENDED
            steps = self.supervisor.log.steps
            assert self.saved == [steps]
            assert list(self.model["w"][0]) == list(range(steps))
            if self.causes == {"error"}:
                assert (self.ending.state.status, steps) == (Status.FAILED, self.submitted)
        finally:
            self.patch.stop()

    def is_free(self):
        return self.ending.state.phase is Phase.RUNNING and self.job is None

    @precondition(is_free)
    @rule(count=st.integers(1, 5), bundled=st.integers(1, 3))
    def submit(self, count, bundled=1):
        step = SimpleNamespace(number=0, plan="", kind=protocol.Kind.TRAIN)
        traced = SimpleNamespace(step=step, signature=SimpleNamespace(dtypes=()))
        for _ in range(count):
            batch = SimpleNamespace(arrays=self.submitted, rows=1, size=1, count=bundled)
            batch.first = lambda _, batch=batch: batch
            list(self.engine.submit(traced, Share(batch, 1, batch), True, None))
            self.submitted += bundled

    @precondition(is_free)
    @rule()
    def snapshot(self):
        self.engine.snapshot_by(0)
        self.submit(1)
        self.engine.snapshot_by(np.inf)

    @precondition(is_free)
    @rule()
    def end_epoch(self):
        self.engine.request_snapshot()
        self.job = self.engine.wait_for_snapshot()

    @rule(commands=st.integers(0, 6))
    def session_goes_on(self, commands):
        self.trainer.work(commands)
        if self.ending.state.phase is Phase.RUNNING:
            try:
                if self.job is None:
                    list(self.engine.poll(wait=True))
                elif next(self.job, None) is None:
                    self.job = None
                    self.engine.update_model()
                    assert list(self.model["w"][0]) == list(range(self.submitted))
            except TrainerError as error:
                self.ending.fail(error)
            return
        if self.winding_down is None:
            log = self.supervisor.log
            job = mock.Mock(engine=self.engine, save=lambda: self.saved.append(log.steps))
            self.winding_down = WindingDown(self.ending, None, self.team, job, self.notices).run()
        next(self.winding_down, None)

    @rule(how=st.sampled_from(["closed", "stalled"]), commands=st.integers(0, 6))
    def trainer_fails(self, how, commands):
        setattr(self.trainer, how, True)
        self.causes.add(how)
        self.session_goes_on(0)
        self.session_goes_on(commands)

    @precondition(lambda self: self.submitted > 3)
    @rule(event=st.sampled_from([Event.INTERRUPT, Event.SIGNAL, Event.OVERDUE, Event.TIME_UP]))
    def told_to_stop(self, event):
        if event is Event.OVERDUE:  # It is the time after a signal that runs out.
            self.ending.take(Event.SIGNAL)
        self.causes.add(event)
        self.ending.take(event)

    @precondition(lambda self: self.is_free() and self.submitted > 3)
    @rule()
    def generator_fails(self):
        self.causes.add("error")
        self.ending.fail(GeneratorError("It failed."))

    @invariant()
    def the_snapshot_is_at_its_position(self):
        log = self.supervisor.log
        assert list(log.state().get("w", [[]])[0]) == list(range(log.steps))


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=400, stateful_step_count=30)
