"""Puts together all that the job of one run is given."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from kerasfleet.cluster.membership import Cluster
from kerasfleet.cluster.peers import peers_for
from kerasfleet.cluster.team import Team
from kerasfleet.engine.context import RunContext
from kerasfleet.engine.driver import Driver
from kerasfleet.engine.mirror import Mirror
from kerasfleet.hosts.fleet import Fleet
from kerasfleet.hosts.placement import place
from kerasfleet.program.backend import Backend, Target
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.r_protocol.settings import Settings
from kerasfleet.supervisor.remedies import Remedy
from kerasfleet.supervisor.supervisor import Supervisor
from kerasfleet.supervisor.watchdog import Watchdog


def assemble(
    model: Any,
    backend: Backend,
    settings: Settings,
    cluster: Cluster | None,
    team: Team,
    notices: Notices,
    writing: AbstractContextManager[object],
    stack: contextlib.ExitStack,
) -> Routine[RunContext]:
    """`stack` will end the trainer and free the feed."""
    control = settings.control
    fleet = settings.fleet or stack.enter_context(contextlib.closing(Fleet()))
    berth = stack.enter_context(fleet.berth(settings.temporary_folder))
    placement = yield from place(backend, settings, berth, notices, cluster, team)
    supervisor = Supervisor(placement, Watchdog(control.step_timeout, control.startup_timeout))
    stack.callback(supervisor.close, may_keep=settings.fleet is not None)
    stack.callback(supervisor.log.forget_values)
    target = Target(
        several_replicas=len(supervisor.devices) * team.size > 1,
        gpu=supervisor.devices[0].startswith("GPU"),
        deterministic=supervisor.deterministic,
        seeded=settings.seed is not None or settings.in_seeded_map,
        step_reduction=control.step_reduction,
        sync_batch_norm=control.sync_batch_norm,
        in_cluster=team.size > 1,
        flash_attention=Remedy.FLASH_ATTENTION.value in control.remedies,
        stops_at_nan=control.on_nan != "continue",
        other_release=placement.host.other_release,
        ask_machine=placement.host.ask_machine,
    )
    program = Program(model, backend, target, settings.seed, notices, fleet.exports)
    stack.callback(program.state.clear)
    driver = Driver(supervisor, team, program.state.roles, settings, notices)
    peers = peers_for(team, program, driver.wait_until, notices)
    mirror = Mirror(program, driver, peers, notices)
    return RunContext(program, driver, mirror, peers, team, settings, notices, writing)
