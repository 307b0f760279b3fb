"""Where a trainer lives: in a child process, or on a thread of the session."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from kerasfleet import posix
from kerasfleet.channel import Channel, Pickled
from kerasfleet.errors import TrainerError
from kerasfleet.shortages import shortage_behind
from kerasfleet.trainer.loop import serve

_SCRIPTS = Path(__file__).parents[2]
_LOG_TAIL = 1 << 16
# Otherwise glibc hands each step's memory back, and the next one faults it in again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 26),
    "MALLOC_TOP_PAD_": str(1 << 26),  # The same for other threads, whose heaps are of this size.
}


def script_command(name: str) -> list[str]:
    """The command that runs one of the package's scripts as a child of this process."""
    return [sys.executable, "-B", str(_SCRIPTS / name), str(os.getpid())]


class Host(Protocol):
    channel: Channel
    side: Channel | None

    def ending(self) -> str:
        """How the trainer ended, once its channel has closed."""

    def log(self, with_stacks: bool) -> str:
        """The end of what the trainer printed."""

    def close(self) -> None: ...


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

    def ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        status = self.process.returncode
        if status is None:
            return "closed its connection"
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        return f"exited with status {status}"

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


class ProcessHost(Child):
    def __init__(self, fds: Sequence[int], env: Mapping[str, str]) -> None:
        (ours, theirs), (our_side, their_side) = socket.socketpair(), socket.socketpair()
        self.channel = Channel(ours, Pickled())
        self.side: Channel | None = Channel(our_side, Pickled())
        self._channels = self.channel, self.side
        # The log is private, so it can have the warnings that explain a failure.
        env = {
            **_KEEP_FREED_MEMORY,
            "NCCL_DEBUG": "WARN",
            **env,
            "TF_CPP_MIN_LOG_LEVEL": "1",
            "TF_USE_LEGACY_KERAS": "0",
            "TF_CONFIG": "{}",
        }
        with theirs, their_side:
            fds = [theirs.fileno(), their_side.fileno(), *fds]
            super().__init__([*script_command("run_trainer.py"), *map(str, fds)], env, fds)

    def close(self) -> None:
        super().close()
        for channel in self._channels:
            channel.close()


class ThreadHost:
    """The session stays inside `meanwhile` until this is closed."""

    side: Channel | None = None

    def __init__(self, fds: Sequence[int], meanwhile: AbstractContextManager[object]) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(meanwhile)
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, Pickled())
        arguments = Channel(theirs, Pickled()), fds
        self._thread = threading.Thread(
            target=serve, args=arguments, name="kerasfleet", daemon=True
        )
        self._thread.start()

    def ending(self) -> str:
        return "ended"

    def log(self, with_stacks: bool) -> str:
        """The stack goes into the error's text, to show where a stalled trainer is."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if with_stacks and frame else ""

    def close(self) -> None:
        self.channel.close()
        self._thread.join(2)  # A thread cannot be killed: a stalled one is left behind.
        self._undo.close()
