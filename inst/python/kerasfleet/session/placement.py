"""Looks at the session and the machine, and decides how a trainer is started."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from kerasfleet import posix
from kerasfleet.cluster.membership import Cluster
from kerasfleet.errors import ArgumentError
from kerasfleet.program.scopes import strategy_of
from kerasfleet.protocol import Start
from kerasfleet.session.notices import Notices
from kerasfleet.session.settings import Settings
from kerasfleet.supervisor.devices import choose_devices, reason_for_thread, short_name
from kerasfleet.supervisor.hosts import ProcessHost, ThreadHost
from kerasfleet.supervisor.nvidia import query_gpus
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.supervisor.supervisor import Recovery

_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy", "grpc_address_http_proxy")


def place(
    model: Any,
    settings: Settings,
    fds: Sequence[int],
    notices: Notices,
    cluster: Cluster | None = None,
    joined: bool = False,
) -> Recovery:
    """The tasks of a `cluster` divide a node's GPUs, whether or not they have `joined` up."""
    control = settings.control
    strategy = strategy_of(model)
    scope = strategy.extended.worker_devices if strategy else ()
    visible = [short_name(gpu.name) for gpu in tf.config.get_visible_devices("GPU")]
    if cluster and cluster.neighbours[1] > 1 and visible and control.isolation != "session":
        visible, scope = list(cluster.share_of(visible)), ()
    devices = choose_devices(settings.devices, scope, len(visible))
    numbers = [int(name[4:]) for name in devices if name.startswith("GPU")]
    remedies = frozenset(map(Remedy, control.remedies))

    reason = None
    if control.isolation == "auto" and not posix.AVAILABLE:
        reason = "this system cannot share the feed with a child process"
    elif control.isolation == "auto" and numbers and not cluster:
        cards = query_gpus(settings.env)
        physical = (int(visible[number][4:]) for number in numbers)
        reason = reason_for_thread([cards[i] for i in physical if i < len(cards)])
    if joined and (reason or control.isolation == "session"):
        raise ArgumentError('In a cluster, the trainer needs `isolation = "process"`.')
    if reason:
        notices.inform(
            "isolation",
            f"The trainer runs on a thread of this session, because {reason}. "
            "A stall will be reported, but not recovered from.",
        )
    if reason or control.isolation == "session":
        _check_in_session(devices)
        return Recovery(lambda _: ThreadHost(fds), Start(devices), settings.env, 0, remedies)
    if not posix.AVAILABLE:
        raise ArgumentError('This system only supports `isolation = "session"`.')
    # A child sees every GPU, including those that the session has hidden from itself.
    devices = tuple(visible[number] for number in numbers) or devices
    rank = cluster.rank if cluster and joined else 0
    start = Start(devices, deterministic=settings.seed is not None and bool(numbers), rank=rank)
    env = _without_proxies(settings.env) if joined else settings.env
    return Recovery(lambda env: ProcessHost(fds, env), start, env, control.max_restarts, remedies)


def _without_proxies(env: Mapping[str, str]) -> dict[str, str]:
    """gRPC would reach the other trainers through a proxy, and they are all that it talks to."""
    return {name: value for name, value in env.items() if name.lower() not in _PROXIES}


def _check_in_session(devices: Sequence[str]) -> None:
    present = [short_name(device.name) for device in tf.config.list_logical_devices()]
    if missing := [name for name in devices if name not in present]:
        raise ArgumentError(
            f"A trainer in the session can only use its devices ({', '.join(present)}), "
            f"and {missing[0]} is not one of them.",
            'Use `isolation = "process"`, or fewer devices.',
        )
