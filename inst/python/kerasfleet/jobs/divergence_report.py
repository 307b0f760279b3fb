"""Says where a fit has diverged, and what is likely to help."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasfleet.batches.batch import Structure, pack
from kerasfleet.batches.checks import values_of
from kerasfleet.engine.divergences import MOST_IN_A_ROW
from kerasfleet.errors import DivergenceError
from kerasfleet.program.inspection import Finding, Place, rows_not_finite
from kerasfleet.values import Array

_LARGE_VALUE = 1000  # Data with larger values has hardly been scaled.
_ROWS_SHOWN = 8
_RATE = (
    "Lower the learning rate, or give the optimizer a `clipnorm`. find_learning_rate() suggests a "
    "rate."
)
_SKIP = 'To leave out such batches, use `fleet_control(on_nan = "skip")`.'


@dataclass(frozen=True)
class DivergenceReport:
    """`epoch` and `step` count from 1, over the whole fit. A cluster's report has no `arrays`."""

    epoch: int
    step: int
    structure: Structure
    arrays: tuple[Array, ...]
    finding: Finding = field(default_factory=Finding)

    @property
    def rows(self) -> list[int] | None:
        """From 1. Rows of the data itself come first, since a layer may spread their values."""
        rows = self._bad_data() or self.finding.rows
        return rows and [row + 1 for row in rows]

    def for_r(self) -> dict[str, Any]:
        batch = pack(self.structure, list(map(_for_r, self.arrays))) if self.arrays else None
        fields = {"epoch": self.epoch, "step": self.step, "batch": batch}
        return fields | {"rows": self.rows, "layer": self.finding.layer}

    def error(self, has_skipped: bool, has_checkpoint: bool) -> DivergenceError:
        text = f"The weights stopped being finite at step {self.step}, in epoch {self.epoch}."
        if has_skipped:
            text += f" That made {MOST_IN_A_ROW} such steps in a row."
        kept = "The model is as it was before that step"
        kept += ", and so is its checkpoint." if has_checkpoint else "."
        if self.finding.has_exploded:
            kept += " Its weights had grown huge by then, so it is best to build it anew"
            kept += ', and to give `fleet_control(resume = "never")`.' if has_checkpoint else "."
        elif has_checkpoint:
            kept += " Run again, the script goes on from there."
        if self.arrays:
            kept += " `fit_report()$divergence` has the batch."
        fixes = [fix for fix in self._fixes() if not (has_skipped and fix == _SKIP)]
        return DivergenceError(" ".join([text, *self._causes()]), *fixes, kept)

    def _bad_data(self) -> list[int] | None:
        return rows_not_finite(self.arrays, len(self.arrays[0])) if self.arrays else None

    def _causes(self) -> list[str]:
        causes, finding, in_data = [], self.finding, self._bad_data()
        where = f" in {self._name_rows()}" if self.rows else ""
        if in_data:
            causes, where = [f"Its batch has NaN or Inf{where}."], ""
        if finding.place is Place.LAYER:
            causes.append(
                f"`{finding.layer}` is the first layer whose output is not finite{where}."
            )
        elif finding.place is Place.LOSS:
            causes.append(f"The predictions are finite, but the loss is not{where}.")
        elif finding.place is Place.GRADIENT:
            causes.append(f"The loss is finite, but its gradient is not{where}.")
        elif finding.place is Place.UPDATE:
            causes.append("The loss and its gradient are finite, but the update is not.")
        return causes

    def _name_rows(self) -> str:
        rows, count = self.rows or [], len(self.arrays[0])
        if len(rows) == count > 1:
            return f"all {count} rows"
        more = f" and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else ""
        return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_ROWS_SHOWN]))}{more}"

    def _fixes(self) -> list[str]:
        if self._bad_data():
            return ["Remove or impute those values.", _SKIP]
        place = self.finding.place
        numbers = [values_of(array) for array in self.arrays if array.dtype.kind in "fV"]
        largest = max((float(np.abs(array).max(initial=0)) for array in numbers), default=0)
        scale = [f"The batch has values up to {largest:.3g}, so scale the data."]
        scale = scale * (largest > _LARGE_VALUE)
        if self.finding.has_exploded or place in (None, Place.UPDATE):
            return [_RATE, *scale]
        assert place is not None
        code = {Place.LAYER: "that layer", Place.LOSS: "the loss"}.get(place, "the model or loss")
        look = (
            f"Look in {code} for a log, a root or a division that can meet 0 or less, or for an "
            "exponential that can overflow."
        )
        return [look, *scale, _SKIP]


def _for_r(array: Array) -> Any:
    if array.dtype == object:
        return np.char.decode(array.astype(bytes), errors="replace")
    return values_of(array)
