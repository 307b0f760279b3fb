"""The time per step of one pass, apart from starting, tracing and compiling."""

from __future__ import annotations

import time


class Stopwatch:
    def __init__(self) -> None:
        self._since = time.perf_counter()
        self._batches = 0
        self._waited = self._computed = 0.0

    def skip(self) -> None:
        """Leaves out the time since the last call."""
        self._since = time.perf_counter()

    def count(self, batches: int, computed: float) -> None:
        """Adds the time since the last call. The trainer `computed` the `batches` in part of it."""
        before, self._since = self._since, time.perf_counter()
        self._batches += batches
        self._waited += self._since - before
        self._computed += computed

    @property
    def step_seconds(self) -> float | None:
        # Answers that came while the session was tracing are read at once, and take no time.
        return max(self._waited, self._computed) / self._batches if self._batches else None
