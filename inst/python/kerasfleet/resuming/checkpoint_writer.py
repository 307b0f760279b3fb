"""Decides when a fit's latest record goes to its folder. Writing is left to a thread."""

from __future__ import annotations

import contextlib
import math
import threading
import time

from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.record import Record
from kerasfleet.engine.context import RunContext
from kerasfleet.r_protocol.errors import CheckpointError

# An epoch's end gets a checkpoint if that is small. Otherwise the fit must have run, since the last
# checkpoint, for `_PACE` times as long as a checkpoint's writing and two snapshots take.
_SMALL_BYTES = 1 << 22
_PACE = 10
_CLOSING_SECONDS = 60.0
# A write is waited for this long, and for as long as the slowest disk would take for its bytes.
_WRITING_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 2e6


class CheckpointWriter:
    """It does nothing until it is given a folder."""

    def __init__(self, context: RunContext) -> None:
        self.seconds = 0.0  # for which writing has held up the session
        self._context = context
        self._folder: Folder | None = None
        self._unwritten: list[Record] = []  # the latest record, if it is not in the folder yet
        self._due_at = self._affordable_at = math.inf
        self._thread: threading.Thread | None = None
        self._deadline = 0.0  # when the writing thread is given up on
        self._error: Exception | None = None  # the thread's error, unless it was only a warning
        self._is_closed = False

    def open(self, folder: Folder) -> None:
        self._folder, self._affordable_at = folder, 0.0

    def schedule(self) -> None:
        """Counts the time to the next checkpoint from now."""
        if self._folder is not None:
            self._set_due(time.monotonic() + self._context.settings.control.checkpoint_every)

    def offer(self, record: Record) -> None:
        self._unwritten = [record]

    def is_wanted(self, at_epoch_end: bool = True) -> bool:
        return time.monotonic() >= min(
            self._due_at, self._affordable_at if at_epoch_end else math.inf
        )

    def write_soon(self, at_epoch_end: bool) -> None:
        """Writes the record if that is wanted, and returns at once unless it is small."""
        if not self.is_wanted(at_epoch_end) or self._is_writing():
            return
        if sum(map(_changing_bytes, self._unwritten)) < _SMALL_BYTES:
            self.write()
            return
        self._start(last=False, holding=self._context.writing)

    def write(self, last: bool = False) -> None:
        """Returns once the record is in the folder. Only the `last` try's failure is an error."""
        began = time.monotonic()
        try:
            if self._wait() and self._folder is not None and self._unwritten:
                with self._context.writing:
                    self._start(last, holding=contextlib.nullcontext())
                    self._wait()
        finally:
            self.seconds += time.monotonic() - began
        if self._folder is not None and self._is_writing():
            problem = f"Writing a checkpoint to {self._folder.path} has not ended in time."
            if last:
                raise CheckpointError(
                    problem, "Check that file system.", "The model holds all its steps."
                )
            self._warn(problem)
            return
        self.schedule()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        """A thread that is stuck in a write keeps the folder locked until it has ended."""
        self._unwritten, self._is_closed = [], True
        self._deadline = min(self._deadline, time.monotonic() + _CLOSING_SECONDS)
        if self._wait() and self._folder is not None:
            self._folder.close()

    def _is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _wait(self) -> bool:
        """Returns whether the thread has ended."""
        if self._thread is not None:
            self._thread.join(max(0, self._deadline - time.monotonic()))
        return not self._is_writing()

    def _start(self, last: bool, holding: contextlib.AbstractContextManager[object]) -> None:
        """No call to a file system can be broken off, so only a thread can be given up on."""

        def write() -> None:
            try:
                with holding:
                    self._write(last)
            except Exception as error:  # The record is kept, so the last try raises such an error.
                if last:
                    self._error = error
                else:
                    self._warn(f"Could not write a checkpoint: {error!r}.")
            finally:
                if self._is_closed and self._folder is not None:
                    self._folder.close()

        size = sum(its[0].nbytes for each in self._unwritten for its in each.variables.values())
        self._deadline = time.monotonic() + _WRITING_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        self._affordable_at = math.inf  # Nothing more is wanted until this has been written.
        self._set_due(math.inf)
        self._thread = threading.Thread(target=write, name="kerasfleet-checkpoint", daemon=True)
        self._thread.start()

    def _write(self, last: bool) -> None:
        folder, unwritten, began = self._folder, self._unwritten, time.monotonic()
        assert folder is not None
        try:
            if unwritten:
                folder.write(unwritten[0])
            unwritten.clear()  # A record that has been offered meanwhile is in another list.
        except CheckpointError as error:
            if last:
                kept = "An earlier" if folder.has_checkpoint else "No"
                state = f"{kept} checkpoint of this fit is there. The model holds all its steps."
                raise CheckpointError(error.message, *error.hints, state) from None
            self._warn(error.message)
        finally:
            now, cost = time.monotonic(), self._context.driver.snapshots.cost
            is_small = folder.last_bytes < _SMALL_BYTES
            self._affordable_at = 0.0 if is_small else now + _PACE * (now - began + 2 * cost)
            self.schedule()

    def _set_due(self, moment: float) -> None:
        self._due_at = moment
        self._context.driver.snapshots.deadline = moment

    def _warn(self, problem: str) -> None:
        self._context.notices.warn("checkpoint", f"{problem} The fit goes on, and will try again.")


def _changing_bytes(record: Record) -> int:
    return sum(its[0].nbytes for key, its in record.variables.items() if key not in record.frozen)
