"""A thread that keeps watch while R is busy: for signals, other workers and long silences."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from kerasfleet import posix

_EXIT_AFTER = 9.0  # seconds from a scheduler's signal, if R never comes back to the run


class Sentinel:
    def __init__(self, patience: float, others_have_ended: Callable[[], bool]) -> None:
        self.patience = patience
        self.signal: int | None = None
        self.signalled_at = 0.0
        self.saving = False
        self.activity: tuple[str, float] | None = None  # the user's code that R is in, since when
        self._others_have_ended = others_have_ended
        self._owes_interrupt = False
        self._named: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        ours.settimeout(0.25)
        thread = threading.Thread(target=self._watch, args=(ours,), daemon=True)
        with contextlib.ExitStack() as stack:
            stack.callback(ours.close)
            thread.start()
            stack.callback(thread.join, 2)
            stack.callback(theirs.close)
            if threading.current_thread() is threading.main_thread():
                # A Python handler only runs when R next calls Python. The socket hears at once.
                before = signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False)
                stack.callback(signal.set_wakeup_fd, before)
                for number in posix.SCHEDULER_SIGNALS:
                    stack.enter_context(posix.handling(number, self.take))
            yield

    def claims_interrupt(self) -> bool:
        """Whether the interrupt that R has just taken was this thread's, and not the user's."""
        owed, self._owes_interrupt = self._owes_interrupt, False
        return owed

    def take(self, number: int) -> None:
        if self.signal is None:
            self.signalled_at = time.monotonic()
            self.signal = number

    def _watch(self, sock: socket.socket) -> None:
        interrupted = False
        while True:
            with contextlib.suppress(TimeoutError):
                if not (numbers := sock.recv(4096)):
                    return
                for number in set(numbers) & set(posix.SCHEDULER_SIGNALS):
                    self.take(number)
            if self.activity and not interrupted and (self.signal or self._others_have_ended()):
                interrupted = self._owes_interrupt = True
                os.kill(os.getpid(), signal.SIGINT)  # Breaks out of the user's code.
            overdue = time.monotonic() > self.signalled_at + _EXIT_AFTER
            if self.signal is not None and overdue and not self.saving:
                os._exit(128 + self.signal)
            self._name_the_silent()

    def _name_the_silent(self) -> None:
        name, since = self.activity or ("", time.monotonic())
        if time.monotonic() - since > self.patience and name not in self._named:
            self._named.add(name)
            # Straight to the descriptor: R's console belongs to the busy main thread.
            with contextlib.suppress(OSError):
                os.write(2, f"\nStill waiting for {name} after {self.patience:g} s.\n".encode())
