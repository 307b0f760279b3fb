"""Every private API of JAX that kerasfleet uses."""

from __future__ import annotations

import functools
import importlib
from typing import Any

_MAKE_GLOO = "make_gloo_tcp_collectives"


def _extension() -> Any:
    try:
        return importlib.import_module("jaxlib._jax")
    except ImportError:
        return None


def can_choose_gloo_host() -> bool:
    """Gloo is the all-reduce of CPUs. Left alone, it listens at the machine's own name."""
    return "hostname" in (getattr(_extension(), _MAKE_GLOO, None).__doc__ or "")


def choose_gloo_host(host: str) -> None:
    """For the rest of this process. Call before JAX's first use of a device."""
    make = getattr(_extension(), _MAKE_GLOO)
    setattr(_extension(), _MAKE_GLOO, functools.partial(make, hostname=host))
