"""A thread that keeps watch while R is busy: for signals, the time limit and other workers."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from kerasfleet.ending.interrupts import Interrupts
from kerasfleet.ending.signals import NAMES_WRITERS, SignalSocket
from kerasfleet.ending.states import Event, Moments
from kerasfleet.system import posix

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
        self._interrupts = Interrupts()
        self._wants_suspending = False  # whether Ctrl-Z has come, and no SIGCONT after it
        self._named: set[str] = set()
        self._signals: SignalSocket | None = None
        self._lock = threading.Lock()  # over the user's code, the interrupts and the socket

    @property
    def is_nested(self) -> bool:
        """Whether the run was started by another run's callback or generator."""
        return self._outer is not None

    @property
    def owes_interrupt(self) -> bool:
        """Whether R has yet to take an interrupt that the run has acted on already."""
        return self._interrupts.owed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        handler = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        self._outer = handler if isinstance(handler, Watcher) else None
        with contextlib.ExitStack() as stack:
            signals = self._signals = stack.enter_context(contextlib.closing(SignalSocket()))
            stack.callback(self._stop_hearing)
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(signals.listening())
                for number in posix.ENDING_SIGNALS:
                    if not posix.is_under_nohup(number):
                        stack.enter_context(posix.handling(number, self.take))
                if NAMES_WRITERS:
                    stack.enter_context(posix.deferring_ctrl_z())
            thread = threading.Thread(target=self._watch, args=(signals,), daemon=True)
            thread.start()
            stack.callback(thread.join, 2)
            stack.callback(signals.end_waiting)
            yield

    def events(self, in_user_code: bool = False) -> list[Event]:
        moments = Moments(self._signalled_at, self._limit_at, self._alarmed_at())
        return moments.events(time.monotonic(), in_user_code)

    def enter_user_code(self, name: str) -> None:
        self._interrupts.enter_user_code()
        self._user_code = name, time.monotonic()

    def leave_user_code(self) -> tuple[str, float] | None:
        """What R has been running, if anything, and since when."""
        with self._lock:
            left, self._user_code = self._user_code, None
        return left

    def has_unreported_interrupt(self) -> bool:
        with self._lock:
            self._hear()
            return self._interrupts.unreported

    def report_interrupt(self) -> bool:
        """R has caught an interrupt. Returns whether it is a new one, from the user."""
        with self._lock:
            self._hear()
            return self._interrupts.report()

    def count_unreported_interrupt(self) -> bool:
        """Whether the user has sent an interrupt that R has not caught, and may never catch.

        R is then made to catch one, which will not count again.
        """
        with self._lock:
            self._hear()
            counts = self._interrupts.count_unreported()
            if self._interrupts.owed:
                posix.interrupt_self()
            return counts

    def take(self, number: int, _frame: object = None) -> None:
        if self.signal is None:
            self.signal = number
            self._signalled_at = time.monotonic()
        if self._outer is not None:
            self._outer.take(number)

    def _watch(self, signals: SignalSocket) -> None:
        written_at = -math.inf
        while signals.wait(_TICK):
            with self._lock:
                self._hear()
                self._break_into_user_code()
                if self._wants_suspending:
                    self._wants_suspending = False
                    posix.suspend_with_children()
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

    def _hear(self) -> None:
        for number in self._signals.take() if self._signals else ():
            if number == signal.SIGINT:
                self._interrupts.hear(time.monotonic())
            elif number in posix.ENDING_SIGNALS:
                self.take(number)
            elif number in posix.JOB_CONTROL_SIGNALS:
                self._wants_suspending = number == signal.SIGTSTP
                if number == signal.SIGCONT:
                    posix.signal_children(number)

    def _stop_hearing(self) -> None:
        self._signals = None

    def _break_into_user_code(self) -> None:
        if self._user_code:
            must_end = bool(self.events(in_user_code=True))
            if self._interrupts.should_break_in(time.monotonic(), must_end):
                posix.interrupt_self()

    def _report_slow_user_code(self) -> None:
        name, since = self._user_code or ("", time.monotonic())
        if time.monotonic() - since > self.patience and name not in self._named:
            self._named.add(name)
            # Straight to the descriptor: R's console belongs to the busy main thread.
            with contextlib.suppress(OSError):
                os.write(2, f"\nStill waiting for {name} after {self.patience:g} s.\n".encode())
