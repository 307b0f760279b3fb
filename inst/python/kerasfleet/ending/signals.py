"""Hears of a signal at once, while a Python handler would wait for R to call Python.

Python writes the number of each signal to a socket. So does a fork of the session, such as
mclapply() makes, since it inherits the handler. Only Linux says who wrote. Elsewhere only
Ctrl-C is believed, since it goes to the session and its forks alike.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import struct
import sys
from collections.abc import Iterator

from kerasfleet.wire.channel import hang_up, wait_for

NAMES_WRITERS = sys.platform == "linux"
_CREDENTIALS = struct.Struct("iII")  # process, user and group
# While R holds an interrupt back, reticulate writes it again as fast as it can be read.
_READS_AT_ONCE = 32


class SignalSocket:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_waiting = True
        if sys.platform == "linux":
            self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)

    def wait(self, timeout: float) -> bool:
        """Waits for a signal. Returns False after `end_waiting`."""
        wait_for({self._reader: selectors.EVENT_READ}, timeout)
        return self._is_waiting

    def take(self) -> list[int]:
        """The signals that the session has got since the last call, in order."""
        own: list[int] = []
        with contextlib.suppress(BlockingIOError):
            for _ in range(_READS_AT_ONCE):
                own += self._read()
        return own

    def _read(self) -> list[int]:
        if not NAMES_WRITERS:
            return [number for number in self._reader.recv(4096) if number == signal.SIGINT]
        numbers, extras, *_ = self._reader.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        writer, *_ = _CREDENTIALS.unpack(extras[0][2])
        if writer == os.getpid():
            return list(numbers)
        if signal.SIGTERM in numbers and writer > 0:
            # The fork would have ended, but for the handler that it got from us.
            with contextlib.suppress(ProcessLookupError):
                os.kill(writer, signal.SIGKILL)
        return []

    def end_waiting(self) -> None:
        """The socket stays open, since a signal that Python cannot write would raise a SIGPIPE."""
        self._is_waiting = False
        with contextlib.suppress(BlockingIOError):
            self._writer.send(bytes(1))  # No signal has the number 0.

    def close(self) -> None:
        hang_up(self._writer)
        self._reader.close()
