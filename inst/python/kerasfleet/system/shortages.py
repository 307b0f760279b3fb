"""Recognises the errors that the machine causes, and that can arise at almost any line."""

from __future__ import annotations

import errno
import tempfile
from pathlib import Path

from kerasfleet.r_protocol.errors import FleetError, TemporaryFolderError, TrainerError

NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
DESCRIPTORS_HINT = (
    "Close the files and connections that are not needed, or raise the limit with `ulimit -n` "
    "before R starts."
)


def shortage_behind(error: BaseException) -> FleetError | None:
    """The error to raise if there are too few file descriptors, or no temporary folder."""
    if not isinstance(error, OSError):
        return None
    if error.errno in NO_DESCRIPTORS:
        return TrainerError(
            f"R has run out of file descriptors ({error.strerror}).", DESCRIPTORS_HINT
        )
    folder = tempfile.tempdir  # Python leaves this unset for as long as it finds no usable one.
    if error.filename:
        is_about_folder = folder is not None and Path(folder) in Path(str(error.filename)).parents
    else:
        is_about_folder = folder is None and error.errno == errno.ENOENT
    if not is_about_folder:
        return None
    return TemporaryFolderError(
        f"The temporary folder cannot be used: {error}.",
        "Start R with the environment variable TMPDIR set to a folder that exists and has room.",
    )
