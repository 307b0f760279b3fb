"""Messages over a stream of bytes, without ever blocking past a deadline."""

from __future__ import annotations

import contextlib
import io
import pickle
import selectors
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from kerasfleet.arrays.values import aligned_empty, aligned_zeros, is_all_zero

_COUNT = struct.Struct("<QQ")  # bytes in the first frame, number of further frames
_LARGE = 1 << 16
_FRAME_COST = 256  # the bytes that a frame takes in memory, beside its own
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Codec(Protocol):
    """Turns a message into frames of bytes, and back."""

    def encode(self, message: Any) -> Sequence[memoryview]: ...

    def decode(self, frames: Sequence[memoryview]) -> Any: ...


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An optimizer's fresh slots are all zero, so the other end makes them itself."""
        if type(value) is np.ndarray and value.nbytes >= _LARGE and is_all_zero(value):
            return aligned_zeros, (value.shape, value.dtype)
        return NotImplemented


class _PortablePickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickles name its private modules, which differ between its versions."""
        if not isinstance(value, np.ndarray | np.generic):
            return NotImplemented
        if (zeros := super().reducer_override(value)) is not NotImplemented:
            return zeros
        if value.dtype == object:
            return _from_items, (value.ravel().tolist(), value.shape)
        order: Any = "F" if value.flags.f_contiguous else "C"
        data = pickle.PickleBuffer(np.ravel(value, order).view(np.uint8).data)
        return _from_bytes, (data, value.dtype, value.shape, order, isinstance(value, np.generic))


def _from_items(items: list[Any], shape: Any) -> Any:
    return np.array(items, object).reshape(shape)


def _from_bytes(data: Any, dtype: Any, shape: Any, order: Any, is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array[()] if is_scalar else array


class Pickled:
    """To read a pickle can run code. So only a trainer reads one, or the session of a local one.

    A pickle that `is_portable` can be read with another version of NumPy.
    """

    def __init__(self, is_portable: bool = False) -> None:
        self._pickler = _PortablePickler if is_portable else _Pickler

    def encode(self, message: Any) -> Sequence[memoryview]:
        large: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _LARGE:
                large.append(raw)
            return raw.nbytes < _LARGE

        self._pickler(file := io.BytesIO(), 5, buffer_callback=in_band).dump(message)
        return [file.getbuffer(), *large]

    def decode(self, frames: Sequence[memoryview]) -> Any:
        return pickle.loads(frames[0], buffers=frames[1:])


def as_bytes(codec: Codec, message: Any) -> list[memoryview]:
    """What is to be written for a message, in order."""
    first, *rest = codec.encode(message)
    sizes = struct.pack(f"<{len(rest)}Q", *(frame.nbytes for frame in rest))
    return [memoryview(_COUNT.pack(first.nbytes, len(rest)) + sizes + first), *rest]


class Assembler:
    """Makes `messages` of bytes. Write those into `space`, and then call `advance`.

    `check_size` is told a message's size before any memory is taken for it, and may raise.
    """

    def __init__(self, codec: Codec, check_size: Callable[[int], None] = lambda _: None) -> None:
        self.messages: deque[Any] = deque()
        self.in_message = False
        self.seconds = 0.0  # from the first to the last byte of each message, summed
        self._codec = codec
        self._check_size = check_size
        self._parser = self._parse()
        self.space = next(self._parser)

    def advance(self, size: int) -> None:
        self.space = self.space[size:]
        while not self.space.nbytes:
            self.space = next(self._parser)

    def take(self) -> list[Any]:
        """Another thread may `advance` meanwhile."""
        return [self.messages.popleft() for _ in range(len(self.messages))]

    def _parse(self) -> Generator[memoryview, None, None]:
        """Yields each buffer that must be filled next."""
        header = memoryview(bytearray(_COUNT.size))
        while True:
            yield header
            self.in_message, began = True, time.perf_counter()
            size, more = _COUNT.unpack(header)
            self._check_size(size + _FRAME_COST * more)
            body = memoryview(bytearray(8 * more + size))
            yield body
            frames, lengths = [body[8 * more :]], struct.unpack_from(f"<{more}Q", body)
            self._check_size(size + _FRAME_COST * more + sum(lengths))
            for length in lengths:
                frames.append(aligned_empty((length,), "uint8").data)
                yield frames[-1]
            self.seconds += time.perf_counter() - began
            self.messages.append(self._codec.decode(frames))
            self.in_message = False
            del body, frames


def wait_for(events: Mapping[socket.socket, int], timeout: float) -> None:
    with _Selector() as selector:
        for sock, wanted in events.items():
            selector.register(sock, wanted)
        selector.select(timeout)


def hang_up(sock: socket.socket) -> None:
    """Closes a socket so that the other end notices, even if a fork of this process has a copy."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


class Channel:
    """One end of a connection. One thread may send while another receives.

    A subclass moves the bytes: over a socket, or over a launcher's link.
    """

    def __init__(self, inbox: Assembler) -> None:
        self.closed = False
        self.bytes_read = 0
        self.bytes_sent = 0
        self.receiving_seconds = 0.0  # from the first to the last byte of each message, summed
        self._inbox = inbox
        self._outbox: deque[Any] = deque()

    @property
    def busy(self) -> bool:
        """Whether something is still to be sent."""
        return not self.closed and bool(self._outbox)

    def send(self, message: Any) -> None:
        """Queues a message, and sends as much as can be sent at once."""
        self._queue(message)
        self._write()

    def send_whole(self, message: Any) -> None:
        """For a trainer, whose session reads whenever R lets it, or else closes the channel."""
        self.send(message)
        while not self.flush(1) and not self.closed:
            pass

    def flush(self, timeout: float) -> bool:
        """Whether all that was queued went out within `timeout`."""
        deadline = time.monotonic() + timeout
        while self._outbox and (left := deadline - time.monotonic()) > 0:
            self._wait(selectors.EVENT_WRITE, left)
            self._write()
        return not self._outbox

    def receive(self, timeout: float) -> list[Any]:
        """The messages that have arrived, waiting up to `timeout` for any bytes."""
        self._read()
        if timeout and not self._inbox.messages and not self.closed:
            self._wait(selectors.EVENT_READ, timeout)
            self._read()
        self.receiving_seconds = self._inbox.seconds
        return self._inbox.take()

    def exchange(self, timeout: float, wakeup: socket.socket | None = None) -> list[Any]:
        """Like `receive`, but goes on sending too. A readable `wakeup` ends the wait."""
        if timeout and not self.closed:
            self._wait(self.events, timeout, wakeup)
        self._write()
        return self.receive(0)

    @property
    def events(self) -> int:
        """What the connection must be ready for, if anything is to move."""
        return selectors.EVENT_READ | (selectors.EVENT_WRITE if self._outbox else 0)

    def _queue(self, message: Any) -> None:
        raise NotImplementedError

    def _write(self) -> None:
        """Sends from the outbox, without waiting. It empties the outbox if the peer is gone."""
        raise NotImplementedError

    def _read(self) -> None:
        """Fills the inbox, without waiting. It sets `closed` if the peer is gone."""
        raise NotImplementedError

    def _wait(self, events: int, timeout: float, wakeup: socket.socket | None = None) -> None:
        raise NotImplementedError


class SocketChannel(Channel):
    def __init__(self, sock: socket.socket, codec: Codec) -> None:
        super().__init__(Assembler(codec))
        sock.setblocking(False)
        self.socket = sock
        self._codec = codec

    @property
    def busy(self) -> bool:
        """The rest of a message that has begun to arrive comes only while this end reads."""
        return super().busy or (not self.closed and self._inbox.in_message)

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        hang_up(self.socket)

    def _queue(self, message: Any) -> None:
        self._outbox.extend(as_bytes(self._codec, message))

    def _wait(self, events: int, timeout: float, wakeup: socket.socket | None = None) -> None:
        others = {wakeup: selectors.EVENT_READ} if wakeup else {}
        wait_for({self.socket: events, **others}, timeout)

    def _write(self) -> None:
        while self._outbox:
            try:
                sent = self.socket.send(self._outbox[0], getattr(socket, "MSG_NOSIGNAL", 0))
            except BlockingIOError:
                return
            except OSError:
                self._outbox.clear()  # The reading side will see the end of the stream.
                return
            self.bytes_sent += sent
            if sent == self._outbox[0].nbytes:
                self._outbox.popleft()
            else:
                self._outbox[0] = self._outbox[0][sent:]

    def _read(self) -> None:
        while not self.closed:
            try:
                size = self.socket.recv_into(self._inbox.space)
            except BlockingIOError:
                return
            except OSError:
                size = 0
            self.closed = size == 0
            self.bytes_read += size
            self._inbox.advance(size)
