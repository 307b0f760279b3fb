"""Looks at the session and the machine, and decides how a trainer is started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kerasfleet.cluster.membership import Cluster
from kerasfleet.cluster.team import Team
from kerasfleet.feed.store import Feed
from kerasfleet.hosts.devices import choose_devices, reason_for_thread
from kerasfleet.hosts.far import FarHost
from kerasfleet.hosts.fleet import Berth
from kerasfleet.hosts.near import ProcessHost, ThreadHost
from kerasfleet.launcher.commands import Recipe
from kerasfleet.launcher.launcher import Route
from kerasfleet.program.backend import Backend, SessionDevices
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.r_protocol.settings import Control, Settings
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.supervisor.supervisor import Placement
from kerasfleet.system import posix
from kerasfleet.system.nvidia import Gpu, gpu_numbers, query_gpus
from kerasfleet.wire.protocol import Start

_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy", "grpc_address_http_proxy")
_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"  # NCCL listens even for the GPUs of one process.
_FOR_EVER = 1e7  # seconds; it stands for a timeout of Inf, which not every wait takes
_UNBOUND_TASKS = (
    "Every task of this node sees all its GPUs, so each keeps its model on the first one. That "
    "leaves less room for training. With `srun --ntasks-per-node=1`, one task uses all of them."
)


def place(
    backend: Backend,
    settings: Settings,
    berth: Berth,
    notices: Notices,
    cluster: Cluster | None,
    team: Team,
) -> Routine[Placement]:
    control, session = settings.control, backend.devices()
    if not session.start.can_shard and (control.shard or Remedy.SHARD.value in control.remedies):
        raise ArgumentError(
            f"`shard = TRUE` is not possible on the {backend.title} backend.",
            'Leave it out, or call `keras3::use_backend("jax")` before making the model.',
        )
    start = replace(session.start, shard=control.shard)
    if control.launcher:
        return (yield from _place_far(start, settings, berth, notices))
    if backend.exact_shapes:  # Each shape is compiled, which a restart should not repeat.
        start = replace(start, cache_folder=berth.cache_folder())
    joined = team.size > 1
    if cluster is not None and joined:
        start = backend.secured(start, team.key, cluster.address[0], start.cache_folder)
    return place_near(replace(session, start=start), settings, berth, notices, cluster, joined)


def refuse_launcher_in_cluster(control: Control) -> None:
    if control.launcher:
        raise ArgumentError(
            "This session is a worker of a cluster, and such a worker cannot use a `launcher`.",
            "Run the script once, outside srun, with a launcher that asks for all the GPUs. Or "
            "give `cluster = FALSE`, so that each worker makes a fit of its own.",
        )


def place_near(
    session: SessionDevices,
    settings: Settings,
    berth: Berth,
    notices: Notices,
    cluster: Cluster | None = None,
    joined: bool = False,
) -> Placement:
    """The tasks of a `cluster` divide a node's GPUs, whether or not they have `joined` up."""
    control = settings.control
    visible, scope = list(session.gpus), session.scope
    # NCCL refuses two replicas on one card.
    nccl = not (cluster and joined and visible and cluster.shares_a_card(len(visible)))
    if cluster and cluster.neighbours[1] > 1 and visible and control.isolation != "session":
        if len(visible) > 1 and cluster.neighbours[0] == 0:
            notices.inform_in_session("gpus", _UNBOUND_TASKS)
        visible, scope = list(cluster.share_of(visible)), ()
    devices = choose_devices(settings.devices, scope, len(visible))
    numbers = gpu_numbers(devices)
    remedies = frozenset(map(Remedy, control.remedies))
    start = replace(
        session.start,
        devices=devices,
        nccl=nccl and len({visible[number] for number in numbers}) == len(numbers),
    )
    if numbers and start.needs_nccl and cluster and joined:
        _refuse_shared_card(cluster, len(session.gpus))
    if session.unused and settings.devices is None and not numbers:
        text = f"kerasfleet cannot use this machine's {session.unused}, so the CPU does the work."
        notices.inform_in_session("devices", text)

    if Remedy.NO_NCCL in remedies and numbers and start.needs_nccl:
        notices.inform("incident", 'The remedy "no_nccl" has no effect: JAX has only NCCL.')

    reason = None
    if control.isolation == "auto" and not posix.AVAILABLE:
        reason = "this system cannot share the feed with a child process"
    elif control.isolation == "auto" and numbers:
        gpus = query_gpus(settings.env)
        physical = (int(visible[number][4:]) for number in numbers)
        gpus = [gpus[i] for i in physical if i < len(gpus)]
        if cluster:
            _refuse_exclusive_mode(gpus, joined)
        else:
            reason = reason_for_thread(gpus)
    if joined and (reason or control.isolation == "session"):
        raise ArgumentError('In a cluster, the trainer needs `isolation = "process"`.')
    if reason or control.isolation == "session":
        present, fewer = session.present(), ""
        if reason and not numbers and not set(devices) <= set(present):
            start, fewer = replace(start, devices=("CPU:0",)), " It has one CPU device there."
        if reason:
            notices.inform(
                "isolation",
                f"The trainer runs on a thread of this session, because {reason}. "
                f"A stall will be reported, but not recovered from.{fewer}",
            )
        _check_in_session(start.devices, present)
        start = replace(start, in_session=True)
        return _on_a_thread(session, start, remedies, settings.env, berth.feed, notices)
    if not posix.AVAILABLE:
        raise ArgumentError('This system only supports `isolation = "session"`.')
    # A child sees every GPU, including those that the session has hidden from itself.
    cards = tuple(visible[number] for number in numbers)
    start = replace(start, devices=cards or devices, rank=cluster.rank if cluster and joined else 0)
    env = _without_proxies(settings.env) if joined else settings.env
    if not (joined and cluster and not cluster.is_on_one_machine):
        env = {_NCCL_INTERFACE: "lo", **env}
    return Placement(ProcessHost(berth), start, env, control.max_restarts, remedies)


def route_of(control: Control, backend: str, env: Mapping[str, str]) -> Route:
    if isinstance(control.launcher, Mapping):
        recipe = Recipe(**control.launcher)
        command, name, sets_up = recipe.command(backend), recipe.name, recipe.python is None
    else:
        command = tuple(control.launcher or ())
        name, sets_up = " ".join(command), False
    limits = (min(its, _FOR_EVER) for its in (control.worker_timeout, control.startup_timeout))
    return Route(command, backend, next(limits), next(limits), env, f"`{name}`", sets_up)


def _place_far(
    start: Start, settings: Settings, berth: Berth, notices: Notices
) -> Routine[Placement]:
    """Reaches the launcher's machine, whose devices are then the run's."""
    control = settings.control
    launcher = berth.launcher_for(route_of(control, start.backend, settings.env))
    yield from launcher.connect(notices)
    machine = launcher.machine
    if not isinstance(settings.devices, Sequence):  # A user who names the devices means them.
        machine.refuse_idle_cards()
    devices = choose_devices(
        settings.devices, (), machine.gpus, f"the launcher, on {machine.name},"
    )
    if settings.devices is None and not machine.gpus:
        text = (
            f"{machine.title} sees no GPU on {machine.name}, so that machine's CPU does the work."
        )
        notices.inform_in_session("far_devices", text)
    start = replace(start, devices=devices, op_libraries=(), part_mb=None)
    host = FarHost(berth, launcher, settings.epochs - settings.initial_epoch > 1, notices)
    remedies = frozenset(map(Remedy, control.remedies))
    return Placement(host, start, settings.env, control.max_restarts, remedies)


def _refuse_shared_card(cluster: Cluster, gpus: int) -> None:
    if cluster.shares_a_card(gpus, for_certain=True):
        raise ArgumentError(
            "Two workers would share a GPU, and JAX's all-reduce takes only one worker on each.",
            "Start one task on each node, as `srun --ntasks-per-node=1` does.",
        )


def _refuse_exclusive_mode(cards: Sequence[Gpu], joined: bool) -> None:
    if any(card.exclusive for card in cards):
        alone = [] if joined else ['A task that works alone can use `isolation = "session"`.']
        raise ArgumentError(
            "The GPUs are in exclusive-process mode, but a worker of a cluster needs two "
            "processes on each: this session and its trainer.",
            "Ask for the default compute mode, which `nvidia-smi -c DEFAULT` sets. "
            'Under NVIDIA\'s MPS, use `isolation = "process"`.',
            *alone,
        )


def _on_a_thread(
    session: SessionDevices,
    start: Start,
    remedies: frozenset[Remedy],
    env: Mapping[str, str],
    feed: Feed,
    notices: Notices,
) -> Placement:
    """Op determinism and NCCL's settings hold for a whole process, which here is the session."""
    wanted = start.deterministic or Remedy.DETERMINISTIC in remedies
    determinism = session.determinism if wanted else contextlib.nullcontext
    if determinism is None:
        notices.inform(
            "isolation",
            "The trainer runs without deterministic operations, so two runs on a GPU may differ. "
            "On a thread it can have them only if the session has a seed: "
            "call keras3::set_random_seed() first.",
        )
        start = replace(start, deterministic=False)
        remedies -= {Remedy.DETERMINISTIC}
    if Remedy.NO_P2P in remedies and env.get("NCCL_P2P_DISABLE") != "1":
        notices.inform(
            "isolation",
            'The remedy "no_p2p" cannot be applied to a trainer on a thread. '
            "Set the environment variable NCCL_P2P_DISABLE to 1 before R starts.",
        )

    @contextlib.contextmanager
    def meanwhile() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if _NCCL_INTERFACE not in env and gpu_numbers(start.devices):
                os.putenv(_NCCL_INTERFACE, "lo")
                stack.callback(os.unsetenv, _NCCL_INTERFACE)
            stack.enter_context((determinism or contextlib.nullcontext)())
            yield

    return Placement(ThreadHost(feed, meanwhile), start, env, 0, remedies)


def _without_proxies(env: Mapping[str, str]) -> dict[str, str]:
    """A trainer talks only to the other trainers, which a proxy would fail to reach."""
    return {name: value for name, value in env.items() if name.lower() not in _PROXIES}


def _check_in_session(devices: Sequence[str], present: Sequence[str]) -> None:
    if missing := [name for name in devices if name not in present]:
        raise ArgumentError(
            f"A trainer in the session can only use its devices ({', '.join(present)}), "
            f"and {missing[0]} is not one of them.",
            'Use fewer devices, or `isolation = "process"`.'
            if posix.AVAILABLE
            else "Use fewer devices.",
        )
