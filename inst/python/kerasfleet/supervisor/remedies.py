"""Which remedy comes next when a fault recurs. No I/O."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Mapping

from kerasfleet.supervisor.diagnosis import Fault
from kerasfleet.wire.protocol import Start


class Remedy(enum.Enum):
    RESTART = "restart"
    NO_P2P = "no_p2p"
    NO_NCCL = "no_nccl"
    DETERMINISTIC = "deterministic"
    ONE_DEVICE = "one_device"
    SHARD = "shard"
    PREALLOCATE = "preallocate"
    FLASH_ATTENTION = "flash_attention"  # No fault leads to this remedy.


_LADDERS = {
    Fault.STALL: (Remedy.NO_P2P, Remedy.NO_NCCL, Remedy.ONE_DEVICE),
    Fault.NCCL: (Remedy.NO_P2P, Remedy.NO_NCCL, Remedy.ONE_DEVICE),
    Fault.CUDA: (Remedy.DETERMINISTIC, Remedy.ONE_DEVICE),
    Fault.CRASH: (),
    Fault.CUDNN: (),
    Fault.CONNECTION: (),
    Fault.LINK: (),
    Fault.UNAVAILABLE: (),
}


def devices_with(remedies: Collection[Remedy], devices: tuple[str, ...]) -> tuple[str, ...]:
    return devices[:1] if Remedy.ONE_DEVICE in remedies else devices


def apply(
    remedies: Collection[Remedy], start: Start, env: Mapping[str, str]
) -> tuple[Start, dict[str, str]]:
    """A trainer's first command and its environment, with `remedies` in force."""
    start = dataclasses.replace(
        start,
        devices=devices_with(remedies, start.devices),
        nccl=start.nccl and Remedy.NO_NCCL not in remedies,
        deterministic=start.deterministic or Remedy.DETERMINISTIC in remedies,
        shard=start.shard or Remedy.SHARD in remedies,
        preallocate=Remedy.PREALLOCATE in remedies,
    )
    return start, {**env, **({"NCCL_P2P_DISABLE": "1"} if Remedy.NO_P2P in remedies else {})}


def _helps(remedy: Remedy, start: Start) -> bool:
    if remedy is Remedy.DETERMINISTIC:
        return not start.deterministic
    if remedy is Remedy.ONE_DEVICE:
        return len(start.devices) > 1 and not start.shard  # The state may not fit on one.
    if remedy is Remedy.PREALLOCATE:  # A pool that has grown piece by piece is fragmented.
        return (
            start.can_preallocate and start.devices[0].startswith("GPU") and not start.preallocate
        )
    several = len(start.devices) > 1 or bool(start.peers)
    if remedy is Remedy.SHARD:
        return several and start.can_shard and not start.shard
    if remedy is Remedy.NO_NCCL and start.needs_nccl:
        return False
    return several and start.nccl and start.devices[0].startswith("GPU")


def next_remedy(
    fault: Fault, again: bool, in_force: Collection[Remedy], start: Start
) -> Remedy | None:
    """What to try for `fault`, or None if trying again cannot mend it."""
    start, _ = apply(in_force, start, {})
    if fault is Fault.MEMORY:
        return next((r for r in (Remedy.SHARD, Remedy.PREALLOCATE) if _helps(r, start)), None)
    if fault not in _LADDERS:
        return None
    rungs = (r for r in _LADDERS[fault] if again and r not in in_force and _helps(r, start))
    return next(rungs, Remedy.RESTART)


def describe(remedy: Remedy) -> str:
    how = {
        Remedy.NO_P2P: "with NCCL's peer-to-peer transfers off",
        Remedy.NO_NCCL: "with an all-reduce that does not use NCCL",
        Remedy.DETERMINISTIC: "with deterministic operations, which can slow embeddings greatly",
        Remedy.ONE_DEVICE: "on one device, with the same batches",
        Remedy.SHARD: "with the weights and the optimizer's state divided among the devices",
        Remedy.PREALLOCATE: "with the GPUs' free memory taken in one piece",
    }.get(remedy)
    if how is None:
        return "Restarting it from the last snapshot; no work is lost."
    setting = "shard = TRUE" if remedy is Remedy.SHARD else f'remedies = "{remedy.value}"'
    return (
        f"Restarting it {how}. If that helps, start the next fit with `fleet_control({setting})`."
    )
