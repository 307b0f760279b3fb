"""Imports the modules that need TensorFlow or JAX only once they are wanted."""

from __future__ import annotations

import importlib
import sys
from typing import Any


def import_late(name: str) -> Any:
    """Writes no bytecode, since an R package must not change its library."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(f"kerasfleet.{name}")
    finally:
        sys.dont_write_bytecode = before
