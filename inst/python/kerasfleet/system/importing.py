"""Imports TensorFlow or JAX only once it is wanted, and says why that fails if it does."""

from __future__ import annotations

import contextlib
import importlib
import sys
import traceback
from collections.abc import Sequence
from typing import Any

TITLES = {"jax": "JAX", "keras": "Keras", "tensorflow": "TensorFlow"}


def import_late(name: str) -> Any:
    """Writes no bytecode, since an R package must not change its library."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(f"kerasfleet.{name}")
    finally:
        sys.dont_write_bytecode = before


def try_import(name: str) -> dict[str, str]:
    """Imports a library. Returns its `version`, or else the `problem` as a sentence.

    With a problem comes the module that is `missing`, or the version of `numpy` if none is.
    """
    try:
        return {"version": importlib.import_module(name).__version__}
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            title = TITLES.get(error.name, f"The module {error.name}")
            return {"problem": f"{title} is not installed.", "missing": error.name}
        # Keras imports TensorFlow on any backend, so the library at fault may be another.
        frames = traceback.walk_tb(error.__traceback__)
        inside = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
        library = next((each for each in reversed(inside) if each in TITLES), name)
        version, numpy = installed_versions([library, "numpy"])
        problem = (
            f"{TITLES[library]} {version} is installed, but cannot be imported "
            f"with NumPy {numpy}. {type(error).__name__}: {error}"
        )
        return {"problem": problem[:2000], "numpy": numpy}


def installed_versions(modules: Sequence[str]) -> list[str]:
    """Each module's version, without importing it. Its package may be named "NAME-cpu"."""
    from importlib import metadata

    def version(module: str) -> str:
        for name in (module, f"{module}-cpu"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                return metadata.version(name)
        return "(of unknown version)"

    return list(map(version, modules))
