"""Keeps each epoch once in the file of a callback_csv_logger(), when a fit is resumed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def sizes(loggers: Mapping[str, Any]) -> dict[str, int]:
    """A log that is no file of this machine has none."""
    found = {}
    for key, logger in loggers.items():
        with contextlib.suppress(OSError):
            found[key] = os.path.getsize(logger.filename)
    return found


def take_back(logger: Any, kept_bytes: int, epoch: int) -> None:
    """Removes the rows of the epochs from `epoch` on, which are about to be trained again.

    They lie after the file's first `kept_bytes`, and at its end. Other rows are another fit's.
    """
    with contextlib.suppress(OSError):
        path = Path(logger.filename)
        rows = path.read_bytes()[kept_bytes:].splitlines(keepends=True)
        numbers = [row.partition(logger.sep.encode())[0] for row in rows]
        last = int(numbers[-1]) if numbers and numbers[-1].isdigit() else -1
        lost = [b"%d" % number for number in range(epoch, last + 1)]
        if lost and numbers[-len(lost) :] == lost:
            os.truncate(path, path.stat().st_size - sum(map(len, rows[-len(lost) :])))
