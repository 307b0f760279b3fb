"""What the workers of a cluster must have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kerasfleet.cluster.team import OPT_OUT_HINT
from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.r_protocol.settings import Settings
from kerasfleet.sources.stream import Stream


def settings_facts(
    settings: Settings, streams: Sequence[Stream], devices: Sequence[str]
) -> dict[str, str]:
    facts = {
        "the call": f"one for {streams[0].name}",
        "`epochs`": settings.epochs,
        "`initial_epoch`": settings.initial_epoch + 1,
        "`seed`": settings.seed,
        "`validation_freq`": settings.validation_freq,
        "`shuffle`": settings.data.shuffle,
        "`class_weight`": settings.data.class_weight,
        "`step_reduction`": settings.control.step_reduction,
        "`sync_batch_norm`": settings.control.sync_batch_norm,
        "`on_nan`": settings.control.on_nan,
        "`shard`": settings.control.shard,
        "`remedies`": sorted(settings.control.remedies),
        "`devices`": f"{len(devices)} {devices[0][:3]}(s)",
    }
    for stream in streams:
        source, name = stream.source, f"the {stream.name} data"
        facts[name] = source.describe()
        facts[f"the number of steps on {name}"] = stream.steps if stream.steps_given else None
    return {name: "NULL" if value is None else str(value) for name, value in facts.items()}


def insist_on_same(facts: Sequence[Mapping[str, str]], error: type[FleetError], what: str) -> None:
    """`facts` has each worker's."""
    for rank, theirs in enumerate(facts):
        for name in {**facts[0], **theirs}:
            first, other = facts[0].get(name, "absent"), theirs.get(name, "absent")
            if first != other:
                raise error(
                    f"The workers have different {what}: {name} is {first} on worker 1, "
                    f"but {other} on worker {rank + 1}.",
                    OPT_OUT_HINT,
                )
