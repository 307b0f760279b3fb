"""What a checkpoint folder holds. A file is *ours* only if both its name and its content say so."""

from __future__ import annotations

import re
import secrets
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kerasfleet.checkpoint import archive, frozen
from kerasfleet.checkpoint.record import Record
from kerasfleet.r_protocol.errors import CheckpointError

CHECKPOINT = re.compile(r"checkpoint-(\d{6,})\.zip", re.ASCII)
SUPERSEDED = re.compile(r"superseded-(\d{6,})\.zip", re.ASCII)
_PARTIAL = re.compile(r"kerasfleet-[0-9a-f]{16}\.partial")
_OPENING = f'{{"format": "{archive.FORMAT}"'.encode()


@dataclass(frozen=True)
class Newest:
    record: Record
    path: Path
    frozen: frozen.Frozen | None


def partial_name() -> str:
    """A name for a file that is being written. Only the name shows that such a file is ours."""
    return f"kerasfleet-{secrets.token_hex(8)}.partial"


def numbered(folder: Path, name: re.Pattern[str]) -> dict[int, Path]:
    """The files with such a name, ours or not, in order."""
    matches = ((name.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def stamp_of(path: Path) -> int | None:
    """What tells one checkpoint from another, or None unless the file is one."""
    try:
        with zipfile.ZipFile(path) as file, file.open(archive.MANIFEST) as manifest:
            is_ours = manifest.read(len(_OPENING)) == _OPENING
            return file.getinfo(archive.MANIFEST).CRC if is_ours else None
    except Exception:  # A stranger's bytes can surface as almost any error.
        return None


def is_ours(path: Path) -> bool:
    if CHECKPOINT.fullmatch(path.name) or SUPERSEDED.fullmatch(path.name):
        return stamp_of(path) is not None
    if frozen.NAME.fullmatch(path.name):
        members = _members(path)
        return bool(members) and all(map(frozen.MEMBER.fullmatch, members))
    return bool(_PARTIAL.fullmatch(path.name))


def newest(folder: Path, warn: Callable[[str], None], only_weights: bool = False) -> Newest | None:
    """The newest checkpoint that is whole and finite. It changes nothing. Raises OSError."""
    damaged = 0
    for path in reversed(numbered(folder, CHECKPOINT).values()):
        members = _members(path)
        if (
            members
            and stamp_of(path) is None
            and not any(m.startswith("variables/") for m in members)
        ):
            continue  # It is somebody else's archive.
        files = frozen.FrozenFiles(folder, warn)
        try:
            record = archive.read(path, files, only_weights)
        except archive.DamagedError as error:
            warn(f"{path} is damaged ({error}), and is passed over.")
            damaged += 1
            continue
        identity = record.identity
        trainable = identity.setup.trainable.weights if identity else None
        # Only the older formats, which do not describe the call, may have diverged.
        if (identity and identity.call) or not record.has_diverged(trainable):
            return Newest(record, path, files.found)
        warn(f"{path} has weights that are not finite, and is passed over.")
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {folder} is damaged.",
            "Restore them from a backup, or remove them to start again.",
        )
    return None


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as file:
            return file.namelist()
    except Exception:
        return []
