"""Delivers every worker's messages to every worker, in one order.

The first worker relays them all. A thread does the work, so that a worker is
heard to be alive while R is busy. The link adds messages of its own: "lost", from
a worker that has gone, and "refused".
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from kerasfleet.cluster import gate
from kerasfleet.cluster.membership import Cluster
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.wire.channel import SocketChannel, hang_up, wait_for
from kerasfleet.wire.codec import Plain

Message = dict[str, Any]

_TICK = 0.25  # seconds between heartbeats
_GREETING_SECONDS = 2.0


def listen(cluster: Cluster, port: int) -> socket.socket:
    """On loopback if that will do. A node's own name often resolves to it, so else on all."""
    if cluster.is_on_one_machine:
        return socket.create_server((cluster.host, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


class Link:
    """`wakeup` is readable while `inbox` has news."""

    def __init__(self, cluster: Cluster, key: bytes, timeout: float) -> None:
        self.inbox: deque[Message] = deque()
        self.alarmed_at: float | None = None  # when a worker was first heard to end
        self._cluster = cluster
        self._key = key
        self._timeout = timeout
        self._outbox: deque[Message] = deque()
        self._peers: dict[int, SocketChannel] = {}
        self._silence: dict[int, float] = {}
        self._awaited = set(range(1, cluster.size)) if cluster.rank == 0 else {0}
        self._missed: list[Message] = []  # the messages for workers that have yet to arrive
        self._closing = threading.Event()
        self._listener = self._open_listener() if cluster.rank == 0 else None
        self.wakeup, self._thread_wakeup = socket.socketpair()
        self.wakeup.setblocking(False)
        self._thread_wakeup.setblocking(False)
        self._thread = threading.Thread(target=self._serve, name="kerasfleet-link", daemon=True)
        self._thread.start()

    def post(self, message: Message) -> None:
        self._outbox.append(message)
        _wake(self.wakeup)

    def clear_wakeup(self) -> None:
        _drain(self.wakeup)

    def close(self) -> None:
        self._closing.set()
        _wake(self.wakeup)
        self._thread.join(3 * _GREETING_SECONDS)
        self.wakeup.close()

    def _open_listener(self) -> socket.socket:
        try:
            listener = listen(self._cluster, self._cluster.address[1])
        except OSError as error:
            raise TrainerError(
                f"The workers cannot meet at port {self._cluster.address[1]}: {error.strerror}.",
                "Choose another, in TF_CONFIG or, under Slurm, in KERASFLEET_PORT.",
                "A MultiWorkerMirroredStrategy in the script takes that port, and is not needed.",
            ) from None
        listener.setblocking(False)
        return listener

    def _serve(self) -> None:
        try:
            ticked = time.monotonic()
            while not self._closing.is_set():
                self._wait()
                if self._awaited:
                    self._admit() if self._listener else self._connect()
                self._pass_on()
                if time.monotonic() > ticked + _TICK:
                    ticked = time.monotonic()
                    self._tick()
            self._pass_on()
        finally:
            self._hang_up()

    def _wait(self) -> None:
        events = {
            sock: selectors.EVENT_READ for sock in (self._thread_wakeup, self._listener) if sock
        }
        events.update({peer.socket: peer.events for peer in self._peers.values()})
        wait_for(events, _TICK)
        _drain(self._thread_wakeup)

    def _patience(self, seconds: float) -> Callable[[], bool]:
        deadline = time.monotonic() + seconds
        return lambda: time.monotonic() < deadline and not self._closing.is_set()

    def _admit(self) -> None:
        assert self._listener is not None
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            sock = stack.enter_context(self._listener.accept()[0])
            rank = gate.admit(sock, self._key, self._patience(_GREETING_SECONDS))
            if rank in self._awaited:
                stack.pop_all()
                self._add(rank, sock)
                for message in self._missed:
                    self._peers[rank].send(message)
        if not self._awaited:
            hang_up(self._listener)
            self._listener, self._missed = None, []

    def _connect(self) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            sock = socket.create_connection(self._cluster.address, _GREETING_SECONDS)
            stack.enter_context(sock)
            try:
                gate.enter(sock, self._key, self._cluster.rank, self._patience(60))
            except PermissionError:
                self._deliver({"type": "refused", "from": 0})
                raise
            stack.pop_all()
            self._add(0, sock)

    def _add(self, rank: int, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers[rank], self._silence[rank] = SocketChannel(sock, Plain()), 0.0
        self._awaited.remove(rank)

    def _pass_on(self) -> None:
        while self._outbox and (self._cluster.rank == 0 or self._peers):
            if self._cluster.rank == 0:
                self._deliver({**self._outbox.popleft(), "from": 0})
            else:
                self._peers[0].send(self._outbox.popleft())
        for rank, peer in list(self._peers.items()):
            before = peer.bytes_read
            for message in filter(None, peer.exchange(0)):
                self._deliver({**message, "from": rank} if rank else message)
            if peer.bytes_read != before:
                self._silence[rank] = 0.0
            if peer.closed:
                self._lose(rank, "its connection closed")

    def _tick(self) -> None:
        """Counts ticks, not time, so that a job that was suspended as a whole loses nobody."""
        for rank, peer in list(self._peers.items()):
            peer.send(None)
            self._silence[rank] += _TICK
            if self._silence[rank] > self._timeout:
                self._lose(rank, f"nothing came from it for {self._timeout:g} seconds")

    def _lose(self, rank: int, reason: str) -> None:
        self._peers.pop(rank).close()
        self._deliver({"type": "lost", "from": rank, "reason": reason})

    def _deliver(self, message: Message) -> None:
        if self._cluster.rank == 0:
            for peer in self._peers.values():
                peer.send(message)
            if self._awaited:
                self._missed.append(message)
        if message["type"] in ("lost", "end"):
            self.alarmed_at = self.alarmed_at or time.monotonic()
        self.inbox.append(message)
        _wake(self._thread_wakeup)

    def _hang_up(self) -> None:
        """Closing with bytes unread would reset the connection, and lose the last messages."""
        deadline = time.monotonic() + _GREETING_SECONDS
        for peer in self._peers.values():
            peer.flush(deadline - time.monotonic())
            with contextlib.suppress(OSError):
                peer.socket.shutdown(socket.SHUT_WR)
        for peer in self._peers.values():
            while not peer.closed and (left := deadline - time.monotonic()) > 0:
                peer.receive(left)
            peer.close()
        for sock in filter(None, (self._listener, self._thread_wakeup)):
            hang_up(sock)


def _wake(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.send(b".", getattr(socket, "MSG_NOSIGNAL", 0))


def _drain(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.recv(1 << 16)
