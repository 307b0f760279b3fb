"""Hears of a signal at once, while a Python handler would wait for R to call Python.

Python writes the number of each signal to a socket. So does a fork of the session, such as
mclapply() makes, since it inherits the handler. Only Linux says who wrote, so only there is the
socket used.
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

_CREDENTIALS = struct.Struct("iII")  # process, user and group


class SignalSocket:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if sys.platform == "linux":
                self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
                before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
                stack.callback(signal.set_wakeup_fd, before)
            yield

    def wait(self, timeout: float) -> bool:
        """Waits for a signal. Returns False after `hang_up`."""
        wait_for({self._reader: selectors.EVENT_READ}, timeout)
        with contextlib.suppress(BlockingIOError):
            return bool(self._reader.recv(1, socket.MSG_PEEK))
        return True

    def take(self) -> set[int]:
        """The signals that the session has got since the last call."""
        own: set[int] = set()
        with contextlib.suppress(BlockingIOError):
            while self._reader.recv(1, socket.MSG_PEEK):
                room = socket.CMSG_SPACE(_CREDENTIALS.size)
                numbers, extras, *_ = self._reader.recvmsg(4096, room)
                writer, *_ = _CREDENTIALS.unpack(extras[0][2])
                if writer == os.getpid():
                    own.update(numbers)
                elif signal.SIGTERM in numbers and writer > 0:
                    # The fork would have ended, but for the handler that it got from us.
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(writer, signal.SIGKILL)
        return own

    def hang_up(self) -> None:
        hang_up(self._writer)

    def close(self) -> None:
        self._reader.close()
