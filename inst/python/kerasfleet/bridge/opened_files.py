"""Notes the files that Python code opens or lists, in a runner of fleet_map()."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_uses: dict[tuple[str, str], tuple[float, float]] = {}


def take() -> dict[str, Any]:
    """The `paths` since the last call. Of each: its `uses`, and its `sizes` and `times` before."""
    uses = dict(_uses)
    _uses.clear()
    return {
        "paths": [bytearray(os.fsencode(path)) for path, _ in uses],
        "uses": [use for _, use in uses],
        "sizes": [size for size, _ in uses.values()],
        "times": [time for _, time in uses.values()],
    }


def _caller() -> str:
    """The file of the code that has caused the event."""
    frames = inspect.currentframe()
    names = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(frames))
    return next((name for name in names if name != __file__), "")


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir"):
        return
    try:
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
    except (TypeError, OSError):  # It is a descriptor, or the working directory is gone.
        return
    use = "list" if event != "open" else "write" if arguments[2] & _WRITING else "read"
    is_search = use == "list" and "importlib" in _caller()
    if not (is_search or (path, use) in _uses):
        try:
            status = os.stat(path)
            _uses[path, use] = float(status.st_size), status.st_mtime
        except (OSError, ValueError):
            _uses[path, use] = -1.0, 0.0


sys.addaudithook(_note)
