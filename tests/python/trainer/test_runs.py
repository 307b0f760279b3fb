"""The order in which a trainer starts runs and waits for them, on devices that only take notes."""

import itertools
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest

from kerasfleet.trainer.runs import Runs
from kerasfleet.wire.channel import Pickled, SocketChannel
from kerasfleet.wire.protocol import Block, Kind, RunStep, Ticket


class Devices:
    """Each wait takes `seconds` on a clock of its own."""

    times_emptied = 0

    def __init__(self, monkeypatch, seconds):
        self.notes, self.now, self.seconds, self.numbers = [], 0, seconds, itertools.count()
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def hold(self, keys):
        return {}

    def start(self, run):
        number = next(self.numbers)
        if run.rows == 0:
            raise ValueError("a bad batch")
        self.notes.append(f"start {number}")

        def wait():
            self.now += self.seconds
            self.notes.append(f"wait {number}")

        return SimpleNamespace(
            is_over=lambda: False, wait=wait, outputs=tuple, good_batches=lambda: None
        )

    def answers(self, *all_rows):
        runs, step = Runs(self), SimpleNamespace(kind=Kind.TRAIN, number=0)
        for rows in all_rows:
            run = RunStep(0, Ticket(Block(0, 0, 1), (), 1), rows, (rows,))
            yield from runs.start(run, step, self, [], 0)
        yield from runs.finish()


def test_the_next_run_starts_before_the_last_has_ended_and_no_time_is_idle(monkeypatch):
    devices = Devices(monkeypatch, 0.25)
    answers = list(devices.answers(8, 8, 8, 8))
    assert devices.notes[2:] == ["start 1", "start 2", "wait 1", "start 3", "wait 2", "wait 3"]
    assert [(done.seconds, done.idle) for done in answers] == [(0.25, 0)] * 4


@pytest.mark.parametrize(("seconds", "rows"), [(5, (8, 8, 8)), (0.25, (8, 8, 7))])
def test_neither_a_long_run_nor_a_compilation_overlaps(seconds, rows, monkeypatch):
    devices = Devices(monkeypatch, seconds)
    assert len(list(devices.answers(*rows))) == 3
    assert devices.notes == [f"{what} {i}" for i in range(3) for what in ("start", "wait")]


def test_the_run_before_one_that_fails_is_answered(monkeypatch):
    answers = []
    with pytest.raises(ValueError, match="a bad batch"):
        answers.extend(Devices(monkeypatch, 0.25).answers(8, 8, 0))
    assert len(answers) == 2


def test_an_array_of_zeros_is_made_at_the_other_end():
    ours, theirs = (SocketChannel(end, Pickled()) for end in socket.socketpair())
    zeros, negative = np.zeros((500, 100), "f4"), np.zeros(1 << 14, "f4")
    negative[-1] = -0.0
    ours.send(zeros)
    assert ours.bytes_sent < 1000
    ours.send(negative)
    came = theirs.receive(5)
    assert [(a.shape, a.tobytes()) for a in came] == [
        (a.shape, a.tobytes()) for a in (zeros, negative)
    ]
    ours.close()
    theirs.close()
