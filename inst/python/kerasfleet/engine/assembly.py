"""Puts together the program and the engine of one run."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import replace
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
) -> tuple[Program, Engine]:
    """`stack` will end the trainer and free the feed."""
    control = settings.control
    session = backend.devices()
    if not session.start.can_shard and (control.shard or Remedy.SHARD.value in control.remedies):
        raise ArgumentError(
            f"`shard = TRUE` is not possible on the {backend.title} backend.",
            'Leave it out, or call `keras3::use_backend("jax")` before making the model.',
        )
    start = replace(session.start, shard=control.shard)
    if backend.exact_shapes:  # Each shape is compiled, which a restart should not repeat.
        with contextlib.suppress(OSError):
            folder = tempfile.TemporaryDirectory(prefix="compiled", dir=settings.temporary_folder)
            start = replace(start, cache_folder=stack.enter_context(folder))
    session = replace(session, start=start)
    feed = stack.enter_context(contextlib.closing(Feed()))
    recovery = place(session, settings, feed.fds, notices, cluster, team.size > 1)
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
