"""What the relay starts: a trainer, a *survey* of the machine, or the answer to a question."""

from __future__ import annotations

import json
import os
import platform
import socket
import sys
from collections.abc import Mapping
from typing import Any

from kerasfleet.system import posix
from kerasfleet.system.importing import import_late, try_import
from kerasfleet.system.nvidia import query_gpus


def main(role: str, parent: str, *fds: str) -> None:
    """`role` is "run_trainer", a question as a list in JSON, or the backend to survey."""
    posix.become_child(int(parent))
    posix.print_stacks_on_request()
    sockets = [socket.socket(fileno=int(fd)) for fd in fds]
    if role == "run_trainer":
        _train(sockets)
    elif role.startswith("["):
        answer = import_late("backends.jax.private").answer
        sockets[0].sendall(json.dumps(answer(*json.loads(role))).encode())
    else:
        sockets[0].sendall(json.dumps(_survey(role)).encode())
    os._exit(0)


def slurm_step(env: Mapping[str, str]) -> str:
    return f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"


def _train(sockets: list[socket.socket]) -> None:
    from kerasfleet.far.answers import TrainersCodec
    from kerasfleet.trainer.loop import serve
    from kerasfleet.wire.channel import SocketChannel

    channel, side = (SocketChannel(each, TrainersCodec()) for each in sockets)
    serve(channel, [], side, on_close=lambda: os._exit(0))


def _survey(backend: str) -> dict[str, Any]:
    """The fields of `launcher.machine.Machine`."""
    found: dict[str, Any] = {
        "name": platform.node(),
        "python": sys.executable,
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "cards": len(query_gpus(os.environ)) if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else 0,
        "step": slurm_step(os.environ),
        "tasks": os.environ.get("SLURM_STEP_NUM_TASKS", 1),
    }
    for name in {"keras", "tensorflow", "jax"} - {backend}:
        sys.modules[name] = None  # type: ignore[assignment]
    found |= try_import(backend)
    if "problem" in found:
        return found
    try:
        module = sys.modules[backend]
        if backend == "jax":
            platforms = import_late("backends.jax.platforms")
            found["unused"] = platforms.unusable_accelerator()
            found["gpus"] = 0 if found["unused"] else len(platforms.local_devices("GPU"))
        else:
            found["gpus"] = len(module.config.list_physical_devices("GPU"))
    except Exception as error:
        found["problem"] = f"{type(error).__name__}: {error}"[:2000]
    return found
