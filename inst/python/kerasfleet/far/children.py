"""What the relay starts: a trainer, or a *survey* of what the machine has."""

from __future__ import annotations

import json
import os
import platform
import socket
import sys
from typing import Any

from kerasfleet.system import posix
from kerasfleet.system.importing import try_import
from kerasfleet.system.nvidia import query_gpus


def main(role: str, parent: str, *fds: str) -> None:
    """`role` is "run_trainer", or else the name of the backend to survey."""
    posix.become_child(int(parent))
    posix.print_stacks_on_request()
    sockets = [socket.socket(fileno=int(fd)) for fd in fds]
    if role == "run_trainer":
        _train(sockets)
    else:
        sockets[0].sendall(json.dumps(_survey(role)).encode())
    os._exit(0)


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
    }
    for name in {"keras", "tensorflow", "jax"} - {backend}:
        sys.modules[name] = None  # type: ignore[assignment]
    found |= try_import(backend)
    if "problem" in found:
        return found
    try:
        module = sys.modules[backend]
        if backend == "jax":
            found["gpus"] = module.local_device_count() * (module.default_backend() == "gpu")
        else:
            found["gpus"] = len(module.config.list_physical_devices("GPU"))
    except Exception as error:
        found["problem"] = f"{type(error).__name__}: {error}"[:2000]
    return found
