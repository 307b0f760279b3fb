"""A *host* is the place where a run's trainers live. `hosts/` has the three real ones.

Nothing above a host knows whether it is a process, a thread or another machine.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from kerasfleet.arrays.values import Array
from kerasfleet.feed.store import Feed
from kerasfleet.r_protocol.routines import Routine, at_once
from kerasfleet.supervisor.diagnosis import Failure
from kerasfleet.supervisor.timekeeper import Timekeeper
from kerasfleet.wire.channel import Channel
from kerasfleet.wire.protocol import Start


class Trainer(Protocol):
    """The session's handle on one running trainer."""

    @property
    def channel(self) -> Channel: ...

    @property
    def side(self) -> Channel | None:
        """The side channel; see `wire/protocol.py`."""

    def confirms_silence(self) -> bool:
        """Whether a trainer from which nothing has come has had all commands, and said nothing."""

    def failure(self) -> Failure:
        """How the trainer has ended. Call this once its channel has closed."""

    def log(self, with_stacks: bool) -> str:
        """The end of what the trainer has printed."""

    def close(self) -> None: ...


class Host:
    """A host serves one run. These defaults suit a trainer that shares the session's memory."""

    delay = 0.0  # the seconds of a round trip to the trainer
    cheap_snapshot_bytes = 1 << 24  # A smaller snapshot is never too costly to take.
    other_release = ""  # as in `Target`
    ask_machine: Callable[..., Any] | None = None  # likewise

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.times = Timekeeper()

    def launch(self, start: Start, env: Mapping[str, str]) -> Trainer:
        """Returns a trainer that has yet to be sent `start`."""
        raise NotImplementedError

    def recover(self) -> Routine[None]:
        """Waits until a trainer can be launched in place of one that has failed."""
        return at_once(None)

    def keep(self, trainer: Trainer) -> None:
        """Takes an idle trainer at the end of the run, for a later run if that is possible."""
        trainer.close()

    def lasting_array(
        self, shape: tuple[int, ...], dtype: str, helps_nearby: bool
    ) -> Routine[Array | None]:
        """An `Allocate`; see `sources/arrays.py`."""
        return self.feed.lasting_array(shape, dtype) if helps_nearby else at_once(None)
