"""What every part of a job is given."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

from kerasfleet.cluster.peers import Peers
from kerasfleet.cluster.team import Team
from kerasfleet.engine.driver import Driver
from kerasfleet.engine.mirror import Mirror
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.settings import Settings


@dataclass(frozen=True)
class RunContext:
    """While a checkpoint is written inside `writing`, no signal ends the process."""

    program: Program
    driver: Driver
    mirror: Mirror
    peers: Peers
    team: Team
    settings: Settings
    notices: Notices
    writing: AbstractContextManager[object]
