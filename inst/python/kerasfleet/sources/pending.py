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

from kerasfleet.system import collector

T = TypeVar("T")

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)

_TURNS = 200  # If a call is not served in so many short sleeps, it cannot be served now.

CALLER_THREAD = "kerasfleet-data"
"""The name of each thread that reads a dataset, whose R code may then be queued at any time."""


def without_pending_calls(function: Callable[[], T]) -> T:
    """Keeps a dataset's R code from running in the middle of a trace, inside its graph.

    Pending calls do not nest, so `function` is run as one.
    """
    # The queue is the interpreter's, so the dataset of any run counts.
    expected = any(thread.name == CALLER_THREAD for thread in threading.enumerate())
    if not expected or threading.current_thread() is not threading.main_thread():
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


def call_r_from_a_thread(r_function: Callable[[], None]) -> None:
    """Calls R once from one other thread.

    reticulate sets this path up on first use, and deadlocks if two threads get there together.
    """
    thread = threading.Thread(target=r_function, daemon=True)
    deadline = time.monotonic() + 5
    with collector.protecting():
        thread.start()
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(0.001)
