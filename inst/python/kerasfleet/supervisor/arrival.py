"""Reads a snapshot's pieces from the side channel, on a thread, while R goes on making batches."""

from __future__ import annotations

import threading
import time

from kerasfleet.arrays.values import Copies
from kerasfleet.wire.channel import Channel
from kerasfleet.wire.protocol import Failed


class Arrival:
    """The thread ends with the last of the `pieces`, with a failure, or with the channel."""

    def __init__(self, channel: Channel, pieces: int) -> None:
        self.values: dict[str, Copies] = {}
        self.failure: str | None = None
        self.seconds = 0.0  # the time that the pieces so far have taken
        self._began = time.perf_counter()
        self._channel = channel
        self._pieces = pieces
        self._is_wanted = True
        self._thread = threading.Thread(target=self._read, name="kerasfleet-snapshot", daemon=True)
        self._thread.start()

    @property
    def is_whole(self) -> bool:
        return len(self.values) == self._pieces

    def wait(self, timeout: float) -> None:
        self._thread.join(timeout)

    def close(self) -> None:
        self._is_wanted = False
        self.wait(2)

    def _read(self) -> None:
        try:
            while self._is_wanted and not (self.is_whole or self.failure or self._channel.closed):
                for message in self._channel.receive(0.05):
                    if isinstance(message, Failed):
                        self.failure = message.text
                    else:
                        self.seconds = time.perf_counter() - self._began
                        self.values[message.key] = message.copies
        except MemoryError:
            self.failure = "MemoryError: The session has no memory left for a snapshot."
