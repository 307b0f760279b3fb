"""Variables that no step changes, stored once for all the checkpoints that follow.

They are in two equal files where there is room, so that one damaged file never costs every
checkpoint.
"""

from __future__ import annotations

import re
import secrets
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from kerasfleet.arrays.values import Array, same
from kerasfleet.checkpoint.members import member_name, read_member, write_member
from kerasfleet.checkpoint.record import Record

NAME = re.compile(r"frozen-([0-9a-f]{16})-[ab]\.zip")
MEMBER = re.compile(r"variables/(model/\d+)/0\.npy")
WORTHWHILE_BYTES = 1 << 23


@dataclass(frozen=True)
class Elsewhere:
    """For each member that a checkpoint leaves out, its name in any of the `files`."""

    files: list[str]
    members: dict[str, str]


class Frozen:
    """Frozen variables by their keys. Of their `names`, only the `files` are known to be whole."""

    def __init__(self, arrays: dict[str, Array], mark: str = "") -> None:
        mark = mark or secrets.token_hex(8)
        self.names = [f"frozen-{mark}-{copy}.zip" for copy in "ab"]
        self.files: list[str] = []
        self.arrays = arrays

    @classmethod
    def of(cls, record: Record) -> Frozen:
        keys = (key for key in sorted(record.frozen) if key.startswith("model/"))
        return cls({key: record.variables[key][0] for key in keys})

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for key, array in self.arrays.items():
                write_member(archive, member_name("variables", key, 0), array)

    def serves(self, record: Record, wanted: Frozen) -> bool:
        """Whether these files hold most of what is frozen in `record`, which `wanted` would."""
        held = 0
        for key, array in self.arrays.items():
            # A file holds bfloat16 as float32.
            now = record.variables.get(key, ())[:1]
            if now and _are_same(array.astype(now[0].dtype, copy=False), now):
                self.arrays[key] = now[0]  # So that no second copy of it stays in memory.
                held += now[0].nbytes
        return 2 * held > wanted.size

    def elsewhere(self, record: Record) -> Elsewhere:
        """What need not be written of `record`. Early stopping's best weights count too."""
        members = {}
        for key, array in self.arrays.items():
            name, place = member_name("variables", key, 0), int(key.partition("/")[2])
            if _are_same(array, record.variables.get(key, ())[:1]):
                members[name] = name
            for callback, arrays in record.callback_arrays.items():
                if _are_same(array, arrays[place : place + 1]):
                    members[member_name("callback_arrays", callback, place)] = name
        return Elsewhere(sorted(self.files), members)


class FrozenFiles:
    """Reads the files of frozen variables of one checkpoint, and keeps the result in `found`."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.found: Frozen | None = None
        self._folder = folder
        self._warn = warn

    def read(self, elsewhere: Elsewhere) -> dict[str, Array]:
        """The members that the checkpoint has left out."""
        problems: list[Exception] = []
        for name in elsewhere.files:
            try:
                self._read_file(name)
            except MemoryError:
                raise
            except Exception as error:  # Changed bytes can surface as almost any error.
                problems += [error] * (self.found is None)
        if self.found is None:
            raise problems[0]
        if problems:
            first, copy = self._folder / elsewhere.files[0], self.found.files[0]
            self._warn(f"{first} is damaged or missing, so its copy {copy} is read.")
        held = {member_name("variables", key, 0): array for key, array in self.found.arrays.items()}
        return {name: held[there] for name, there in elsewhere.members.items()}

    def _read_file(self, name: str) -> None:
        """A second copy is only tested, since later checkpoints may rely on it."""
        if not (match := NAME.fullmatch(name)):
            raise ValueError(f"{name} is no file of frozen weights")
        with zipfile.ZipFile(self._folder / name) as archive:
            if self.found is None:
                members = filter(None, map(MEMBER.fullmatch, archive.namelist()))
                self.found = Frozen({m[1]: read_member(archive, m[0]) for m in members}, match[1])
            elif archive.testzip() is not None:
                return
        self.found.files.append(name)


def _are_same(array: Array, others: Sequence[Array]) -> bool:
    return any(other.dtype == array.dtype and same(array, other) for other in others)
