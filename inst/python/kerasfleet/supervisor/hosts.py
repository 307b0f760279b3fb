"""Where a trainer lives: in a child process, or on a thread. `launcher/host.py` has a third."""

from __future__ import annotations

import contextlib
import os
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
from kerasfleet.channel import Channel, Messages, Pickled
from kerasfleet.errors import TrainerError
from kerasfleet.shortages import shortage_behind
from kerasfleet.trainer import environment
from kerasfleet.trainer.loop import serve

_SCRIPTS = Path(__file__).parents[2]
_LOG_TAIL = 1 << 16


def script_command(name: str) -> list[str]:
    """The command that runs one of the package's scripts as a child of this process."""
    return [sys.executable, "-B", str(_SCRIPTS / name), str(os.getpid())]


class Host(Protocol):
    @property
    def channel(self) -> Messages: ...

    @property
    def side(self) -> Messages | None: ...

    @property
    def is_cut_off(self) -> bool:
        """Whether the channel has closed because the link is lost."""

    def confirms_silence(self) -> bool:
        """Whether a trainer from which nothing has come has had all commands, and said nothing."""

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
        return posix.describe_ending(self.process.returncode)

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


class _Near:
    is_cut_off = False

    def confirms_silence(self) -> bool:
        return True


class ProcessHost(Child, _Near):
    def __init__(self, fds: Sequence[int], env: Mapping[str, str]) -> None:
        (ours, theirs), (our_side, their_side) = socket.socketpair(), socket.socketpair()
        self.channel = Channel(ours, Pickled())
        self.side: Channel | None = Channel(our_side, Pickled())
        self._channels = self.channel, self.side
        env = {**environment.DEFAULTS, **env, **environment.FIXED}
        with theirs, their_side:
            fds = [theirs.fileno(), their_side.fileno(), *fds]
            super().__init__([*script_command("run_trainer.py"), *map(str, fds)], env, fds)

    def close(self) -> None:
        super().close()
        for channel in self._channels:
            channel.close()


class ThreadHost(_Near):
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
