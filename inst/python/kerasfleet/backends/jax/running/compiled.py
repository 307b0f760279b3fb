"""The compiled forms of all steps, of which a trainer keeps a bounded number.

Each holds memory, and tens to thousands of the memory mappings that Linux allows a process.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from kerasfleet.system import posix

_MOST_KEPT = 256
_SPARE_MAPPINGS = 1000  # for threads, batches and snapshots

Key = tuple[Hashable, Hashable]
"""A program, and the form of its batches."""


class CompiledSteps:
    """`compile_` turns a lowered function into one that can be called."""

    def __init__(self, compile_: Callable[[Any], Any]) -> None:
        self.times_emptied = 0
        self._compile = compile_
        self._kept: dict[Key, Any] = {}
        self._most_mappings = 0  # the most mappings that one compilation has taken
        self._free_before = 0  # the free mappings before the latest compilation

    def get(self, key: Key, lower: Callable[[], Any]) -> Any:
        """Once there is no room, all are dropped, and each is compiled again when it is needed."""
        if key not in self._kept:
            free = posix.free_mappings()
            self._most_mappings = max(self._most_mappings, self._free_before - free)
            is_short = free < _SPARE_MAPPINGS + 2 * self._most_mappings
            if self._kept and (is_short or len(self._kept) >= _MOST_KEPT):
                self.times_emptied += 1
                self.clear()
                jax.clear_caches()
                gc.collect()
                free = posix.free_mappings()
            self._free_before = free
            self._kept[key] = self._compile(lower())
        return self._kept[key]

    def forget(self, programs: Collection[Hashable]) -> None:
        self._kept = {key: its for key, its in self._kept.items() if key[0] not in programs}
        self._free_before = 0  # The mappings that are taken from now on are no compilation's.

    def clear(self) -> None:
        self._kept.clear()
        self._most_mappings = self._free_before = 0
