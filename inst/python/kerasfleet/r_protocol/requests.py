"""All that the core asks of R. `answer_requests()` in R/run-drive.R has a case for each `what`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from kerasfleet.arrays import bundles
from kerasfleet.r_protocol.errors import DrawError


class Request:
    what: ClassVar[str]

    def for_r(self) -> dict[str, Any]:
        """What reticulate turns into an R list."""
        return {"what": self.what, **vars(self)}


class FromR(deque[Any]):
    """What R has drawn: batches, None for the end of a pass, and a `DrawError` for a failure."""

    def take(self) -> Any:
        if isinstance(drawn := self.popleft(), DrawError):
            raise drawn
        return drawn

    @property
    def batches(self) -> int:
        return sum(not isinstance(drawn, DrawError | None) for drawn in self)


@dataclass(frozen=True)
class Draw(Request):
    """Asks the R function known as `source` for up to `count` batches of the data called `name`.

    The first batch has that `number`. R stops early after `seconds`, or after a batch that is not
    `small`. Each batch goes `into` a queue even if the run is ending, so that it counts as drawn.

    The other fields are for a batch_source(): `index` and `epoch` are its function's arguments,
    and the pass's later batches follow in steps of `stride`, up to `last`. Counts are from 1.
    """

    what = "draw"
    into: FromR
    source: str
    name: str
    number: int
    count: int = 1
    index: int = 0
    epoch: int = 0
    seed: int = 0
    stride: int = 1
    last: int = 0

    def for_r(self) -> dict[str, Any]:
        fields = {name: value for name, value in super().for_r().items() if name != "into"}
        return fields | {"seconds": bundles.DRAWING_SECONDS, "small": bundles.SMALL_BATCH}


@dataclass(frozen=True)
class Call(Request):
    """Asks R to run the user's code through `Run.call`, so that Ctrl-C can break into it."""

    what = "call"
    function: Callable[[], Any]
    name: str

    def for_r(self) -> dict[str, Any]:
        return {"what": self.what}


@dataclass(frozen=True)
class Wait(Request):
    """Lets R look for an interrupt. `name` is the user's code that is awaited, if any."""

    what = "wait"
    name: str = ""
    since: float = 0.0


@dataclass(frozen=True)
class OpenSources(Request):
    """The run will need batches, so R starts its loaders."""

    what = "open"


@dataclass(frozen=True)
class Print(Request):
    """What a step has printed, to "stdout" or "stderr"."""

    what = "print"
    stream: str
    text: str


@dataclass(frozen=True)
class Notice(Request):
    """An R condition, whose class ends in `kind`. Its `level` is "message" or "warning"."""

    level: str
    kind: str
    text: str
    once: bool = False  # whether R shows only the first of its kind

    def for_r(self) -> dict[str, Any]:
        return {"what": self.level, "kind": self.kind, "text": self.text, "once": self.once}


@dataclass(frozen=True)
class ShowProgress(Request):
    """Moves the progress bar. `phase` is the name of the data, and `steps` its length if known."""

    what = "progress"
    phase: str
    epoch: int
    step: int
    steps: int | None
    logs: dict[str, Any]


@dataclass(frozen=True)
class ShowEpoch(Request):
    """An epoch of a fit has ended. `step_seconds` leaves out start-up, and may be unknown."""

    what = "epoch"
    epoch: int
    steps: int
    seconds: float
    step_seconds: float | None
    logs: dict[str, Any]


@dataclass(frozen=True)
class ShowPass(Request):
    """An evaluation or a prediction has ended."""

    what = "pass"
    steps: int
    logs: dict[str, Any]


@dataclass(frozen=True)
class Finish(Request):
    """The run has ended, and `Run.outcome` says how."""

    what = "done"
