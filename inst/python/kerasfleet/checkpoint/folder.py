"""A folder of checkpoints: one fit at a time, and never without a whole one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from kerasfleet import posix
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.record import Record
from kerasfleet.errors import CheckpointError

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_SUPERSEDED = re.compile(r"superseded-(\d+)\.zip")
_PARTIAL = "checkpoint.partial"


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._previous: Path | None = None
        self._lock = contextlib.ExitStack()
        self._logs = archive.LogEncoder()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(posix.locking(self.path))
        except BlockingIOError:
            raise CheckpointError(
                f"Another fit is using the checkpoint folder {path}.",
                "Wait for it to end, or give each fit a folder of its own.",
            ) from None
        except OSError as error:
            raise CheckpointError(f"Cannot use {path} for checkpoints: {error.strerror}.") from None

    def read(self, warn: Callable[[str, str], None]) -> Record | None:
        """The newest checkpoint that is whole."""
        files = self._files()
        for number in sorted(files, reverse=True):
            try:
                record = archive.read(files[number])
            except archive.DamagedError as error:
                warn("checkpoint", f"{files[number]} is damaged ({error}), and is passed over.")
                continue
            self._previous = files[number]
            return record
        if files:
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged.",
                "Restore them from a backup, or remove them to start again.",
            )
        return None

    def supersede(self) -> None:
        """Renames the checkpoints, so that none is resumed. The next `write` removes them."""
        try:
            first = max(self._files(_SUPERSEDED), default=0) + 1
            # The newest goes last, so that a kill in between cannot bring back an older state.
            for number, (_, path) in enumerate(sorted(self._files().items()), first):
                path.replace(self.path / f"superseded-{number:06d}.zip")
            posix.sync_folder(self.path)
        except OSError as error:
            raise CheckpointError(
                f"Cannot set aside the checkpoints in {self.path}: {error.strerror}."
            ) from None

    def write(self, record: Record) -> None:
        """Adds a checkpoint, then removes all but it and the one before. Raises OSError."""
        older, partial = self._files(), self.path / _PARTIAL
        newest = self.path / f"checkpoint-{max(older, default=0) + 1:06d}.zip"
        try:
            with partial.open("wb") as file:
                archive.write(file, record, self._logs)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(newest)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        posix.sync_folder(self.path)
        for path in (*older.values(), *self._files(_SUPERSEDED).values()):
            if path != self._previous:
                path.unlink(missing_ok=True)
        self._previous = newest

    def close(self) -> None:
        self._lock.close()

    def _files(self, name: re.Pattern[str] = _NAME) -> dict[int, Path]:
        matches = ((name.fullmatch(path.name), path) for path in self.path.iterdir())
        return {int(match[1]): path for match, path in matches if match}
