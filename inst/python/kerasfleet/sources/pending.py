"""Calls of R that other threads have queued for the main thread.

reticulate hands them over as Python's "pending calls", which the main thread
serves between any two of its own instructions, one at a time.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)

_TURNS = 200  # of the main thread, each of which would have served a call if it could

# The queue is the interpreter's, so any run's source can disturb any other run's trace.
_callers: set[object] = set()


@contextlib.contextmanager
def expecting_calls() -> Iterator[None]:
    """Says that other threads may queue calls until the block ends."""
    _callers.add(caller := object())
    try:
        yield
    finally:
        _callers.remove(caller)


def without_pending_calls(function: Callable[[], T]) -> T:
    """Keeps a dataset's R code from running in the middle of a trace, inside its graph.

    Pending calls do not nest, so `function` is run as one.
    """
    if not _callers or threading.current_thread() is not threading.main_thread():
        return function()
    waiting = [function]
    outcome: list[tuple[Any, BaseException | None]] = []

    def run(_: int | None) -> int:
        try:
            if waiting:
                outcome.append((waiting.pop()(), None))
        except BaseException as error:
            outcome.append((None, error))
        return 0

    pending, queued = _PendingCall(run), False
    try:
        for _ in range(_TURNS):
            queued = queued or ctypes.pythonapi.Py_AddPendingCall(pending, None) == 0
            time.sleep(0.001)
            if outcome:
                break
    finally:
        waiting.clear()
        if queued and not outcome:  # Python will still call it, so it must never be freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pending))
    if not outcome:  # This is inside a pending call already: a dataset's R code began the run.
        return function()
    result: T = outcome[0][0]
    if (error := outcome.pop()[1]) is not None:
        raise error
    return result


def open_the_way(r_function: Callable[[], None]) -> None:
    """Calls R once from one other thread.

    reticulate sets this path up on first use, and deadlocks if two threads get there together.
    """
    thread = threading.Thread(target=r_function, daemon=True)
    thread.start()
    deadline = time.monotonic() + 5
    while thread.is_alive() and time.monotonic() < deadline:
        thread.join(0.001)
