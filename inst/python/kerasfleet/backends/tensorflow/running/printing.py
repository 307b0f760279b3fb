"""Catches what a step prints with tf.print(), so that the session can show it."""

from __future__ import annotations

import os
import tempfile
from typing import IO

from kerasfleet.system import posix
from kerasfleet.wire.protocol import Printed


class Printing:
    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}

    def redirect(self, stream: str) -> str:
        """What a print operation is to write to, in place of `stream`."""
        if stream.startswith("file://") or not posix.AVAILABLE:
            return stream
        name = "stdout" if stream == "stdout" else "stderr"
        if name not in self._files:
            self._files[name] = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        return f"file:///dev/fd/{self._files[name].fileno()}"

    def take(self) -> Printed:
        """All that was printed since the last call."""
        printed = []
        for name, file in self._files.items():
            if text := os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0):
                file.truncate(0)
                printed.append((name, text.decode(errors="replace")))
        return tuple(printed)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
