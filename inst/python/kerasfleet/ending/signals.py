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

from kerasfleet.channel import hang_up, wait_for

NAMES_WRITERS = sys.platform == "linux"
_CREDENTIALS = struct.Struct("iII")  # process, user and group
# While R holds an interrupt back, reticulate writes it again as fast as it can be read.
_READS_AT_ONCE = 32


class SignalSocket:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if sys.platform == "linux":
            self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)

    def wait(self, timeout: float) -> bool:
        """Waits for a signal. Returns False after `hang_up`."""
        wait_for({self._reader: selectors.EVENT_READ}, timeout)
        with contextlib.suppress(BlockingIOError):
            return bool(self._reader.recv(1, socket.MSG_PEEK))
        return True

    def take(self) -> list[int]:
        """The signals that the session has got since the last call, in order."""
        own: list[int] = []
        with contextlib.suppress(BlockingIOError):
            for _ in range(_READS_AT_ONCE):
                if not self._reader.recv(1, socket.MSG_PEEK):
                    break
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

    def hang_up(self) -> None:
        hang_up(self._writer)

    def close(self) -> None:
        self._reader.close()
