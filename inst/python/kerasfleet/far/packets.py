"""How several streams share a launcher's standard input or output.

A packet is a *token* that the session has drawn at random, a header, a payload and a newline.
Whatever lies between packets, such as a login's banner, is passed over. The newline is for srun,
which holds back a line that has not ended.
"""

from __future__ import annotations

import enum
import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any

MOST_BYTES = 1 << 18  # in one payload
KEPT_TEXT = 1 << 16  # the bytes that are kept of the end of a log
_HEADER = struct.Struct("<BII")  # stream, child, size
_CHECKSUM = struct.Struct("<I")


class Stream(enum.IntEnum):
    CONTROL = 0  # between the session and the relay; see `relay.py`
    MAIN = 1  # the trainer's channel
    SIDE = 2  # its side channel
    LOG = 3  # what it prints
    FILLER = 4  # bytes that only measure the link


class GarbledError(Exception):
    """Bytes have been changed, added or lost on the way."""


def _checksum(number: int, header: bytes | bytearray, payload: bytes | memoryview) -> bytes:
    """It starts from the packet's `number`, so that a missing packet shows too."""
    return _CHECKSUM.pack(zlib.crc32(payload, zlib.crc32(header, number & 0xFFFFFFFF)))


def control(what: str, **fields: Any) -> bytes:
    return json.dumps({"what": what, **fields}).encode()


class Packer:
    """`number` is that of the next packet."""

    def __init__(self, token: bytes, number: int = 0) -> None:
        self._token, self._number = token, number

    def pack(self, stream: Stream, child: int, payload: bytes | memoryview) -> bytes:
        """`child` numbers the far process that the packet is to, from or about."""
        header, self._number = _HEADER.pack(stream, child, len(payload)), self._number + 1
        checksum = _checksum(self._number, header, payload)
        return b"".join([self._token, header, checksum, payload, b"\n"])


class Unpacker:
    def __init__(self, token: bytes) -> None:
        self._token, self._number = token, 0
        self._buffer = bytearray()
        self._passed_over = b""

    @property
    def stray(self) -> bytes:
        """The end of all that was no packet."""
        rest = bytes(self._buffer[: len(self._token)])
        return self._passed_over + (b"" if rest == self._token else rest)

    def unpack(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """The stream, the child and the payload of each packet that `data` completes."""
        buffer, token = self._buffer, self._token
        buffer += data
        while True:
            start = buffer.find(token)
            if stray := start if start >= 0 else max(0, len(buffer) - len(token) + 1):
                self._passed_over = (self._passed_over + buffer[:stray])[-KEPT_TEXT:]
                del buffer[:stray]
            sum_at = len(token) + _HEADER.size
            payload_at = sum_at + _CHECKSUM.size
            if start < 0 or len(buffer) < payload_at:
                return
            header = buffer[len(token) : sum_at]
            stream, child, size = _HEADER.unpack(header)
            if size > MOST_BYTES:
                raise GarbledError
            if len(buffer) <= payload_at + size:
                return
            payload, self._number = bytes(buffer[payload_at : payload_at + size]), self._number + 1
            if buffer[sum_at:payload_at] != _checksum(self._number, header, payload):
                raise GarbledError
            del buffer[: payload_at + size + 1]
            yield stream, child, payload
