"""The devices that JAX has in this process."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import jax


def local_devices(kind: str) -> list[Any]:
    """`kind` is "CPU" or "GPU"."""
    try:
        return list(jax.local_devices(backend=kind.lower()))
    except RuntimeError as error:
        if "Unable to initialize backend" in str(error):
            raise  # JAX has the platform, and the error says why it could not be started.
        return []


def unusable_accelerator() -> str:
    """The name of JAX's devices, if a step cannot be exported for them. Otherwise ""."""
    platform = jax.default_backend()
    if platform == "gpu" and "rocm" in jax.devices()[0].client.platform_version.lower():
        return "AMD GPUs (ROCm)"
    return "" if platform in ("cpu", "gpu") else platform.upper()


def on_host() -> AbstractContextManager[object]:
    """Has new arrays made in the host's memory, unless JAX was started for GPUs alone."""
    scope: AbstractContextManager[object] = jax.default_device(
        next(iter(local_devices("CPU")), None)
    )
    return scope
