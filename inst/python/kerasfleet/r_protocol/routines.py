"""How the core asks R's main thread for things, so that no thread that trains waits for R.

A routine is a Python generator. Wherever it needs R, or has waited a moment, it yields a
request from `requests.py`, and R's loop answers. So R is never more than a moment from its
own event loop, and an early ending is a `Stop` thrown in at one of these points.
"""

from __future__ import annotations

import enum
from collections.abc import Generator
from typing import Any, TypeVar

from kerasfleet.r_protocol.requests import Request

SLICE = 0.05  # the longest that R goes without looking for an interrupt


T = TypeVar("T")
Routine = Generator[Request, Any, T]


def at_once(result: T) -> Routine[T]:
    """A routine that needs nothing from R."""
    yield from ()
    return result


class Status(enum.Enum):
    COMPLETED = "completed"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    PREEMPTED = "preempted"
    FAILED = "failed"


class Stop(BaseException):
    """Thrown into a run to end its job early. `ending/` knows why."""
