"""A trainer behind a launcher, as `supervisor/hosts.py` wants a `Host`."""

from __future__ import annotations

import socket
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from kerasfleet.channel import Assembler, Pickled, as_bytes
from kerasfleet.far.answers import ANSWERS
from kerasfleet.far.packets import Stream
from kerasfleet.feed.store import Feed
from kerasfleet.launcher.cargo import Cargo
from kerasfleet.launcher.connection import Connection, FarProcess
from kerasfleet.launcher.expectations import Expectations
from kerasfleet.protocol import Halt, Reset, RunStep
from kerasfleet.trainer import environment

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


class _Channel:
    """As `channel.Channel`. `read` checks each message that has come."""

    def __init__(
        self, host: FarHost, check_size: Callable[[int], None], read: Callable[[Any], Any]
    ) -> None:
        self.closed = False
        self.bytes_read = 0
        self.receiving_seconds = 0.0  # of the messages that have been handed out
        self._host, self._news, self._read = host, host.connection.news, read
        self._assembler = Assembler(self, check_size)

    @property
    def bytes_sent(self) -> int:
        return self._host.process.received

    @property
    def busy(self) -> bool:
        return bool(self._host.unsent)

    def encode(self, message: Any) -> Any:
        return Pickled().encode(message)

    def decode(self, frames: Any) -> Any:
        return self._read(ANSWERS.decode(frames))

    def take_bytes(self, data: bytes) -> None:
        self.bytes_read += len(data)
        rest = memoryview(data)
        while size := min(len(rest), self._assembler.space.nbytes):
            self._assembler.space[:size], rest = rest[:size], rest[size:]
            self._assembler.advance(size)

    def send(self, message: Any) -> None:
        unsent = self._host.unsent
        unsent.appendleft(message) if isinstance(message, Halt) else unsent.append(message)
        self._host.send_more()

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.busy and not self._host.is_gone and (left := deadline - time.monotonic()) > 0:
            self._wait(left, lambda: self._host.can_send_more)
            self._host.send_more()
        return not self.busy

    def receive(self, timeout: float) -> list[Any]:
        self._wait(timeout, lambda: bool(self._assembler.messages))
        with self._news:
            self.closed, self.receiving_seconds = self._host.is_gone, self._assembler.seconds
            return self._assembler.take()

    def exchange(self, timeout: float, wakeup: socket.socket | None = None) -> list[Any]:
        """Only a cluster has a `wakeup`, and that has no launcher."""
        self._wait(timeout, lambda: bool(self._assembler.messages) or self._host.can_send_more)
        self._host.send_more()
        self._host.connection.loss()
        return self.receive(0)

    def _wait(self, timeout: float, is_ready: Callable[[], bool]) -> None:
        with self._news:
            self._news.wait_for(lambda: is_ready() or self._host.is_gone, timeout)


class FarHost:
    def __init__(self, connection: Connection, feed: Feed, env: Mapping[str, str]) -> None:
        self.connection = connection
        self.unsent: deque[Any] = deque()
        self._feed, self._cargo = feed, Cargo(feed)
        self._expected = expected = Expectations()
        self.channel = _Channel(self, expected.check_answer_size, expected.answer)
        self.side = _Channel(self, expected.check_piece_size, expected.piece)
        sinks: dict[int, Any] = {
            Stream.MAIN: self.channel.take_bytes,
            Stream.SIDE: self.side.take_bytes,
        }
        self.process: FarProcess = connection.start("run_trainer", sinks, **far_variables(env))
        # The bytes that had moved when a ping was last sent, and the count of its pong:
        self._doubt: tuple[object, int] = None, 0

    @property
    def is_gone(self) -> bool:
        return self.process.ending is not None or self.connection.is_lost

    @property
    def is_cut_off(self) -> bool:
        return self.process.ending is None and self.connection.is_lost

    @property
    def can_send_more(self) -> bool:
        return bool(self.unsent) and self.connection.queued < _MOST_QUEUED

    def send_more(self) -> None:
        while self.can_send_more and not self.is_gone:
            command = self.unsent.popleft()
            if isinstance(command, Reset):
                self._cargo = Cargo(self._feed)
            if not isinstance(command, Halt):
                with self.connection.news:
                    self._expected.ask(command)
            is_run = isinstance(command, RunStep)
            for message in self._cargo.messages_for(command) if is_run else [command]:
                self.connection.send(Stream.MAIN, self.process.number, as_bytes(Pickled(), message))

    def confirms_silence(self) -> bool:
        """A ping travels behind all commands, and its answer behind all of the trainer's."""
        with self.connection.news:
            moved = self.channel.bytes_read, self.side.bytes_read, self.process.received
            if moved != self._doubt[0]:
                self._doubt = moved, self.connection.ping(stacks=True)
            return self.connection.pongs >= self._doubt[1]

    def ending(self) -> str:
        return self.process.ending or f"was cut off (its launcher {self.connection.loss()})"

    def log(self, with_stacks: bool) -> str:
        """The stacks of a silent trainer have come with the answer to `confirms_silence`."""
        own = self.process.log.decode(errors="replace").replace("\0", "")
        return self.connection.output() if self.is_cut_off else own

    def close(self) -> None:
        self.unsent.clear()
        self.connection.end(self.process)
