"""Every private API of JAX that kerasfleet uses."""

from __future__ import annotations

import functools
import importlib
from typing import Any

_MAKE_GLOO = "make_gloo_tcp_collectives"
_ATTENTION = "jax._src.cudnn.fused_attention_stablehlo"
# The functions by which a trace asks about the card and its cuDNN, and their modules.
_QUESTIONS = {
    "compute_rnn_workspace_reserve_space_sizes": "jaxlib.gpu_rnn",
    "check_cudnn_version": _ATTENTION,
    "check_compute_capability": _ATTENTION,
    "is_cuda_compute_capability_equal": _ATTENTION,
}


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _extension() -> Any:
    return _module("jaxlib._jax")


def questions_to_cudnn() -> list[tuple[Any, str]]:
    return [(module, name) for name, its in _QUESTIONS.items() if (module := _module(its))]


def answer(name: str, *arguments: object) -> Any:
    return getattr(_module(_QUESTIONS[name]), name)(*arguments)


def can_export_lstm_without_cuda() -> bool:
    """Earlier releases of JAX have compiled code of the CUDA plugin write the kernel's settings."""
    return hasattr(_module("jax.experimental.rnn"), "_rnn_fwd_gpu_lowering")


def can_choose_gloo_host() -> bool:
    """Gloo is the all-reduce of CPUs. Left alone, it listens at the machine's own name."""
    return "hostname" in (getattr(_extension(), _MAKE_GLOO, None).__doc__ or "")


def choose_gloo_host(host: str) -> None:
    """For the rest of this process. Call before JAX's first use of a device."""
    make = getattr(_extension(), _MAKE_GLOO)
    setattr(_extension(), _MAKE_GLOO, functools.partial(make, hostname=host))
