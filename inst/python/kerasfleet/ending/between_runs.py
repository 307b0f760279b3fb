"""Hears of a scheduler's signal while R waits for other processes, as it does in a fleet_map()."""

from __future__ import annotations

import contextlib
import signal
import threading

from kerasfleet.system import posix


class Listener:
    """R asks for `heard` often, which also lets Python run its handler."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._stack = contextlib.ExitStack()
        # A run or another map around this one must hear of the signal too, and will end R.
        outer = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        self._tell_outer = getattr(outer, "take", None)
        self.is_nested = self._tell_outer is not None
        if threading.current_thread() is threading.main_thread():
            for number in posix.ENDING_SIGNALS:
                if not posix.is_under_nohup(number):
                    self._stack.enter_context(posix.handling(number, self.take))

    def take(self, number: int, _frame: object = None) -> None:
        self._signal = self._signal or number
        if self._tell_outer is not None:
            self._tell_outer(number)

    def heard(self) -> int | None:
        return self._signal

    def close(self) -> None:
        self._stack.close()
