"""Sets a fresh process up for its devices, and joins the other trainers of a cluster."""

from __future__ import annotations

import os

import jax
import numpy as np
from jax.sharding import Mesh

from kerasfleet.backends.jax import private
from kerasfleet.backends.jax.platforms import local_devices
from kerasfleet.backends.running import MissingGpuError
from kerasfleet.system.nvidia import cards_of
from kerasfleet.wire.protocol import Start

AXIS = "replicas"
_LONG_SECONDS = 10**6  # The session's watchdog owns the deadlines.
_PREALLOCATED = 0.92  # of the free memory; CUDA, cuDNN and NCCL need some of their own


def claim_devices(start: Start) -> Mesh:
    """The devices of all workers, in order, along one `AXIS`."""
    kind, numbers = start.devices[0][:3], [int(name[4:]) for name in start.devices]
    if start.in_session:
        return Mesh(np.array(local_devices(kind))[numbers], (AXIS,))
    _configure(start, kind, numbers)
    if start.peers:
        try:
            _join_cluster(start)
        except jax.errors.JaxRuntimeError as error:  # The diagnosis goes by the class's name.
            raise ConnectionError("Could not join the other trainers.") from error
    if len(own := local_devices(kind)) < len(numbers):
        raise MissingGpuError(max(numbers), len(own))
    devices = sorted(jax.devices(kind.lower()), key=lambda d: (d.process_index, d.id))
    return Mesh(np.array(devices), (AXIS,))


def _configure(start: Start, kind: str, numbers: list[int]) -> None:
    """JAX accepts this only before its first use of a device."""
    options: dict[str, object] = {"jax_enable_x64": start.x64, "jax_default_device": None}
    if kind == "GPU":
        options["jax_cuda_visible_devices"] = ",".join(map(str, numbers))
        if start.preallocate and (cards := cards_of(start.devices, os.environ)):
            share = _PREALLOCATED * min(card.free_mb / card.total_mb for card in cards)
            os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses both names at once.
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.3f}"
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
        grows = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false"
        if grows and "XLA_CLIENT_MEM_FRACTION" not in os.environ:
            # As keras3 does in a session. XLA's own 0.75 is a cap even for memory that grows.
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "1.00")
    else:
        options |= {"jax_platforms": "cpu", "jax_num_cpu_devices": len(numbers)}
    # In a cluster JAX stores for the first trainer alone, and all must compile together.
    if start.cache_folder and not start.peers and not jax.config.jax_compilation_cache_dir:
        options["jax_compilation_cache_dir"] = start.cache_folder
        options["jax_persistent_cache_min_compile_time_secs"] = 0.0
    for name, value in options.items():
        jax.config.update(name, value)


def _join_cluster(start: Start) -> None:
    address, host = start.peers[0], start.peers[0].rpartition(":")[0]
    is_loopback = all(peer.startswith("127.0.0.1:") for peer in start.peers)
    if is_loopback and private.can_choose_gloo_host():
        private.choose_gloo_host(host)
    jax.config.update("jax_enable_preemption_service", False)  # Signals are the session's.
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address if is_loopback else None,
        num_processes=len(start.peers),
        process_id=start.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=_LONG_SECONDS,
        heartbeat_timeout_seconds=_LONG_SECONDS,
        **dict(start.credentials),
    )
