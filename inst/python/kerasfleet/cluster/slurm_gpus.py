"""How Slurm has bound a node's GPUs to its tasks. No I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping

_GPU_ENTRY = re.compile(r"(?:^|[+;])(?:gres[/:])?gpu:([^+;]*)")


def gpu_binding(env: Mapping[str, str]) -> str | None:
    """As in `--gpu-bind`, such as "per_task:2". None if each task sees all of the step's GPUs."""
    entry = _GPU_ENTRY.search(env.get("SLURM_TRES_BIND", ""))
    given = entry[1] if entry else env.get("SLURM_GPU_BIND", "")
    if binding := re.sub(r"^verbose,?", "", given.lower()):
        return None if binding == "none" else binding
    if count := env.get("SLURM_GPUS_PER_TASK"):
        return f"per_task:{count}"
    if count := env.get("SLURM_NTASKS_PER_GPU"):
        return f"single:{count}"
    return None


def share_a_card(binding: str, tasks: int) -> bool | None:
    """Whether two of a node's `tasks` get the same GPU. None if the `binding` does not tell."""
    kind, _, value = binding.partition(":")
    if tasks < 2 or kind == "per_task":
        return False
    if kind == "single":
        return value != "1"
    if kind not in ("map_gpu", "mask_gpu"):
        return None  # "closest" gives the tasks of a socket all of its GPUs.
    try:
        masks = [mask for item in value.split(",") for mask in _masks(kind, item)]
    except ValueError:
        return None
    taken = 0
    for task in range(tasks):
        mask = masks[task % len(masks)]
        if taken & mask:
            return True
        taken |= mask
    return False


def _masks(kind: str, item: str) -> list[int]:
    """The GPUs of each task that an item such as "0x3*2" stands for, as bits."""
    text, _, times = item.partition("*")
    number = int(text, 16 if kind == "mask_gpu" or text.startswith("0x") else 10)
    return [number if kind == "mask_gpu" else 1 << number] * max(1, int(times or 1))
