"""One run of a launcher, as packets to and from its relay (`far/relay.py`).

One thread writes and another reads, since Windows has no other way to wait on a pipe. They also
keep the link alive while R is busy.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kerasfleet.far.packets import (
    KEPT_TEXT,
    MOST_BYTES,
    GarbledError,
    Packer,
    Stream,
    Unpacker,
    control,
)
from kerasfleet.far.relay import beat_seconds
from kerasfleet.launcher.process import LauncherProcess, archive, opening
from kerasfleet.system import collector, posix

_LONGEST_GAP = 0.25  # A longer one between two looks means that the session was not running.

Sink = Callable[[bytes], None]
"""Takes the bytes of one stream, on the reading thread. An exception ends the connection."""


@dataclass
class FarProcess:
    number: int
    sinks: Mapping[int, Sink]
    received: int = 0  # the bytes for it that have reached its machine
    log: bytes = b""
    ending: str | None = None


class Connection:
    """Either end gives up after `patience` seconds without a byte from the other."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], patience: float) -> None:
        self.news = threading.Condition()  # over all that the threads share, also in the sinks
        self.is_greeted = False  # whether the far Python has started
        self.queued = 0  # the bytes that are yet to be written
        self.pongs = self._pings = 0
        self.answers: deque[str] = deque(maxlen=1)  # to the latest question
        self._patience = patience
        self._problem: str | None = None
        self._token = secrets.token_hex(8).encode()
        self._opening = opening(self._token, patience, env)
        self._unpacker = Unpacker(self._token)
        self._outbox: deque[tuple[Stream, int, memoryview]] = deque()
        self._numbers = itertools.count(1)
        self._child: FarProcess | None = None
        self._silence, self._looked_at = 0.0, time.monotonic()
        self._process = LauncherProcess(command, env)
        self._hiding = contextlib.ExitStack()
        self._hiding.enter_context(collector.hiding())
        self._threads = [
            threading.Thread(target=work, name="kerasfleet-link", daemon=True)
            for work in (self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_lost(self) -> bool:
        return self._problem is not None

    def loss(self) -> str | None:
        """Completes "The launcher ...", if the link is lost. Call this often while waiting."""
        with self.news:
            before, self._looked_at = self._looked_at, time.monotonic()
            self._silence += min(self._looked_at - before, _LONGEST_GAP) * self.is_greeted
            if self._silence > self._patience:
                self._lose(f"was silent for {self._patience:g} seconds")
            # A program that the launcher has left running may hold its output open.
            elif not self.is_greeted and self._process.has_ended:
                self._lose("")
        if self._problem == "":
            self._problem = self._process.ending()
        return self._problem

    def output(self) -> str:
        """The end of what the launcher itself has printed, without Python's prompts."""
        with self.news:
            stray = self._unpacker.stray
        parts = (stray, self._process.log().replace(b">>> ", b""))
        return b"\n".join(filter(None, parts)).decode(errors="replace").replace("\0", "")

    def start(
        self, role: str, sinks: Mapping[int, Sink], **variables: Mapping[str, str]
    ) -> FarProcess:
        """Has the relay start a process in place of the last. The `variables` are as it expects."""
        with self.news:
            self._forget_child()
            self._child = child = FarProcess(next(self._numbers), sinks)
            self.send(Stream.CONTROL, child.number, [control("start", role=role, **variables)])
        return child

    def end(self, child: FarProcess) -> None:
        with self.news:
            if child is self._child:
                self._forget_child()
                self.send(Stream.CONTROL, child.number, [control("end")])

    def ping(self, **wishes: Any) -> int:
        """Returns the count of `pongs` with which all that was sent so far has been acted on."""
        self.send(Stream.CONTROL, 0, [control("ping", **wishes)])
        self._pings += 1
        return self._pings

    def send(self, stream: Stream, child: int, parts: Iterable[bytes | memoryview]) -> None:
        with self.news:
            for part in parts if self._problem is None else ():
                self._outbox.append((stream, child, memoryview(part)))
                self.queued += len(part)
            self.news.notify_all()

    def close(self) -> None:
        """A relay that is in touch ends its child and itself as soon as its input closes."""
        with self.news:
            is_in_touch = self.is_greeted and self._problem is None
            self._lose("was closed")
        if is_in_touch:
            self._process.ending()
        self._process.close()
        for thread in self._threads:
            thread.join(2)
        self._hiding.close()

    def _lose(self, problem: str) -> None:
        """An empty `problem` stands for the end of the launcher's process."""
        with self.news:
            self._problem = problem if self._problem is None else self._problem
            self._outbox.clear()
            self.queued = 0
            self.news.notify_all()

    def _forget_child(self) -> None:
        if self._child is not None:
            self._child.ending, self._child = self._child.ending or "was ended", None
        self._outbox = deque(each for each in self._outbox if each[0] is not Stream.MAIN)
        self.queued = sum(part.nbytes for *_, part in self._outbox)

    def _write(self) -> None:
        packer = Packer(self._token)
        with contextlib.suppress(OSError), self._process.input as pipe:  # The reader sees the end.
            posix.spare_from_sigpipe(pipe)

            def write(data: bytes) -> None:
                rest = memoryview(data)
                while rest:
                    rest = rest[pipe.write(rest) :]

            for tries in itertools.count():  # A login script may have read all that was there.
                write(self._opening)
                with self.news:
                    if self.news.wait_for(lambda: self.is_greeted or self.is_lost, 2**tries):
                        break
            if self._problem is None:
                write(b"\n%b\n%b" % (self._token, archive()))
            while packet := self._next_packet():
                write(packer.pack(*packet))

    def _next_packet(self) -> tuple[Stream, int, bytes | memoryview] | None:
        with self.news:
            self.news.wait_for(
                lambda: self._outbox or self._problem is not None, beat_seconds(self._patience)
            )
            if self._problem is not None:
                return None
            if not self._outbox:
                return Stream.CONTROL, 0, control("beat")
            stream, child, part = self._outbox.popleft()
            if part.nbytes > MOST_BYTES:
                self._outbox.appendleft((stream, child, part[MOST_BYTES:]))
            self.queued -= min(part.nbytes, MOST_BYTES)
            self.news.notify_all()
            return stream, child, part[:MOST_BYTES]

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._process.output as pipe:
            while data := pipe.read(MOST_BYTES):
                with self.news:
                    self._silence = 0.0
                    try:
                        for packet in self._unpacker.unpack(data if self._problem is None else b""):
                            self._take(*packet)
                    except GarbledError:
                        self._lose("has changed the bytes that it passes on")
                    except Exception as error:
                        self._lose(f"sent something that was not asked for ({str(error)[:200]})")
                    self.news.notify_all()
        self._lose("")

    def _take(self, stream: int, number: int, payload: bytes) -> None:
        child = self._child if self._child and self._child.number == number else None
        if stream == Stream.CONTROL:
            report = json.loads(payload)
            self.is_greeted = True
            if report["what"] == "pong":
                self.pongs += 1
            elif report["what"] == "answer":
                self.answers.append(str(report["text"]))
            if child:
                child.received = int(report["received"])
                if report["what"] == "ended":
                    child.ending = posix.describe_ending(report["status"])
        elif child and stream == Stream.LOG:
            child.log = (child.log + payload)[-KEPT_TEXT:]
        elif child and stream != Stream.FILLER:
            child.sinks[stream](payload)
