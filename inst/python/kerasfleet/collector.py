"""Keeps Python's cycle collector from freeing anything on a thread other than R's.

The collector runs on whichever thread happens to allocate. If it frees an R object there,
reticulate queues the object for R's thread. Once 32 are queued, reticulate waits with the GIL
held, R's thread can never empty the queue, and the session is frozen.

So a collection on another thread is shown no objects, and R's thread makes up for it later.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

_PAUSE_FACTOR = 20  # Making up for collections takes at most a twentieth of the time.
# Python freezes a few hundred objects by itself. A user's gc.freeze() takes all that there are.
_FROZEN_BY_PYTHON = 5000


class _Guard:
    """One serves the whole process, as the collector does."""

    def __init__(self) -> None:
        self._r_thread: int | None = None
        self._is_hiding = False  # whether all objects are frozen, for a collection that is running
        self._has_thawed = False  # whether objects that the user had frozen have been unfrozen
        self._is_behind = False  # whether a collection has been emptied, and not made up for
        self._due_at = 0.0

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Enter this on R's thread, around the life of any other thread. It may be nested."""
        if self._r_thread is not None:
            yield
            return
        self._r_thread = threading.get_ident()
        gc.callbacks.append(self._around_collection)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # The user's code has emptied the list.
                gc.callbacks.remove(self._around_collection)
            self._r_thread = None
            self._stop_hiding()
            if self._has_thawed:  # Python can only freeze everything, so the garbage goes first.
                self._has_thawed = False
                gc.collect()
                gc.freeze()

    def catch_up(self) -> None:
        """Call this often on R's thread.

        Unfreezing puts all objects among the oldest, which only a full collection looks at.
        """
        if self._is_behind and gc.isenabled() and (began := time.monotonic()) >= self._due_at:
            self._is_behind = False
            gc.collect()
            self._due_at = began + _PAUSE_FACTOR * (time.monotonic() - began)

    def _around_collection(self, phase: str, _details: object) -> None:
        if phase == "stop":
            self._stop_hiding()
        elif threading.get_ident() != self._r_thread:
            self._has_thawed |= gc.get_freeze_count() > _FROZEN_BY_PYTHON
            self._is_hiding = self._is_behind = True
            gc.freeze()

    def _stop_hiding(self) -> None:
        if self._is_hiding:
            self._is_hiding = False
            gc.unfreeze()


_GUARD = _Guard()
guarding = _GUARD.guarding
catch_up = _GUARD.catch_up
