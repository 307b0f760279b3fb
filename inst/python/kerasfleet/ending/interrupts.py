"""Counts each Ctrl-C exactly once, whether or not it reaches R. No I/O, no clock.

An interrupt is *heard* as a signal, and *reported* when R catches it. A library can swallow it in
between, as Python does with one that lands in a finalizer. The session cannot tell a swallowed
interrupt from one that R has yet to act on. So it sends the signal again, which is harmless:
R keeps one flag for all that are pending.
"""

from __future__ import annotations

import math

from kerasfleet.ending.states import USER_CODE_SECONDS


class Interrupts:
    def __init__(self) -> None:
        self.owed = False  # whether R has yet to report an interrupt that is not to be counted
        self._heard_at = math.inf  # when the user's interrupt came, until it has been counted
        self._sent_at = -math.inf
        self._is_unwinding = False  # whether an interrupt is taking R out of the user's code

    def enter_user_code(self) -> None:
        self._is_unwinding = False

    @property
    def unreported(self) -> bool:
        return self.owed or self._heard_at < math.inf

    def hear(self, now: float) -> None:
        """reticulate repeats the signal for as long as R holds an interrupt back."""
        if not self.owed:
            self._heard_at = min(self._heard_at, now)

    def report(self) -> bool:
        """R has caught an interrupt. Returns whether it is the user's, and is to be counted."""
        counts = self._heard_at < math.inf or not self.owed
        self.owed, self._heard_at, self._is_unwinding = False, math.inf, True
        return counts

    def count_unreported(self) -> bool:
        """Returns whether the user has interrupted. If `owed` is then true, send the signal."""
        counts = self._heard_at < math.inf
        self.owed, self._heard_at = self.unreported, math.inf
        return counts

    def should_break_in(self, now: float, run_must_end: bool) -> bool:
        """Whether to send the signal now, to break off the user's code that R is running."""
        is_swallowed = now >= self._heard_at + USER_CODE_SECONDS
        is_too_soon = self._is_unwinding or now < self._sent_at + USER_CODE_SECONDS
        if is_too_soon or not (run_must_end or is_swallowed):
            return False
        self.owed |= run_must_end
        self._sent_at = now
        return True
