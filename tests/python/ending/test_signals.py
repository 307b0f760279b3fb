"""Each of a scheduler's signals, sent for real to a session that has a fake trainer."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import kerasfleet
from kerasfleet.ending.signals import SignalSocket
from kerasfleet.system import posix

# The session prints its trainer's id. At a signal it prints the event, and the trainer's status.
SESSION = """
import math, os, sys, time
from kerasfleet.ending.watcher import Watcher
from kerasfleet.hosts.near import Child
code = "from kerasfleet.system import posix; import time; "
code += "posix.become_child(%d); print(1); time.sleep(60)"
watcher = Watcher(60, math.inf, lambda: math.inf, lambda: None)
with watcher.watching():
    trainer = Child([sys.executable, "-Buc", code % os.getpid()], os.environ)
    while not trainer.log():
        time.sleep(0.01)
    print(trainer.process.pid, flush=True)
    while not watcher.events():
        time.sleep(0.01)
    time.sleep(0.1)
    print(watcher.events()[0].name, watcher.signal, trainer.process.poll(), flush=True)
    time.sleep(60)
"""


def next_line(session):
    """The session prints whole lines, and each only once the one before has been read."""
    assert select.select([session.stdout], [], [], 30)[0], "The session has printed nothing."
    return session.stdout.readline()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
@pytest.mark.parametrize("to", ["session", "group", "job"])
def test_a_signal_ends_the_run_and_spares_the_trainer_until_the_session_dies(number, to):
    with subprocess.Popen(
        [sys.executable, "-Bc", SESSION],
        env={**os.environ, "PYTHONPATH": str(Path(kerasfleet.__file__).parents[1])},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as session:
        try:
            trainer = psutil.Process(int(next_line(session)))
            (os.kill if to == "session" else os.killpg)(session.pid, number)
            if to == "job":
                trainer.send_signal(number)
            assert next_line(session).split() == ["SIGNAL", str(int(number)), "None"]
        finally:
            session.kill()
    deadline = time.monotonic() + 10
    with contextlib.suppress(psutil.NoSuchProcess):
        while trainer.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_signal_can_still_be_written_while_the_watcher_ends():
    signals = SignalSocket()
    handling = posix.handling(signal.SIGINT, signal.default_int_handler)
    with contextlib.closing(signals), signals.listening(), handling:
        signals.end_waiting()
        assert not signals.wait(30)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert signal.SIGINT in signals.take()
