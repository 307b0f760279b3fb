"""Hears of a scheduler's signal at once, while a Python handler would wait for R to call Python.

Python writes the number of each signal to a socket. So does a fork of the session, such as
mclapply() makes, since it inherits the handler. Only Linux says who wrote, so only there is the
socket used.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterator

from kerasfleet import posix
from kerasfleet.channel import hang_up

_CREDENTIALS = struct.Struct("iII")  # process, user and group


class SignalSocket:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if sys.platform == "linux":
                self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
                before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
                stack.callback(signal.set_wakeup_fd, before)
            yield

    def receive(self, timeout: float) -> set[int] | None:
        """The scheduler's signals that the session has got, or None after `hang_up`."""
        self._reader.settimeout(timeout)
        try:
            if not self._reader.recv(1, socket.MSG_PEEK):
                return None
        except TimeoutError:
            return set()
        numbers, extras, *_ = self._reader.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        writer, *_ = _CREDENTIALS.unpack(extras[0][2])
        if writer == os.getpid():
            return set(numbers) & set(posix.SCHEDULER_SIGNALS)
        if signal.SIGTERM in numbers and writer > 0:
            # The fork should have ended, and would have, but for the handler that it got from us.
            with contextlib.suppress(ProcessLookupError):
                os.kill(writer, signal.SIGKILL)
        return set()

    def hang_up(self) -> None:
        hang_up(self._writer)

    def close(self) -> None:
        self._reader.close()
