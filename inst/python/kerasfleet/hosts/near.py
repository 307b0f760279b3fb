"""The hosts on the session's own machine: a child process, and a thread."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from kerasfleet.feed.store import Feed
from kerasfleet.hosts.devices import memory_is_back
from kerasfleet.hosts.fleet import Berth
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.supervisor.diagnosis import Failure
from kerasfleet.supervisor.host import Host, Trainer
from kerasfleet.system import posix
from kerasfleet.system.nvidia import Gpu, query_gpus
from kerasfleet.system.shortages import shortage_behind
from kerasfleet.trainer import environment
from kerasfleet.trainer.loop import serve
from kerasfleet.wire.channel import Pickled, SocketChannel
from kerasfleet.wire.protocol import Start

_SCRIPTS = Path(__file__).parents[2]
_LOG_TAIL = 1 << 16
_GPU_RETURN_SECONDS = 60


def script_command(name: str) -> list[str]:
    """The command that runs one of the package's scripts as a child of this process."""
    return [sys.executable, "-B", str(_SCRIPTS / name), str(os.getpid())]


class ProcessHost(Host):
    def __init__(self, berth: Berth) -> None:
        super().__init__(berth.feed)
        self._berth = berth
        self._gpus_before: list[Gpu] = []  # as they were before the run's first trainer
        self._env: Mapping[str, str] = {}
        self._has_peers = False

    def launch(self, start: Start, env: Mapping[str, str]) -> Trainer:
        self._env, self._has_peers = env, bool(start.peers)
        if start.devices[0].startswith("GPU"):
            self._gpus_before = self._gpus_before or query_gpus(env)
        return self._berth.trainer_for((start, env), lambda: _Process(self.feed.fds, env))

    def recover(self) -> Routine[None]:
        """The driver may take tens of seconds to free the memory of a process that was killed."""
        deadline = time.monotonic() + _GPU_RETURN_SECONDS
        while self._gpus_before and time.monotonic() < deadline:
            if memory_is_back(self._gpus_before, query_gpus(self._env)):
                break
            time.sleep(0.5)
            yield Wait()

    def keep(self, trainer: Trainer) -> None:
        if self._has_peers:  # A cluster's trainers are tied to each other.
            trainer.close()
        else:
            self._berth.keep(trainer)


class ThreadHost(Host):
    """For as long as a trainer runs, the session stays inside a context that `meanwhile` makes."""

    def __init__(self, feed: Feed, meanwhile: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__(feed)
        self._meanwhile = meanwhile

    def launch(self, start: Start, env: Mapping[str, str]) -> Trainer:
        return _Thread(self.feed.fds, self._meanwhile())


class Child:
    """A child process whose output is kept, in a file with no name, for when it fails."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], fds: Sequence[int] = ()
    ) -> None:
        self._log = posix.temporary_file()
        try:
            self.process = posix.spawn(command, env, self._log, fds)
        except OSError as error:
            self._log.close()
            raise shortage_behind(error) or TrainerError(
                f"Could not start a process: {error}"
            ) from None

    def failure(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        return Failure(posix.describe_ending(self.process.returncode), self.log(False))

    def log(self, with_stacks: bool = False) -> str:
        if with_stacks:
            posix.request_stacks(self.process)
            time.sleep(0.2)
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL, max(0, size - _LOG_TAIL))
        return tail.decode(errors="replace")

    def close(self) -> None:
        posix.reap(self.process)
        self._log.close()


class _Process(Child):
    def __init__(self, fds: Sequence[int], env: Mapping[str, str]) -> None:
        (ours, theirs), (our_side, their_side) = socket.socketpair(), socket.socketpair()
        self.channel = SocketChannel(ours, Pickled())
        self.side = SocketChannel(our_side, Pickled())
        env = {**environment.DEFAULTS, **env, **environment.FIXED}
        with theirs, their_side:
            fds = [theirs.fileno(), their_side.fileno(), *fds]
            super().__init__([*script_command("run_trainer.py"), *map(str, fds)], env, fds)

    def confirms_silence(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self.channel.close()
        self.side.close()


class _Thread:
    side = None

    def __init__(self, fds: Sequence[int], meanwhile: AbstractContextManager[object]) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(meanwhile)
        ours, theirs = socket.socketpair()
        self.channel = SocketChannel(ours, Pickled())
        arguments = SocketChannel(theirs, Pickled()), fds
        self._thread = threading.Thread(
            target=serve, args=arguments, name="kerasfleet", daemon=True
        )
        self._thread.start()

    def confirms_silence(self) -> bool:
        return True

    def failure(self) -> Failure:
        return Failure("ended")

    def log(self, with_stacks: bool) -> str:
        """The stack goes into the error's text, to show where a stalled trainer is."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if with_stacks and frame else ""

    def close(self) -> None:
        self.channel.close()
        self._thread.join(2)  # A thread cannot be killed: a stalled one is left behind.
        self._undo.close()
