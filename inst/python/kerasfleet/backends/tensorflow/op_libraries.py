"""Finds the libraries of custom operations that the session has loaded."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

import tensorflow as tf

_LIBRARY = re.compile(r" (/.*\.so[.\d]*)$", re.MULTILINE)


def loaded_op_libraries() -> tuple[str, ...]:
    """TensorFlow keeps no list, so these are the libraries that link to it. Only Linux tells."""
    try:
        mapped = dict.fromkeys(_LIBRARY.findall(os.fsdecode(Path("/proc/self/maps").read_bytes())))
    except OSError:
        return ()
    own = os.path.dirname(os.path.realpath(tf.__file__)) + os.sep
    return tuple(
        path
        for path in mapped
        if not path.startswith(own)
        and not os.path.basename(path).startswith(("libtensorflow.", "libtensorflow_"))
        and _is_op_library(path)
    )


@functools.cache
def _is_op_library(path: str) -> bool:
    if sys.platform == "win32":
        return False
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    # A symbol is also looked for in the libraries that this one needs.
    is_python_module = hasattr(library, f"PyInit_{os.path.basename(path).partition('.')[0]}")
    return hasattr(library, "TF_NewStatus") and not is_python_module
