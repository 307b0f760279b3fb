"""What every part of a job is given."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

from kerasfleet.cluster.team import Team
from kerasfleet.engine.engine import Engine
from kerasfleet.notices import Notices
from kerasfleet.program.program import Program
from kerasfleet.settings import Settings


@dataclass(frozen=True)
class RunContext:
    """While a checkpoint is written inside `writing`, no signal ends the process."""

    program: Program
    engine: Engine
    team: Team
    settings: Settings
    notices: Notices
    writing: AbstractContextManager[object]
