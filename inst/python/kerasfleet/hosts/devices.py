"""Which devices a run uses, and where its trainer lives. No I/O.

A device's name has the form "GPU:0" or "CPU:1". `as_devices()` in R parses the user's names.
"""

from __future__ import annotations

from collections.abc import Sequence

from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.system.nvidia import Gpu, gpu_numbers


def choose_devices(
    wanted: int | Sequence[str] | None, scope: Sequence[str], gpus: int, where: str = "this session"
) -> tuple[str, ...]:
    """`scope` has the devices of the strategy that the model was built under, if any."""
    if wanted is None:
        wanted = scope or max(gpus, 1)
    if isinstance(wanted, int):
        wanted = [f"{'GPU' if gpus else 'CPU'}:{i}" for i in range(wanted)]
    for number in gpu_numbers(wanted):
        if number >= gpus:
            raise ArgumentError(
                f"`devices` asks for GPU:{number}, but {where} sees {gpus} GPU(s).",
                "fleet_doctor() lists the devices.",
            )
    return tuple(wanted)


def reason_for_thread(gpus: Sequence[Gpu]) -> str | None:
    """Why a child process could not use these GPUs, if it could not."""
    if any(gpu.exclusive for gpu in gpus):
        return "the GPUs are in exclusive-process mode"
    if any(gpu.free_mb < 0.15 * gpu.total_mb for gpu in gpus):
        return "the GPUs' memory is already reserved"
    return None


def memory_is_back(before: Sequence[Gpu], now: Sequence[Gpu]) -> bool:
    return all(b.free_mb * 0.9 <= n.free_mb for b, n in zip(before, now, strict=False))
