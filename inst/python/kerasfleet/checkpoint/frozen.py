"""Variables that no step changes, stored once for all the checkpoints that follow.

They are in two equal files, so that one damaged file never costs every checkpoint.
"""

from __future__ import annotations

import secrets
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from kerasfleet.checkpoint.members import member_name, read_member, write_member
from kerasfleet.checkpoint.record import Record
from kerasfleet.values import Array, same

PATTERN = "frozen-*.zip"
WORTHWHILE_BYTES = 1 << 23


@dataclass(frozen=True)
class Elsewhere:
    """For each member that a checkpoint leaves out, its name in either of the `files`."""

    files: list[str]
    members: dict[str, str]

    def read(self, folder: Path, name: str, warn: Callable[[str], None]) -> Array:
        first, second = (folder / Path(file).name for file in self.files)
        try:
            return _read(first, self.members[name])
        except MemoryError:
            raise
        except Exception:  # Changed bytes can surface as almost any error.
            array = _read(second, self.members[name])
            warn(f"{first} is damaged or missing, so its copy {second.name} is read.")
            return array


def _read(path: Path, name: str) -> Array:
    with zipfile.ZipFile(path) as archive:
        return read_member(archive, name)


class Frozen:
    """The frozen variables of a checkpoint, and the names of their files."""

    def __init__(self, record: Record) -> None:
        arrays = {key: record.variables[key][0] for key in sorted(record.frozen)}
        self._arrays = {key: array for key, array in arrays.items() if key.startswith("model/")}
        mark = secrets.token_hex(8)
        self.files = [PATTERN.replace("*", f"{mark}-{copy}") for copy in "ab"]

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for key, array in self._arrays.items():
                write_member(archive, member_name("variables", key, 0), array)

    def serves(self, record: Record, wanted: Frozen) -> bool:
        """Whether these files hold most of what is frozen in `record`, which `wanted` would."""
        arrays, now = self._arrays.items(), record.variables
        held = sum(array.nbytes for key, array in arrays if _are_same(array, now.get(key, ())[:1]))
        return 2 * held > wanted.size

    def elsewhere(self, record: Record) -> Elsewhere:
        """What need not be written of `record`. Early stopping's best weights count too."""
        members = {}
        for key, array in self._arrays.items():
            name, place = member_name("variables", key, 0), int(key.partition("/")[2])
            if _are_same(array, record.variables.get(key, ())[:1]):
                members[name] = name
            for callback, weights in record.best_weights.items():
                if _are_same(array, weights[place : place + 1]):
                    members[member_name("best_weights", callback, place)] = name
        return Elsewhere(self.files, members)


def _are_same(array: Array, others: Sequence[Array]) -> bool:
    return any(other.dtype == array.dtype and same(array, other) for other in others)
