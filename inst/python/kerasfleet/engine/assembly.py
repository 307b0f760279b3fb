"""Puts together the program and the engine of one run."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from kerasfleet.cluster.membership import Cluster
from kerasfleet.cluster.team import Team
from kerasfleet.engine.engine import Engine
from kerasfleet.engine.placement import place, place_far
from kerasfleet.errors import ArgumentError
from kerasfleet.notices import Notices
from kerasfleet.program.backend import Backend, Target
from kerasfleet.program.program import Program
from kerasfleet.routines import Routine
from kerasfleet.settings import Settings
from kerasfleet.supervisor.fleet import Berth, Fleet
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.supervisor.replay import ReplayLog
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.supervisor.watchdog import Watchdog


def assemble(
    model: Any,
    backend: Backend,
    settings: Settings,
    cluster: Cluster | None,
    team: Team,
    notices: Notices,
    stack: contextlib.ExitStack,
) -> Routine[tuple[Program, Engine]]:
    """`stack` will end the trainer and free the feed."""
    control = settings.control
    session = backend.devices()
    if not session.start.can_shard and (control.shard or Remedy.SHARD.value in control.remedies):
        raise ArgumentError(
            f"`shard = TRUE` is not possible on the {backend.title} backend.",
            'Leave it out, or call `keras3::use_backend("jax")` before making the model.',
        )
    start = replace(session.start, shard=control.shard)
    fleet = settings.fleet or stack.enter_context(contextlib.closing(Fleet()))
    berth = stack.enter_context(fleet.berth(settings.temporary_folder))
    # Each shape is compiled, which a restart should not repeat.
    if backend.exact_shapes and not control.launcher:
        start = replace(start, cache_folder=berth.cache_folder())
    if cluster is not None and team.size > 1:
        start = backend.secured(start, team.key, cluster.address[0], start.cache_folder)
    session, feed = replace(session, start=start), berth.feed
    if control.launcher:
        recovery = yield from place_far(start, settings, berth, notices)
    else:
        recovery = place(session, settings, berth, notices, cluster, team.size > 1)
    machine = recovery.launcher and recovery.launcher.machine
    watchdog = Watchdog(control.step_timeout, control.startup_timeout)
    supervisor = Supervisor(recovery, watchdog, ReplayLog(feed.release))
    stack.callback(_hand_back, supervisor, berth if settings.fleet else None)
    target = Target(
        several_replicas=len(supervisor.devices) * team.size > 1,
        gpu=supervisor.devices[0].startswith("GPU"),
        deterministic=supervisor.deterministic,
        seeded=settings.seed is not None or settings.in_seeded_map,
        step_reduction=control.step_reduction,
        sync_batch_norm=control.sync_batch_norm,
        in_cluster=team.size > 1,
        flash_attention=Remedy.FLASH_ATTENTION.value in control.remedies,
        other_release=machine.fix if machine and machine.version != machine.own_version else "",
    )
    program = Program(model, backend, target, settings.seed, notices, fleet.exports)
    stack.callback(program.state.clear)
    return program, Engine(program, supervisor, feed, team, settings, notices)


def _hand_back(supervisor: Supervisor, berth: Berth | None) -> None:
    """Ends the trainer, unless it is idle and there is a `berth` to keep it in."""
    supervisor.log.forget_values()
    if berth is None or not supervisor.is_idle:
        supervisor.close()
    elif host := supervisor.release():
        berth.keep(host)
