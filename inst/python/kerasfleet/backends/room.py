"""Whether a trainer's devices have memory to spare, which it may trade for speed."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kerasfleet.system.nvidia import cards_of

_MARGIN = 3  # A step that is yet to come, such as a validation's, may need more than those so far.


class Room:
    """CPUs have none: their memory is the host's, and a copy would take their time from steps."""

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices
        self._free: float | None = None

    def has(self, size: int) -> bool:
        """Ask only after a step has run, since the backend takes its memory as it needs it."""
        if self._free is None:
            cards = cards_of(self._devices, os.environ)
            self._free = min((card.free_mb for card in cards), default=0) * 2**20
        return _MARGIN * size <= self._free

    def take(self, size: int) -> bool:
        """Whether there is room, as in `has`, for memory that is kept until the call ends."""
        if not self.has(size):
            return False
        self._free = (self._free or 0) - size
        return True

    def forget(self) -> None:
        self._free = None
