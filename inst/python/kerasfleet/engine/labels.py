"""Recognises labels that count from 1, as R's do, in the batches on which a trainer failed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kerasfleet.feed.store import Feed
from kerasfleet.program.backend import Traced
from kerasfleet.protocol import RunStep
from kerasfleet.supervisor.diagnosis import Diagnosis, Fault


def with_advice_on_labels(
    diagnosis: Diagnosis, runs: Iterable[RunStep], steps: Sequence[Traced], feed: Feed
) -> Diagnosis:
    lowest, highest = [], set()
    for run in runs if diagnosis.fault is Fault.ERROR else ():
        traced = steps[run.step]
        for index in traced.signature.targets:
            labels = feed.view(run.ticket, index)
            if labels.dtype.kind in "fiu" and labels.max() in traced.classes:
                lowest.append(labels.min())
                highest.add(int(labels.max()))
    if not highest or min(lowest) < 1:
        return diagnosis
    count = min(highest)
    advice = (
        f"The labels seem to count from 1: they reach {count}, but Keras numbers {count} "
        f"classes from 0 to {count - 1}. Subtract 1, as in `as.integer(y) - 1L`."
    )
    return replace(diagnosis, advice=advice)
