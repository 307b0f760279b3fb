"""A trainer behind a launcher: its two channels, and whether it or the link has failed."""

from __future__ import annotations

import selectors
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kerasfleet.far.answers import ANSWERS
from kerasfleet.far.packets import Stream
from kerasfleet.feed.store import Feed
from kerasfleet.launcher.cargo import Cargo
from kerasfleet.launcher.connection import Connection, FarProcess
from kerasfleet.launcher.expectations import Expectations
from kerasfleet.supervisor.diagnosis import Failure
from kerasfleet.trainer import environment
from kerasfleet.wire.channel import Assembler, Channel, Pickled, as_bytes
from kerasfleet.wire.protocol import Halt, Reset, RunStep

_MOST_QUEUED = 1 << 22  # bytes; later commands stay in the feed until the link has taken these
# The far machine's own values of these come first.
_DEFAULTS = {
    **environment.DEFAULTS,
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Only these variables of the session are sent. They change a trainer's results, or are a remedy.
_SENT = ("NCCL_P2P_DISABLE", "NVIDIA_TF32_OVERRIDE", "TF_ENABLE_ONEDNN_OPTS")


def far_variables(env: Mapping[str, str]) -> dict[str, Mapping[str, str]]:
    """For the relay's order `start`."""
    sent = {name: env[name] for name in _SENT if name in env}
    return {"defaults": _DEFAULTS, "env": {**sent, **environment.FIXED}}


class _CheckedAnswers(Pickled):
    def __init__(self, check: Callable[[Any], Any]) -> None:
        super().__init__()
        self._check = check

    def decode(self, frames: Sequence[memoryview]) -> Any:
        return self._check(ANSWERS.decode(frames))


class _LinkChannel(Channel):
    """The connection's reading thread fills the inbox. The outbox holds whole commands."""

    def __init__(
        self, trainer: FarTrainer, check_size: Callable[[int], None], check: Callable[[Any], Any]
    ) -> None:
        super().__init__(Assembler(_CheckedAnswers(check), check_size))
        self._trainer, self._connection = trainer, trainer.connection

    def take_bytes(self, data: bytes) -> None:
        self.bytes_read += len(data)
        rest = memoryview(data)
        while size := min(len(rest), self._inbox.space.nbytes):
            self._inbox.space[:size], rest = rest[:size], rest[size:]
            self._inbox.advance(size)

    def _queue(self, message: Any) -> None:
        if isinstance(message, Halt):
            self._outbox.appendleft(message)
        else:
            self._outbox.append(message)

    def _has_room(self) -> bool:
        return self._connection.queued < _MOST_QUEUED

    def _write(self) -> None:
        self._connection.loss()
        if self._trainer.is_gone:
            self._outbox.clear()
        while self._outbox and self._has_room():
            for message in self._trainer.messages_for(self._outbox.popleft()):
                parts = as_bytes(Pickled(is_portable=True), message)
                self._connection.send(Stream.MAIN, self._trainer.process.number, parts)

    def _read(self) -> None:
        self.closed, self.bytes_sent = self._trainer.is_gone, self._trainer.process.received

    def _wait(self, events: int, timeout: float, wakeup: socket.socket | None = None) -> None:
        """Only a cluster has a `wakeup`, and a cluster has no launcher."""

        def is_ready() -> bool:
            can_read = events & selectors.EVENT_READ and self._inbox.messages
            can_write = events & selectors.EVENT_WRITE and self._has_room()
            return bool(can_read or can_write or self._trainer.is_gone)

        with self._connection.news:
            self._connection.news.wait_for(is_ready, timeout)


class FarTrainer:
    def __init__(self, connection: Connection, feed: Feed, env: Mapping[str, str]) -> None:
        self.connection = connection
        self._feed, self._cargo = feed, Cargo(feed)
        self._expected = expected = Expectations()
        self.channel = _LinkChannel(self, expected.check_answer_size, expected.answer)
        self.side = _LinkChannel(self, expected.check_piece_size, expected.piece)
        sinks: dict[int, Any] = {
            Stream.MAIN: self.channel.take_bytes,
            Stream.SIDE: self.side.take_bytes,
        }
        self.process: FarProcess = connection.start("run_trainer", sinks, **far_variables(env))
        self._moved: object = None  # the counts of bytes when the present silence began
        self._pings: list[int] = []  # the pings that have been sent during this silence

    @property
    def is_gone(self) -> bool:
        return self.process.ending is not None or self.connection.is_lost

    def messages_for(self, command: Any) -> Iterator[Any]:
        """What is to be sent for a command. Its answer is expected from now on."""
        if isinstance(command, Reset):
            self._cargo = Cargo(self._feed)
        if not isinstance(command, Halt):
            with self.connection.news:
                self._expected.ask(command)
        yield from self._cargo.messages_for(command) if isinstance(command, RunStep) else [command]

    def confirms_silence(self) -> bool:
        """A ping travels behind all commands, and its answer behind all of the trainer's.

        Only a second ping asks for the trainer's stacks. Python reads those without a lock, which
        can crash a trainer that is at work, and is only hidden by a slow transfer.
        """
        with self.connection.news:
            moved = self.channel.bytes_read, self.side.bytes_read, self.process.received
            if moved != self._moved:
                self._moved, self._pings = moved, [self.connection.ping()]
            is_answered = self.connection.pongs >= self._pings[-1]
            if is_answered and len(self._pings) == 1:
                self._pings.append(self.connection.ping(stacks=True))
                return False
            return is_answered

    def failure(self) -> Failure:
        if self.process.ending is not None:
            return Failure(self.process.ending, self.log(False))
        summary = f"was cut off (its launcher {self.connection.loss()})"
        return Failure(summary, self.connection.output(), cut_off=True)

    def log(self, with_stacks: bool) -> str:
        """The stacks of a silent trainer have come with the answer to `confirms_silence`."""
        return self.process.log.decode(errors="replace").replace("\0", "")

    def close(self) -> None:
        self.connection.end(self.process)
