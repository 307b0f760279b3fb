"""A folder of checkpoints: one fit at a time, and never without a whole one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from kerasfleet import posix
from kerasfleet.checkpoint import archive, frozen
from kerasfleet.checkpoint.record import Record
from kerasfleet.errors import CheckpointError

_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_SUPERSEDED = re.compile(r"superseded-(\d+)\.zip")
_PARTIAL = "checkpoint.partial"


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._previous: list[str] = []  # the names of the last checkpoint's files
        self._frozen: frozen.Frozen | None = None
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
                record = archive.read(files[number], lambda text: warn("checkpoint", text))
            except archive.DamagedError as error:
                warn("checkpoint", f"{files[number]} is damaged ({error}), and is passed over.")
                continue
            self._previous = [files[number].name, *archive.files_needed_by(files[number])]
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
        older, elsewhere = self._files(), self._store_frozen(record)
        newest = f"checkpoint-{max(older, default=0) + 1:06d}.zip"
        self._write_file(newest, lambda file: archive.write(file, record, self._logs, elsewhere))
        names = [newest, *(elsewhere.files if elsewhere else ())]
        others = (*self._files(_SUPERSEDED).values(), *self.path.glob(frozen.PATTERN))
        for path in (*older.values(), *others):
            if path.name not in (*names, *self._previous):
                path.unlink(missing_ok=True)
        self._previous = names

    def close(self) -> None:
        self._frozen = None
        self._lock.close()

    def _store_frozen(self, record: Record) -> frozen.Elsewhere | None:
        """Writes the frozen variables, if they are large and the folder lacks them."""
        stored, wanted = self._frozen, frozen.Frozen(record)
        if wanted.size < frozen.WORTHWHILE_BYTES:
            return None
        are_there = stored and all((self.path / name).exists() for name in stored.files)
        if stored is None or not are_there or not stored.serves(record, wanted):
            try:
                for name in wanted.files:
                    self._write_file(name, wanted.write)
            except OSError:
                (self.path / wanted.files[0]).unlink(missing_ok=True)
                raise
            stored = self._frozen = wanted
        return stored.elsewhere(record)

    def _write_file(self, name: str, write: Callable[[IO[bytes]], None]) -> None:
        """The file appears under its name only once it is whole, and on the disk."""
        partial = self.path / _PARTIAL
        try:
            with partial.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        posix.sync_folder(self.path)

    def _files(self, name: re.Pattern[str] = _NAME) -> dict[int, Path]:
        matches = ((name.fullmatch(path.name), path) for path in self.path.iterdir())
        return {int(match[1]): path for match, path in matches if match}
