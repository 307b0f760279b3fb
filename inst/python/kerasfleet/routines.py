"""How the core asks R's main thread for things without ever calling into R.

A run is a generator. Wherever it needs R, or has waited a moment, it yields a
request and R's loop answers. So R is never more than a moment from its own
event loop, and an early ending is a `Stop` thrown in at one of these points.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

SLICE = 0.05  # the longest that R goes without looking for an interrupt


@dataclass(frozen=True)
class Draw:
    """Asks for a batch from the R function known as `source`. Counts are from 1.

    The later batches of a batch_source() in this pass follow in steps of `stride`, up to `last`.
    """

    source: str
    name: str
    number: int
    index: int = 0
    epoch: int = 0
    seed: int = 0
    stride: int = 1
    last: int = 0


@dataclass(frozen=True)
class Call:
    """Asks R to run the user's code, so that Ctrl-C can break into it."""

    function: Callable[[], Any]
    name: str


@dataclass(frozen=True)
class Wait:
    """Lets R look for an interrupt. `name` is the user's code that is awaited, if any."""

    name: str = ""
    since: float = 0.0


Request = Draw | Call | Wait
T = TypeVar("T")
Routine = Generator[Request, Any, T]


class Status(enum.Enum):
    COMPLETED = "completed"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    PREEMPTED = "preempted"
    FAILED = "failed"


class Stop(BaseException):
    """Thrown into a run to end its job early. `ending/` knows why."""
