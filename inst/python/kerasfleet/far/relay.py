"""Starts the session's processes on the far machine, one at a time, and passes their bytes on.

The relay is a process of its own, so that it still answers, and can still end its child, when that
hangs. These are the packets of the stream `CONTROL`:

    from the session  meaning
    start             end the present child, and start one in this `role`, with these variables
    end               end the present child
    ping              answer with `pong`: after so many bytes of `filler`, or the child's `stacks`
    ask               put a `question` to JAX, in a process of its own
    beat              the session is still there

    from the relay
    hello             Python has started
    pong, beat        the relay is still there, and has `received` so many bytes for the child
    ended             the child has ended with this `status`
    answer            that process has given this `text`, which is empty if it has failed
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from kerasfleet.far.packets import MOST_BYTES, Packer, Stream, Unpacker, control
from kerasfleet.system import posix

_STACKS_SECONDS = 0.2
_CHILD = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)];"
    "from kerasfleet.far.children import main; main(*sys.argv[2:])"
)


def beat_seconds(patience: float) -> float:
    """The time between two signs of life, if the other end waits for `patience`."""
    return min(1.0, patience / 5)


class _Outbox:
    """Bytes for a descriptor that never blocks."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.parts: deque[memoryview] = deque()

    def write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.parts:
                self.parts[0] = self.parts[0][os.write(self.fd, self.parts[0]) :]
                if not self.parts[0]:
                    self.parts.popleft()


class _Child:
    def __init__(
        self, number: int, command: Sequence[str], env: dict[str, str], archive: int
    ) -> None:
        self.number, self.received = number, 0
        (main, its_main), (side, its_side) = socket.socketpair(), socket.socketpair()
        log, its_log = os.pipe()
        its = [its_main.detach(), its_side.detach()]
        # The log comes first, so that it is sent before the failure that it explains.
        self.streams = {log: Stream.LOG, main.fileno(): Stream.MAIN, side.detach(): Stream.SIDE}
        self.outbox = _Outbox(main.detach())
        self.process = posix.spawn([*command, *map(str, its)], env, its_log, [archive, *its])
        for fd in (*its, its_log):
            os.close(fd)

    def close(self) -> None:
        posix.reap(self.process)
        for fd in self.streams:
            os.close(fd)


class Relay:
    """`python` is the command for a child's Python, and `archive` the file that has its code."""

    def __init__(
        self, incoming: int, outgoing: int, token: bytes, python: Sequence[str], archive: int
    ) -> None:
        self._incoming, self._outbox = incoming, _Outbox(outgoing)
        self._unpacker, self._packer = Unpacker(token), Packer(token, 1)  # after the `hello`
        self._python, self._archive = python, archive
        self._child: _Child | None = None
        self._asked: _Child | None = None  # the process that has a question

    def run(self, patience: float) -> None:
        """Returns once the session has gone, or has been silent for `patience`."""
        beat, silence = beat_seconds(patience), 0.0
        looked_at = beat_at = time.monotonic()
        try:
            while silence < patience:
                readable = self._wait(beat)
                # A longer gap means that this job was suspended, and is no fault of the session's.
                silence += min(time.monotonic() - looked_at, 2 * beat)
                looked_at = time.monotonic()
                if self._incoming in readable:
                    if not (data := os.read(self._incoming, MOST_BYTES)):
                        return
                    silence = 0.0
                    for packet in self._unpacker.unpack(data):
                        self._take(*packet)
                self._tend_child()
                self._tend_question()
                if looked_at >= beat_at + beat and not self._outbox.parts:
                    beat_at = looked_at
                    self._report("beat")
                self._outbox.write()
        finally:
            self._end_child()
            self._end_question()

    def _sources(self) -> list[int]:
        """A snapshot's pieces wait for a free link, so that answers do not wait for them."""
        streams = self._child.streams if self._child else {}
        return [
            fd for fd, its in streams.items() if its is not Stream.SIDE or not self._outbox.parts
        ]

    def _wait(self, timeout: float) -> list[int]:
        outboxes = [self._outbox, *([self._child.outbox] if self._child else [])]
        waiting = [outbox.fd for outbox in outboxes if outbox.parts]
        asked = [self._asked.outbox.fd] if self._asked else []
        return select.select([self._incoming, *self._sources(), *asked], waiting, [], timeout)[0]

    def _send(self, stream: Stream, payload: bytes) -> None:
        number = self._child.number if self._child else 0
        self._outbox.parts.append(memoryview(self._packer.pack(stream, number, payload)))

    def _report(self, what: str, **fields: Any) -> None:
        received = self._child.received if self._child else 0
        self._send(Stream.CONTROL, control(what, received=received, **fields))

    def _take(self, stream: int, number: int, payload: bytes) -> None:
        if stream == Stream.MAIN and self._child and self._child.number == number:
            self._child.received += len(payload)
            self._child.outbox.parts.append(memoryview(payload))
        elif stream == Stream.CONTROL:
            self._obey(number, json.loads(payload))

    def _obey(self, number: int, order: dict[str, Any]) -> None:
        if order["what"] in ("start", "end"):
            self._end_child()
        if order["what"] == "start":
            self._child = self._spawn(number, order["role"], order)
        if order["what"] == "ask":
            self._end_question()
            self._asked = self._spawn(0, order["question"], order)
        if order["what"] == "ping":
            if order.get("stacks") and self._child:
                posix.request_stacks(self._child.process)
                time.sleep(_STACKS_SECONDS)
                self._tend_child()
            for _ in range(0, order.get("filler", 0), MOST_BYTES):
                self._send(Stream.FILLER, os.urandom(MOST_BYTES))
            self._report("pong")

    def _spawn(self, number: int, role: str, order: dict[str, Any]) -> _Child:
        arguments = f"/dev/fd/{self._archive}", role, str(os.getpid())
        env = {**order["defaults"], **os.environ, **order["env"]}
        return _Child(number, [*self._python, "-B", "-c", _CHILD, *arguments], env, self._archive)

    def _tend_question(self) -> None:
        if self._asked and select.select([self._asked.outbox.fd], [], [], 0)[0]:
            self._report("answer", text=os.read(self._asked.outbox.fd, 1000).decode())
            self._end_question()

    def _end_question(self) -> None:
        asked, self._asked = self._asked, None
        if asked is not None:
            asked.close()

    def _tend_child(self) -> None:
        if (child := self._child) is None:
            return
        with contextlib.suppress(OSError):  # The child has ended, as reading from it will show.
            child.outbox.write()
        readable = select.select(self._sources(), [], [], 0)[0]
        spent = [fd for fd in readable if not self._pass_on(child, fd)]
        if child.outbox.fd in spent:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(2)
            for fd in select.select(list(child.streams)[:1], [], [], 0)[0]:
                self._pass_on(child, fd)
            self._report("ended", status=child.process.returncode)
            self._end_child()

    def _pass_on(self, child: _Child, fd: int) -> bool:
        """Returns whether there was anything."""
        try:
            data = os.read(fd, MOST_BYTES)
        except OSError:
            data = b""
        if data:
            self._send(child.streams[fd], data)
        return bool(data)

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()
