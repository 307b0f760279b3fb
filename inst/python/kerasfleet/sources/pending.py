"""Calls of R that other threads have queued for the main thread.

reticulate hands them over as Python's "pending calls", which the main thread
serves between any two of its own instructions, one at a time.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)

background_sources: set[object] = set()
"""The open sources whose threads may queue such calls."""


def without_pending_calls(function: Callable[[], T]) -> T:
    """Keeps a dataset's R code from running in the middle of a trace, inside its graph.

    Pending calls do not nest, so `function` is run as one.
    """
    if not background_sources or threading.current_thread() is not threading.main_thread():
        return function()
    outcome: list[tuple[Any, BaseException | None]] = []

    def run(_: int | None) -> int:
        try:
            outcome.append((function(), None))
        except BaseException as error:
            outcome.append((None, error))
        return 0

    # It is never freed if Python has not called it by the deadline, so that it can do so later.
    pending = _PendingCall(run)
    deadline, queued = time.monotonic() + 60, False
    while not outcome and time.monotonic() < deadline:
        queued = queued or ctypes.pythonapi.Py_AddPendingCall(pending, None) == 0
        time.sleep(0.001)
    if not outcome:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pending))
        raise TimeoutError("Python did not serve its pending calls.")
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
