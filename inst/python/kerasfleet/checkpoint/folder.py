"""A folder of checkpoints: one fit at a time, and never without a whole one."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from kerasfleet.checkpoint import archive, contents, frozen
from kerasfleet.checkpoint.record import Record
from kerasfleet.r_protocol.errors import CheckpointError
from kerasfleet.system import posix
from kerasfleet.system.shortages import DESCRIPTORS_HINT, NO_DESCRIPTORS

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

Warn = Callable[[str], None]


class Folder:
    """Whatever goes wrong with it is a CheckpointError."""

    def __init__(self, path: str, warn: Warn) -> None:
        self.path = Path(path).absolute()  # A callback may change the working directory.
        self.last_bytes = 0  # the size of the checkpoint that was last written
        self._warn = warn
        self._previous: list[str] = []  # the names of the last checkpoint's files
        self._frozen: frozen.Frozen | None = None
        self._has_room_for_two = True  # whether two copies of the frozen variables fit
        self._lock = contextlib.ExitStack()
        self._is_locked: Callable[[], bool] = lambda: False
        self._logs = archive.LogEncoder()
        try:
            with self._explaining("Cannot use {} for checkpoints"):
                self._take(f"Another fit is using the checkpoint folder {self.path}.")
                self._known = self._stamps()  # these checkpoints are not another fit's
        except CheckpointError:
            self._lock.close()
            raise

    @property
    def has_checkpoint(self) -> bool:
        """Whether the last checkpoint that this fit has read or written is still there."""
        try:
            ours = {name for name, _ in self._stamps() & self._known}
        except OSError:
            return False
        return bool(self._previous) and self._previous[0] in ours

    def read(self) -> Record | None:
        with self._explaining("Cannot read the checkpoints in {}"):
            if (found := contents.newest(self.path, self._warn)) is None:
                return None
        self._frozen = found.frozen
        self._previous = [found.path.name, *(found.frozen.names if found.frozen else ())]
        return found.record

    def supersede(self) -> None:
        """Renames the checkpoints, so that none is resumed. The next `write` removes them."""
        with self._explaining("Cannot set aside the checkpoints in {}"):
            first = max(contents.numbered(self.path, contents.SUPERSEDED), default=0) + 1
            paths = contents.numbered(self.path, contents.CHECKPOINT).values()
            # The newest goes last, so that a kill in between cannot bring back an older state.
            for number, path in enumerate(filter(contents.is_ours, paths), first):
                path.replace(self.path / f"superseded-{number:06d}.zip")
            posix.sync_folder(self.path)

    def write(self, record: Record) -> None:
        """Adds a checkpoint, then removes all that is ours but it and the one before."""
        with self._explaining("Could not write a checkpoint to {}"):
            self._insist_on_holding()
            self._remove(lambda path: path.suffix == ".partial")
            try:
                names = self._add(record)
            except OSError as error:
                if error.errno not in _NO_ROOM or not self._drop_second_copy():
                    raise
                names = self._add(record)
            kept, self._previous = {*names, *self._previous}, names
            self._remove(lambda path: path.name not in kept)

    def add_file(self, name: str, write: Callable[[IO[bytes]], None]) -> None:
        """Writes or replaces a file that is no part of a fit's checkpoint."""
        with self._explaining("Could not write a checkpoint to {}"):
            self._insist_on_holding()
            self._write_file(name, write)

    def remove_partial_files(self) -> None:
        with self._explaining("Cannot use {} for checkpoints"):
            self._remove(lambda path: path.suffix == ".partial")

    def close(self) -> None:
        self._frozen = None
        self._lock.close()

    @contextlib.contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in NO_DESCRIPTORS:
                text = f"{problem.format(self.path)}: R has run out of file descriptors."
                raise CheckpointError(text, DESCRIPTORS_HINT) from None
            reason = "a file is in the way" if error.errno == errno.EEXIST else error.strerror
            raise CheckpointError(f"{problem.format(self.path)}: {reason}.") from None

    def _take(self, refusal: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._is_locked = self._lock.enter_context(posix.locking(self.path))
        except BlockingIOError:
            hint = "Wait for it to end, or give each fit a folder of its own."
            raise CheckpointError(refusal, hint) from None

    def _insist_on_holding(self) -> None:
        """The folder may have been deleted, and another fit may have made it again."""
        refusal = (
            f"Another fit has taken the checkpoint folder {self.path}. Its files are left alone."
        )
        if not self._is_locked():
            self._lock.close()
            self._take(refusal)
        if not self._stamps() <= self._known:
            self._lock.close()  # The other fit may still be using the folder.
            raise CheckpointError(refusal, "Give each fit a folder of its own.")

    def _stamps(self) -> set[tuple[str, int]]:
        paths = contents.numbered(self.path, contents.CHECKPOINT).values()
        return {(p.name, stamp) for p in paths if (stamp := contents.stamp_of(p)) is not None}

    def _add(self, record: Record) -> list[str]:
        """Returns the names of the new checkpoint's files."""
        stored = self._store_frozen(record)
        elsewhere = stored.elsewhere(record) if stored else None
        number = max(contents.numbered(self.path, contents.CHECKPOINT), default=0) + 1
        name = f"checkpoint-{number:06d}.zip"
        self._write_file(name, lambda file: archive.write(file, record, self._logs, elsewhere))
        self._known = self._stamps()
        self.last_bytes = (self.path / name).stat().st_size
        return [name, *(stored.names if stored else ())]

    def _remove(self, is_unwanted: Callable[[Path], bool]) -> None:
        for path in filter(contents.is_ours, filter(is_unwanted, list(self.path.iterdir()))):
            path.unlink(missing_ok=True)

    def _store_frozen(self, record: Record) -> frozen.Frozen | None:
        """Writes the frozen variables, if they are large and the folder lacks them."""
        stored, wanted = self._frozen, frozen.Frozen.of(record)
        if wanted.size < frozen.WORTHWHILE_BYTES:
            return None
        if stored is None or not stored.serves(record, wanted):
            stored = self._frozen = wanted
        stored.files = [name for name in stored.files if (self.path / name).exists()]
        for name in stored.names:
            if name not in stored.files and (self._has_room_for_two or not stored.files):
                self._write_file(name, stored.write)
                stored.files.append(name)
        return stored

    def _drop_second_copy(self) -> bool:
        """Makes room on a tight disk. Returns whether that is worth another try."""
        if self._frozen is None or not self._frozen.files or not self._has_room_for_two:
            return False
        self._has_room_for_two = False
        for name in sorted(self._frozen.files)[1:]:
            (self.path / name).unlink(missing_ok=True)
        return True

    def _write_file(self, name: str, write: Callable[[IO[bytes]], None]) -> None:
        """The file appears under its name only once it is whole, and on the disk."""
        partial = self.path / contents.partial_name()
        try:
            with partial.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        posix.sync_folder(self.path)
