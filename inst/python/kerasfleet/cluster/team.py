"""The sessions of one run, and the rounds in which they decide each thing together.

In a round each worker offers a value, and each gets them all. Since all see the
same messages in the same order, a round is complete either for all, before any
worker's "end", or for none. So what must happen everywhere or nowhere is done in
a round's `then`, which runs even if this worker has meanwhile been interrupted.

A run on one machine is a team of one, whose rounds are complete at once.
"""

from __future__ import annotations

import math
import selectors
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from kerasfleet.cluster.link import Link, Message, listen
from kerasfleet.cluster.membership import Cluster
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import SLICE, Routine, Status, Stop
from kerasfleet.supervisor.diagnosis import Diagnosis, Fault
from kerasfleet.wire.channel import wait_for

Then = Callable[[list[Any]], None]

OPT_OUT_HINT = "Tasks that are independent need `fleet_control(cluster = FALSE)`."
_SECRET_HINT = (
    "If the workers do not share a home folder, set the environment variable "
    "KERASFLEET_SECRET to the same text on all of them."
)


@dataclass(frozen=True)
class Alarm:
    """Why a worker ends the run. `text` completes "Worker 2 ...", and `kind` is an error's."""

    rank: int
    status: str
    text: str
    kind: str = ""
    signal: int | None = None


class Alarmed(Stop):
    """Another worker has ended the run, or is gone. `Team.alarm` will say which."""


class Team:
    def __init__(
        self, cluster: Cluster | None = None, link: Link | None = None, key: bytes = b""
    ) -> None:
        self.rank, self.size = (cluster.rank, cluster.size) if cluster else (0, 1)
        self.link = link
        self.key = key  # the secret of the job
        self.generation = 0  # how often the trainers have been replaced
        self.alarm: Alarm | None = None  # the first alarm that any worker has raised
        self.is_complete = link is None  # whether all workers have arrived, and none has gone
        self._cluster = cluster
        self._refused = False  # whether the first worker has turned this one away
        self._rounds = 0
        self._offers: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        self._thens: dict[str, Then] = {}

    @property
    def can_step_during_snapshot(self) -> bool:
        """A trainer whose snapshot is not read cannot go on, and would hold up other trainers."""
        return self.size == 1

    @property
    def wakeup(self) -> socket.socket | None:
        return self.link.wakeup if self.link else None

    def alarmed_at(self) -> float:
        """When a worker was first heard to end, or infinity. Any thread may ask."""
        return (self.link and self.link.alarmed_at) or math.inf

    @property
    def has_news(self) -> bool:
        return self.link is not None and bool(self.link.inbox)

    def offer(self, value: Any, then: Then, topic: str = "") -> None:
        """Rounds are matched by their order, or else by a `topic` that lasts for one generation."""
        if self.link is None:
            then([value])
            return
        if not topic:
            self._rounds += 1
        name = f"{topic} of {self.generation}" if topic else str(self._rounds)
        key = f"{'ending' if self.alarm else 'running'} {name}"
        self._thens[key] = then
        self.link.post({"type": "offer", "key": key, "value": value})

    def gather(self, value: Any) -> Routine[list[Any]]:
        """A round for when there is no trainer to look after."""
        values: list[Any] = []
        self.offer(value, values.extend)
        yield from self.wait(lambda: bool(values))
        return values

    def wait(self, ready: Callable[[], bool]) -> Routine[None]:
        while not ready():
            yield Wait()
            self.sleep(SLICE)
            self.poll()

    def sleep(self, timeout: float) -> None:
        if self.link is not None and not self.has_news:
            wait_for({self.link.wakeup: selectors.EVENT_READ}, timeout)

    def assemble(self, timeout: float, inform: Callable[[str, str], None]) -> Routine[None]:
        if self._cluster is None:
            return
        began = time.monotonic()
        self.offer(None, lambda _: setattr(self, "is_complete", True))
        (key,) = self._thens
        yield from self.wait(
            lambda: self.is_complete or self._refused or time.monotonic() > began + timeout
        )
        if self._refused and not self.is_complete:
            inform(
                "cluster", f"Worker 1 has refused this worker, which keeps trying. {_SECRET_HINT}"
            )
        yield from self.wait(lambda: self.is_complete or time.monotonic() > began + timeout)
        if not self.is_complete:
            absent = sorted(set(range(self.size)) - set(self._offers[key]))
            names = "1" if 0 in absent else ", ".join(str(rank + 1) for rank in absent)
            host, port = self._cluster.address
            raise TrainerError(
                f"Worker {names} of {self.size} did not arrive within {timeout:g} seconds.",
                f"All must make the same calls, and reach port {port} of {host}. {_SECRET_HINT}",
                OPT_OUT_HINT,
            )

    def trainer_address(self) -> str:
        """A free port of this worker's, so that no new trainer can meet an old one."""
        assert self._cluster is not None
        with listen(self._cluster, 0) as sock:
            host = self._cluster.host
            return f"{f'[{host}]' if ':' in host else host}:{sock.getsockname()[1]}"

    def report(self, diagnosis: Diagnosis) -> None:
        """Tells all that this worker's trainer has failed."""
        assert self.link is not None
        fields = {**asdict(diagnosis), "fault": diagnosis.fault.value}
        self.link.post({"type": "failure", "generation": self.generation, "diagnosis": fields})

    def raise_alarm(self, alarm: Alarm) -> None:
        """Tells all workers why this one ends the run, unless another has ended it already."""
        if self.link is not None and self.alarm is None:
            self.link.post({"type": "end", "alarm": asdict(alarm)})

    def give_up(self) -> None:
        """This worker has dropped out of a round, so no further one can be complete."""
        self.is_complete = False

    def poll(self) -> Diagnosis | None:
        """Takes in messages. Returns a failure for which all must replace their trainers."""
        if self.link is None:
            return None
        self.link.clear_wakeup()
        while self.link.inbox:
            message = self.link.inbox.popleft()
            if message["type"] == "offer" and self._take_offer(message):
                return None  # What waits for this round comes before whatever follows it.
            if message["type"] == "failure" and message["generation"] == self.generation:
                return self._take_failure(message)
            if message["type"] in ("end", "lost"):
                self._take_alarm(message)
            self._refused |= message["type"] == "refused"
        if self.alarm is not None and not self.is_complete:
            raise Alarmed
        return None

    def close(self) -> None:
        self._thens.clear()
        if self.link is not None:
            self.link.close()

    def _take_offer(self, message: Message) -> bool:
        key = message["key"]
        self._offers[key][message["from"]] = message["value"]
        if len(self._offers[key]) < self.size:
            return False
        offers = self._offers.pop(key)
        if then := self._thens.pop(key, None):
            then([offers[rank] for rank in range(self.size)])
        return then is not None

    def _take_failure(self, message: Message) -> Diagnosis:
        self._thens = {key: then for key, then in self._thens.items() if " of " not in key}
        self.generation += 1
        fields = message["diagnosis"]
        summary = f"of worker {message['from'] + 1} {fields['summary']}"
        return Diagnosis(**{**fields, "fault": Fault(fields["fault"]), "summary": summary})

    def _take_alarm(self, message: Message) -> None:
        if message["type"] == "lost":
            self.is_complete = False
            text = f"was lost: {message['reason']}."
            alarm = Alarm(message["from"], Status.FAILED.value, text, TrainerError.kind)
        else:
            alarm = Alarm(**message["alarm"])
        if self.alarm is None:
            self.alarm, self._rounds = alarm, 0
            self._thens.clear()
            raise Alarmed
