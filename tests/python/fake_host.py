"""A host whose trainers live inside the test, for the tests of policy. It needs no backend.

The driver, the supervisor, the feed and the trainer's commands are the real ones. Only the devices
are fake. Their one weight lists the numbers of the batches that it was trained on, and a batch may
be marked to make that weight, or the loss, not finite.
"""

import itertools
import math
import threading
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from defaults import SETTINGS
from kerasfleet.arrays.values import Role
from kerasfleet.cluster.team import Team
from kerasfleet.engine.driver import Driver
from kerasfleet.feed.store import Feed
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.supervisor.diagnosis import Failure
from kerasfleet.supervisor.host import Host
from kerasfleet.supervisor.supervisor import Placement, Supervisor
from kerasfleet.supervisor.watchdog import Watchdog
from kerasfleet.trainer.commands import Commands
from kerasfleet.wire.protocol import Done, Halt, Kind, Read, Start, Step, TensorType, Variable

ROLES = {"w": Role.SHARED, "loss": Role.SUMMED}
_VARIABLES = tuple(Variable(key, TensorType("float64", ()), ROLES[key], False) for key in ROLES)
STEP = Step(0, Kind.TRAIN, b"", (), _VARIABLES, frozenset(ROLES), "", watched=("w",), loss="loss")


class FakeFeed(Feed):
    """It is an error to look at a batch that has been released."""

    def __init__(self):
        self.held_bytes, self._arrays, self._tickets = 0, {}, itertools.count()

    def put(self, arrays, dtypes, batches=1):
        cells = (SimpleNamespace(dtype="float64", transposed=False),)
        ticket = SimpleNamespace(number=next(self._tickets), cells=cells, size=arrays[0].nbytes)
        self._arrays[ticket.number] = np.array(arrays[0])
        self.held_bytes += ticket.size
        return ticket

    def view(self, ticket, _):
        return self._arrays[ticket.number]

    def release(self, ticket):
        self.held_bytes -= self._arrays.pop(ticket.number).nbytes


class FakeDevices:
    times_emptied = 0

    def __init__(self, feed):
        self._feed, self._values = feed, {}

    def load(self, step, _):
        return SimpleNamespace(start=lambda run: self._run(step, run), skip=lambda: None)

    def _run(self, step, run):
        values, good = self._values, None
        for place, (number, loss) in enumerate(self._feed.view(run.ticket, 0)):
            values["w"], values["loss"] = np.append(values["w"], number), values["loss"] + loss
            is_good = all(np.isfinite(values[key]).all() for key in step.watched_by_devices)
            good = place if good is None and not is_good else good
        return SimpleNamespace(
            wait=lambda: None, is_over=lambda: True, outputs=tuple, good_batches=lambda: good
        )

    def assign(self, values):
        self._values.update({key: copies[0] for key, copies in values.items()})

    def read(self, keys):
        return {key: (np.array(self._values[key]),) for key in keys}

    def hold(self, keys):
        return {}

    def clear(self):
        self._values.clear()


class FakeTrainer:
    """A trainer and its channel in one. It carries out a command only when told to `work`."""

    busy, side = False, None
    bytes_read = bytes_sent = receiving_seconds = 0
    is_empty = True  # of the inbox, which this also stands for

    def __init__(self, feed, start, env):
        self.start, self.env, self.printed = start, env, ""
        self.channel, self.closed, self.stalled = self, False, False
        self.halted, self._queue, self._answers = threading.Event(), deque(), []
        self._commands = Commands(self, FakeDevices(feed), None)

    def work(self, count):
        for _ in range(0 if self.closed or self.stalled else min(count, len(self._queue))):
            command = self._queue.popleft()
            is_start = isinstance(command, Start)
            self._answers += [Done(0)] if is_start else self._commands.carry_out(command)

    def send(self, command):
        if isinstance(command, Halt):
            self.halted.set()
        elif hasattr(command, "values"):  # A real trainer gets a copy, which it empties.
            self._queue.append(replace(command, values=dict(command.values)))
        else:
            self._queue.append(command)

    def exchange(self, *_):
        answers, self._answers = self._answers, []
        self.bytes_read += len(answers)
        return answers

    def claim_queue(self):
        pass

    def confirms_silence(self):
        return True

    def failure(self):
        return Failure("crashed", self.printed)

    def log(self, _):
        return self.printed

    def close(self):
        self.closed = True


class FakeHost(Host):
    def __init__(self):
        super().__init__(FakeFeed())
        self.trainers, self.recoveries = [], 0

    def launch(self, start, env):
        self.trainers.append(FakeTrainer(self.feed, start, env))
        return self.trainers[-1]

    def recover(self):
        self.recoveries += 1
        return super().recover()


class FakeRun:
    """A driver that has loaded `STEP`, and the `events` that it has returned so far."""

    def __init__(self, devices=("CPU:0",), stops_at_bad_loss=False, **control):
        self.host, self.notices, self.events, self.submitted = FakeHost(), Notices(), [], 0
        self.settings = replace(SETTINGS, control=replace(SETTINGS.control, **control))
        watchdog = Watchdog(None, 1)
        watchdog.limit = lambda _: -1 if self.trainer.stalled else math.inf
        placement = Placement(self.host, Start(devices), {}, self.settings.control.max_restarts)
        supervisor = Supervisor(placement, watchdog)
        self.driver = Driver(supervisor, Team(), ROLES, self.settings, self.notices)
        self.driver.divergences.stops_at_bad_loss = stops_at_bad_loss
        self.driver.start()
        self.driver.load(STEP, 8)
        self.driver.assign({"w": (np.array([]),), "loss": (np.array(0.0),)})

    @property
    def trainer(self):
        return self.host.trainers[-1]

    @property
    def trained(self):
        """The numbers of the batches that the snapshot holds."""
        return list(self.driver.snapshots.variables()["w"][0])

    def submit(self, count=1, bad_steps=(), bad_losses=()):
        """A bundle of the next batches, which are numbered from 1."""
        numbers = range(self.submitted + 1, self.submitted + count + 1)
        rows = [
            [np.inf if n in bad_steps else n, np.inf if n in bad_losses else 1] for n in numbers
        ]
        batch = SimpleNamespace(arrays=[np.array(rows, float)], count=count, size=2)
        self.driver.submit(STEP, batch, ["float64"], (1, (1,)), True, self.driver.snapshots.due())
        self.submitted += count

    def step(self, commands=1000):
        """Lets the trainer work, and then polls."""
        self.trainer.work(commands)
        list(self.driver.listen(wait=True))
        self.events += self.driver.take_events()

    def settle(self):
        for _ in range(200):
            self.step()
            if not self.driver.snapshots.is_waiting:
                return
        raise AssertionError("A request was never answered.")

    def take_snapshot(self):
        self.driver.snapshots.request(Read())
        self.settle()

    def seen(self, *kinds):
        return [event for event in self.events if isinstance(event, kinds)]
