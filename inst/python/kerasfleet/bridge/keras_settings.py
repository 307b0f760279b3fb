"""Reads Keras's global settings in the session, and puts them in force in another process.

Nothing here imports Keras, since that would open the GPUs in a session that only hands out work.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_IN_FILE = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}
_LIMITS = ("max_epochs", "max_steps_per_epoch")
_SWITCHES = ("flash_attention", "interactive_logging", "traceback_filtering")
_OF_JAX = {"jax_enable_x64": False, "jax_default_matmul_precision": None}


def imported_keras() -> Any:
    """The Keras that the R package uses, or None if it has not been imported."""
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    return (sys.modules.get("tf_keras") if is_legacy else None) or sys.modules.get("keras")


def read() -> dict[str, Any]:
    """The settings that differ from Keras's defaults. Before its import, those that it will get."""
    keras = imported_keras()
    settings = _before_import() if keras is None else _in_force(keras)
    defaults = _defaults()
    return {name: value for name, value in sorted(settings.items()) if value != defaults.get(name)}


def follow(settings: Mapping[str, Any]) -> None:
    """Puts a result of `read` in force. Keras must have been imported."""
    keras, wanted = imported_keras(), _defaults() | dict(settings or {})
    for name in _IN_FILE:
        getattr(keras.backend, f"set_{name}")(wanted[name])
    # Keras takes the policy from `floatx` when it is first needed, unless one has been set.
    if policy := wanted.get("dtype_policy"):
        keras.mixed_precision.set_global_policy(policy)
    config = getattr(keras, "config", None)  # Keras 2 has none.
    for name in _LIMITS:
        if setter := getattr(config, f"set_{name}", None):
            setter(wanted.get(name))
    for name in _SWITCHES:
        if switch := getattr(config, f"{'enable' if wanted[name] else 'disable'}_{name}", None):
            switch()
    if jax := _jax_under(keras):
        for name in _OF_JAX:
            if getattr(jax.config, name) != wanted[name]:
                jax.config.update(name, wanted[name])


class Baseline:
    """The state of Keras at one moment, from which each item of a fleet_map() starts."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._keras = imported_keras()
        self._settings = settings
        self._registered = dict(self._keras.utils.get_custom_objects())

    def restore(self, seed: int) -> None:
        keras = self._keras
        is_keras_3 = hasattr(keras, "config")
        keras.backend.clear_session(**({"free_memory": False} if is_keras_3 else {}))
        if not is_keras_3:
            keras.mixed_precision.set_global_policy(None)
        follow(self._settings)
        registered = keras.utils.get_custom_objects()
        registered.clear()
        registered.update(self._registered)
        keras.utils.set_random_seed(seed)


def _defaults() -> dict[str, Any]:
    return _IN_FILE | dict.fromkeys(_SWITCHES, True) | _OF_JAX


def _before_import() -> dict[str, Any]:
    try:
        home = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
        in_file = json.loads((home / "keras.json").read_text())
    except (OSError, ValueError):
        in_file = {}
    settings = {name: in_file[name] for name in _IN_FILE if name in in_file}
    for name in _LIMITS:
        if value := os.environ.get(f"KERAS_{name.upper()}"):
            settings[name] = int(value)
    if os.environ.get("JAX_ENABLE_X64", "").lower() in ("1", "true", "t", "yes", "y", "on"):
        settings["jax_enable_x64"] = True
    settings["jax_default_matmul_precision"] = os.environ.get("JAX_DEFAULT_MATMUL_PRECISION")
    return settings


def _in_force(keras: Any) -> dict[str, Any]:
    settings = {name: getattr(keras.backend, name)() for name in _IN_FILE}
    if (policy := keras.mixed_precision.global_policy().name) != settings["floatx"]:
        settings["dtype_policy"] = policy
    config = getattr(keras, "config", None)
    for name in _LIMITS:
        settings[name] = getattr(config, name, lambda: None)()
    for name in _SWITCHES:
        settings[name] = getattr(config, f"is_{name}_enabled", lambda: True)() is not False
    if jax := _jax_under(keras):
        settings |= {name: getattr(jax.config, name) for name in _OF_JAX}
    return settings


def _jax_under(keras: Any) -> Any:
    return sys.modules["jax"] if keras.backend.backend() == "jax" else None
