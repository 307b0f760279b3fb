"""Asks NVIDIA's driver about the GPUs, without making a CUDA context."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """A card as its driver reports it."""

    free_mb: float
    total_mb: float
    exclusive: bool


def gpu_numbers(devices: Sequence[str]) -> list[int]:
    return [int(name.removeprefix("GPU:")) for name in devices if name.startswith("GPU:")]


def cards_of(devices: Sequence[str], env: Mapping[str, str]) -> list[Gpu]:
    """The cards behind the `devices`, as far as the driver tells of them."""
    gpus = query_gpus(env) if (numbers := gpu_numbers(devices)) else []
    return [gpus[number] for number in numbers if number < len(gpus)]


def query_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """The visible GPUs, or none if the driver does not say."""
    command = ["nvidia-smi", "--query-gpu=memory.free,memory.total,compute_mode"]
    command.append("--format=csv,noheader,nounits")
    if visible := env.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        run = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=5, check=True
        )
        rows = [line.split(",") for line in run.stdout.splitlines()]
        return [Gpu(float(free), float(total), "Exclusive" in mode) for free, total, mode in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
