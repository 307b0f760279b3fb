"""Puts together the program and the engine of one run."""

from __future__ import annotations

import contextlib
from typing import Any

from kerasfleet.cluster.membership import Cluster
from kerasfleet.cluster.team import Team
from kerasfleet.engine.engine import Engine
from kerasfleet.engine.placement import place
from kerasfleet.errors import ArgumentError
from kerasfleet.feed.store import Feed
from kerasfleet.notices import Notices
from kerasfleet.program.backend import Backend, Target
from kerasfleet.program.program import Program
from kerasfleet.settings import Settings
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
) -> tuple[Program, Engine]:
    """`stack` will end the trainer and free the feed."""
    control = settings.control
    if control.shard and not backend.can_shard:
        raise ArgumentError(
            f"`shard = TRUE` is not possible on the {backend.title} backend.",
            "Leave it out: each device then holds all the weights.",
        )
    feed = stack.enter_context(contextlib.closing(Feed()))
    recovery = place(backend.devices(), settings, feed.fds, notices, cluster, team.size > 1)
    watchdog = Watchdog(control.step_timeout, control.startup_timeout)
    supervisor = Supervisor(recovery, watchdog, ReplayLog(feed.release))
    stack.callback(supervisor.close)
    target = Target(
        several_replicas=len(supervisor.devices) * team.size > 1,
        gpu=supervisor.devices[0].startswith("GPU"),
        deterministic=supervisor.deterministic,
        seeded=settings.seed is not None,
        step_reduction=control.step_reduction,
        sync_batch_norm=control.sync_batch_norm,
    )
    program = Program(model, backend, target, settings.seed, notices)
    return program, Engine(program, supervisor, feed, team, settings, notices)
