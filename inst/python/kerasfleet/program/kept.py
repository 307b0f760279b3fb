"""What has been made of a step, kept for the next model whose step is the same program."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Hashable
from dataclasses import replace
from typing import Generic, TypeVar

from kerasfleet.wire.protocol import Step

_MOST_STEPS = 32
_MOST_BYTES = 1 << 24  # of the steps as they are sent; compiled code is some times larger

T = TypeVar("T")


class Kept(Generic[T]):
    """Values by key. Each has a size in bytes, and stays at least until the next `trim`."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[T, int]] = {}  # The one that was used last is last.

    def find(self, key: Hashable) -> T | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key] = entry
        return entry[0]

    def add(self, key: Hashable, value: T, size: int) -> T:
        self._entries[key] = value, size
        return value

    def trim(self) -> list[T]:
        """Keeps the most recently used values that fit within the limits, and returns the rest."""
        count, free, dropped = 0, _MOST_BYTES, []
        for key, (_, size) in reversed(list(self._entries.items())):
            if count < _MOST_STEPS and size <= free:
                count, free = count + 1, free - size
            else:
                dropped.append(self._entries.pop(key)[0])
        return dropped

    def empty(self) -> list[T]:
        """Keeps nothing, and returns all values."""
        entries, self._entries = self._entries, {}
        return [value for value, _ in entries.values()]


class _Digest:
    """A file that remembers only the checksum and the size of what is written to it."""

    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += memoryview(data).nbytes


def identify(step: Step) -> tuple[bytes, int]:
    """A key for all that is sent of a step but its number, and the size of that in bytes."""
    pickler = pickle.Pickler(digest := _Digest(), 4)
    pickler.fast = True  # Otherwise the bytes would show which equal parts are one object.
    pickler.dump((replace(step, number=0, writes=frozenset()), sorted(step.writes)))
    return digest.hash.digest(), digest.size
