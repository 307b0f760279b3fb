"""Keeps a cluster from opening its ports, unless the user trusts the network."""

from __future__ import annotations

from kerasfleet.cluster.membership import Cluster
from kerasfleet.cluster.team import OPT_OUT_HINT
from kerasfleet.program.backend import Backend
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.settings import Settings

_VARIABLE = "KERASFLEET_TRUSTED_NETWORK"


def insist_on_trust(cluster: Cluster, backend: Backend, settings: Settings) -> None:
    """Call before anything listens."""
    is_trusted = settings.control.trusted_network
    if is_trusted is None:
        is_trusted = settings.env.get(_VARIABLE, "").strip().lower() in ("true", "1")
    if is_trusted:
        return
    where = "other machines can reach"
    if cluster.is_on_one_machine:
        where += ", even if all workers are on this one"
        where = "this machine's other users can reach" if backend.can_keep_to_loopback else where
    raise ArgumentError(
        f"This cluster needs a trusted network. Its trainers on {backend.title} would listen at "
        f"ports that {where}. Whoever reaches one can "
        f"{backend.open_port_risk}.",
        "If only people whom you trust can reach or use these machines, use "
        f"`fleet_control(trusted_network = TRUE)`, or set `{_VARIABLE}=true`.",
        *(
            ["For several devices of one machine, give `devices` to a single session."]
            * cluster.is_on_one_machine
        ),
        OPT_OUT_HINT,
    )
