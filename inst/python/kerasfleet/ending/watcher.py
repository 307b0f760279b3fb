"""A thread that keeps watch while R is busy: for signals, the time limit and other workers."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from kerasfleet import posix
from kerasfleet.ending.signals import SignalSocket
from kerasfleet.ending.states import Event, Moments

_TICK = 0.25
_EXIT_SECONDS = 9.0  # from a scheduler's signal, if R never comes back to the run
_EXIT_AFTER_WRITING = 2.0


class Watcher:
    """`alarmed_at` tells when another worker ended. `rescue` saves what it can, on this thread."""

    def __init__(
        self,
        patience: float,
        time_limit: float,
        alarmed_at: Callable[[], float],
        rescue: Callable[[], None],
    ) -> None:
        self.signal: int | None = None
        self.patience = patience  # seconds before slow user code is reported
        self.writing = threading.RLock()  # held while a checkpoint is written
        self._signalled_at = math.inf
        self._limit_at = time.monotonic() + time_limit
        self._alarmed_at = alarmed_at
        self._rescue = rescue
        self._outer: Watcher | None = None
        self._user_code: tuple[str, float] | None = None  # what R is running, and since when
        self._switching = threading.Lock()  # between the user's code and the core
        self._has_interrupted = self._owes_interrupt = False
        self._named: set[str] = set()
        self._signals: SignalSocket | None = None
        self._hearing = threading.Lock()
        self._interrupted_at = -math.inf

    @property
    def is_nested(self) -> bool:
        """Whether the run was started by another run's callback or generator."""
        return self._outer is not None

    @property
    def owes_interrupt(self) -> bool:
        """Whether R has yet to take an interrupt that this thread has sent."""
        return self._owes_interrupt

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        handler = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        self._outer = handler if isinstance(handler, Watcher) else None
        with contextlib.ExitStack() as stack:
            signals = self._signals = stack.enter_context(contextlib.closing(SignalSocket()))
            thread = threading.Thread(target=self._watch, args=(signals,), daemon=True)
            thread.start()
            stack.callback(thread.join, 2)
            stack.callback(signals.hang_up)
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(signals.listening())
                for number in posix.SCHEDULER_SIGNALS:
                    stack.enter_context(posix.handling(number, self.take))
            yield

    def events(self, in_user_code: bool = False) -> list[Event]:
        moments = Moments(self._signalled_at, self._limit_at, self._alarmed_at())
        return moments.events(time.monotonic(), in_user_code)

    def enter_user_code(self, name: str) -> None:
        self._user_code = name, time.monotonic()

    def leave_user_code(self) -> tuple[str, float] | None:
        """What R has been running, if anything, and since when."""
        with self._switching:
            left, self._user_code = self._user_code, None
        return left

    def user_code_was_interrupted(self) -> bool:
        """Whether an interrupt has come since R began to run it."""
        if self._user_code is None or self._signals is None:
            return False
        self._hear(self._signals)
        return self._interrupted_at >= self._user_code[1]

    def claims_interrupt(self) -> bool:
        """Whether the interrupt that R has just taken was this thread's, and not the user's."""
        owed, self._owes_interrupt = self._owes_interrupt, False
        return owed

    def take(self, number: int, _frame: object = None) -> None:
        if self.signal is None:
            self.signal = number
            self._signalled_at = time.monotonic()
        if self._outer is not None:
            self._outer.take(number)

    def _watch(self, signals: SignalSocket) -> None:
        written_at = -math.inf
        while signals.wait(_TICK):
            self._hear(signals)
            self._break_into_user_code()
            self._report_slow_user_code()
            if not self.writing.acquire(blocking=False):
                written_at = time.monotonic()
                continue
            exit_at = max(self._signalled_at + _EXIT_SECONDS, written_at + _EXIT_AFTER_WRITING)
            if self.signal is not None and time.monotonic() > exit_at and not self.is_nested:
                with contextlib.suppress(Exception):
                    self._rescue()
                os._exit(128 + self.signal)
            self.writing.release()

    def _hear(self, signals: SignalSocket) -> None:
        with self._hearing:
            for number in signals.take():
                if number == signal.SIGINT:
                    self._interrupted_at = time.monotonic()
                elif number in posix.SCHEDULER_SIGNALS:
                    self.take(number)

    def _break_into_user_code(self) -> None:
        with self._switching:
            if self._user_code and not self._has_interrupted and self.events(in_user_code=True):
                self._has_interrupted = self._owes_interrupt = True
                posix.interrupt_self()

    def _report_slow_user_code(self) -> None:
        name, since = self._user_code or ("", time.monotonic())
        if time.monotonic() - since > self.patience and name not in self._named:
            self._named.add(name)
            # Straight to the descriptor: R's console belongs to the busy main thread.
            with contextlib.suppress(OSError):
                os.write(2, f"\nStill waiting for {name} after {self.patience:g} s.\n".encode())
