"""What fleet_doctor() asks about a launcher."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kerasfleet.hosts.fleet import Fleet
from kerasfleet.hosts.placement import route_of
from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.r_protocol.settings import Control, decoded_environment


def check_link(
    fleet: Fleet, backend: str, control: Mapping[str, Any], env: Mapping[str, Any]
) -> dict[str, Any]:
    """The far machine and the link's speeds, or the `error`. The `fleet` keeps the link."""

    def measure() -> Routine[dict[str, Any]]:
        with fleet.berth(None) as berth:
            route = route_of(Control(**control), backend, decoded_environment(env))
            launcher = berth.launcher_for(route)
            yield from launcher.connect(Notices())
            speeds = {"up": (yield from launcher.bandwidth(True))}
            speeds["down"] = yield from launcher.bandwidth(False)
            return {
                **vars(launcher.machine),
                "fix": launcher.machine.fix,
                "delay": launcher.delay,
                **speeds,
            }

    routine = measure()
    try:
        while True:
            next(routine)  # Each of its waits has a deadline, and the doctor's has one too.
    except StopIteration as end:
        return dict(end.value)
    except FleetError as error:
        return {"error": error.describe()}
