"""What a fit's steps compute, in a form that holds no code and none of the user's data. No I/O.

`resuming/probing.py` makes these records. Two that were made by the same libraries are compared
exactly, by the digests of their traces. Any others are compared within rounding, by what each step
has done to made-up weights.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LEAST_TOLERANCE = 1e-3
_TIMES_THE_BLUR = 30
LEAST_SIZE = 1e-3  # A smaller change of a variable is mostly rounding.

Effect = tuple[float, float]
"""Of the change of one variable: a weighted mean of its values, and their root mean square."""


@dataclass(frozen=True)
class Probe:
    """`effects` is None for a step that was not run, and `digest` for a trace that has none.

    `blur` is the largest part by which an effect has moved when the step was run again with other
    rounding and other noise.
    """

    digest: str | None
    effects: dict[str, Effect] | None = None
    blur: float = 0.0


@dataclass(frozen=True)
class Computation:
    """`batch` is the made-up batch's signature. `r_code` is a digest of the model's R functions."""

    libraries: str
    batch: str
    probes: dict[str, Probe]  # by what a message calls each, such as "training step"
    r_code: str

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Computation:
        probes = {name: Probe(**probe) for name, probe in fields["probes"].items()}
        return cls(**{**fields, "probes": probes})

    @property
    def versions(self) -> str:
        """The `libraries` without their last part, which is the kind of the learning rate."""
        return self.libraries.rpartition(", ")[0]

    @property
    def was_run(self) -> bool:
        return all(probe.effects is not None for probe in self.probes.values())


def differences(stored: Computation, ours: Computation) -> list[str]:
    """A sentence for the first probe that differs. Validation may be added or left out."""
    for name in (name for name in stored.probes if name in ours.probes):
        before, now = stored.probes[name], ours.probes[name]
        if stored.libraries == ours.libraries and before.digest and now.digest:
            differs = before.digest != now.digest
        elif before.effects is not None and now.effects is not None:
            tolerance = max(_LEAST_TOLERANCE, _TIMES_THE_BLUR * max(before.blur, now.blur))
            differs = _distance(before.effects, now.effects) > tolerance
        else:
            differs = stored.r_code != ours.r_code
        if differs:
            text = (
                f"Its {name} computes something else. The code of a layer, a loss, a metric or "
                "another part of the model has changed, or a value that such code uses."
            )
            if stored.versions != ours.versions:
                text += f" The change may be a library's: that fit ran on {stored.versions}."
            return [text]
    return []


def _distance(before: Mapping[str, Effect], now: Mapping[str, Effect]) -> float:
    """A backend may leave out a variable that it knows not to change."""
    pairs = ((before.get(key, (0, 0)), now.get(key, (0, 0))) for key in {*before, *now})
    parts = (
        max(abs(a[0] - b[0]), abs(a[1] - b[1])) / (max(a[1], b[1]) + LEAST_SIZE) for a, b in pairs
    )
    return max(filter(math.isfinite, parts), default=0)
