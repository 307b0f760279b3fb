"""Keeps R's objects from being freed on any thread but R's.

reticulate queues an R object that is freed on another thread. Once 32 are queued, it waits with
the GIL held, R's thread can never empty the queue, and the session is frozen. There are two ways
to get there:

- Python's cycle collector runs on whichever thread happens to allocate. So a collection on
  another thread is shown no objects, and R's thread makes up for it later. That takes a full
  collection, which is slow. To keep it rare, R's thread collects the young objects first.
- A dataset's thread calls R, and keeps the arrays that it gets, which are R's memory, in a buffer.
  So such a thread is given copies, and R's thread frees the originals.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasfleet.system.patching import replaced

_PAUSE_FACTOR = 20  # Making up for collections takes at most a twentieth of the time.
_THRESHOLD_FACTOR = 100  # how much later a collection begins by itself, outside the user's code
# Python freezes a few hundred objects by itself. A user's gc.freeze() takes all that there are.
_FROZEN_BY_PYTHON = 5000


class _Allocation:
    """Making one of these starts a collection on this thread, if the threshold has been passed."""


class _Protector:
    """A process has a single instance of this class, as it has a single collector."""

    def __init__(self) -> None:
        self._r_thread: int | None = None
        self._in_run = False
        self._users = 0  # how many are inside `hiding`
        self._is_hiding = False  # whether all objects are frozen, for a collection that is running
        self._has_thawed = False  # whether objects that the user had frozen have been unfrozen
        self._is_behind = False  # whether a collection has been emptied, and not made up for
        self._due_at = 0.0
        self._users_threshold: tuple[int, int, int] | None = None  # while a higher one is in force
        self._originals: deque[Any] = deque()  # what R has returned to other threads

    @contextlib.contextmanager
    def protecting(self) -> Iterator[None]:
        """Enter this on R's thread, around the life of any other thread. It may be nested."""
        if self._in_run:
            yield
            return
        with self.hiding(), self._copying_results():
            self._in_run = True
            try:
                yield
            finally:
                self._in_run = False
                self._originals.clear()
                self.restore_threshold()

    @contextlib.contextmanager
    def hiding(self) -> Iterator[None]:
        """As `protecting`, for threads that never call R. It may outlast a run that it began in."""
        self._r_thread, self._users = threading.get_ident(), self._users + 1
        if self._around_collection not in gc.callbacks:
            gc.callbacks.append(self._around_collection)
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._leave()

    def _leave(self) -> None:
        with contextlib.suppress(ValueError):  # The user's code has emptied the list.
            gc.callbacks.remove(self._around_collection)
        self._r_thread = None
        self._stop_hiding()
        if self._has_thawed:  # Python can only freeze everything, so the garbage goes first.
            self._has_thawed = False
            gc.collect()
            gc.freeze()

    def catch_up(self) -> None:
        """Call this often on R's thread. It raises the threshold until `restore_threshold`."""
        if not self._in_run:
            return
        self._originals.clear()
        self.restore_threshold()
        _Allocation()
        # Unfreezing has put all objects among the oldest, which only a full collection looks at.
        if self._is_behind and gc.isenabled() and (began := time.monotonic()) >= self._due_at:
            self._is_behind = False
            gc.collect()
            self._due_at = began + _PAUSE_FACTOR * (time.monotonic() - began)
        young, *older = self._users_threshold = gc.get_threshold()
        gc.set_threshold(min(young * _THRESHOLD_FACTOR, 2**31 - 1), *older)

    def restore_threshold(self) -> None:
        """Call this before the user's code runs."""
        if self._users_threshold is not None:
            gc.set_threshold(*self._users_threshold)
            self._users_threshold = None

    def _copying_results(self) -> contextlib.AbstractContextManager[None]:
        """All of Python's calls of R functions go through this function of reticulate's."""
        module = sys.modules.get("rpytools.call")
        if (call := getattr(module, "call_r_function", None)) is None:
            return contextlib.nullcontext()  # The core is running without R.

        def copying(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._r_thread:
                return call(*args, **kwargs)
            result = [call(*args, **kwargs)]
            copy = _with_copied_arrays(result[0])
            self._originals.append(result.pop())
            return copy

        return replaced(module, "call_r_function", copying)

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


def _with_copied_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_copied_arrays, value))
    if type(value) is dict:
        return {name: _with_copied_arrays(item) for name, item in value.items()}
    is_borrowed = isinstance(value, np.ndarray) and not value.flags.owndata
    return value.copy() if is_borrowed else value


_PROTECTOR = _Protector()
protecting = _PROTECTOR.protecting
hiding = _PROTECTOR.hiding
catch_up = _PROTECTOR.catch_up
restore_threshold = _PROTECTOR.restore_threshold
