"""Which devices a run uses, and where its trainer lives. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kerasfleet.errors import ArgumentError

_NAME = re.compile(r"(?:^|[/:])(CPU|GPU):(\d+)$", re.IGNORECASE)


@dataclass(frozen=True)
class Gpu:
    """A card as its driver reports it."""

    free_mb: float
    total_mb: float
    exclusive: bool


def short_name(name: str) -> str:
    match = _NAME.search(name)
    if match is None:
        raise ArgumentError(f'`devices` has "{name}", which is no name like "GPU:0" or "CPU:1".')
    return f"{match[1].upper()}:{int(match[2])}"


def choose_devices(
    wanted: int | Sequence[str] | None, scope: Sequence[str], gpus: int
) -> tuple[str, ...]:
    """`scope` has the devices of the strategy that the model was built under, if any."""
    if wanted is None:
        wanted = scope or max(gpus, 1)
    if isinstance(wanted, int):
        wanted = [f"{'GPU' if gpus else 'CPU'}:{i}" for i in range(wanted)]
    names = tuple(map(short_name, wanted))
    if len(set(names)) < len(names):
        raise ArgumentError("`devices` names a device twice.")
    if len({name[:3] for name in names}) > 1:
        raise ArgumentError("`devices` must be all GPUs or all CPUs.")
    for name in names:
        if name.startswith("GPU") and int(name[4:]) >= gpus:
            raise ArgumentError(
                f"`devices` asks for {name}, but this session sees {gpus} GPU(s).",
                "fleet_doctor() lists the devices.",
            )
    return names


def reason_for_thread(gpus: Sequence[Gpu]) -> str | None:
    """Why a child process could not use these GPUs, if it could not."""
    if any(gpu.exclusive for gpu in gpus):
        return "the GPUs are in exclusive-process mode"
    if any(gpu.free_mb < 0.15 * gpu.total_mb for gpu in gpus):
        return "the GPUs' memory is already reserved"
    return None


def memory_is_back(before: Sequence[Gpu], now: Sequence[Gpu]) -> bool:
    return all(b.free_mb * 0.9 <= n.free_mb for b, n in zip(before, now, strict=False))
