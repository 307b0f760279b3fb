"""Asks NVIDIA's driver about the GPUs, without making a CUDA context."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping

from kerasfleet.supervisor.devices import Gpu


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
