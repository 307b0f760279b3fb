"""Says where a fit has diverged, and what is likely to help."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasfleet.arrays.nesting import leaves
from kerasfleet.arrays.values import Array, is_finite
from kerasfleet.batches.batch import Structure, pack
from kerasfleet.batches.checks import values_of
from kerasfleet.engine.divergences import MOST_IN_A_ROW
from kerasfleet.program.inspection import Finding, Place, rows_not_finite
from kerasfleet.r_protocol.errors import DivergenceError

_LARGE_VALUE = 1000  # Data with larger values has hardly been scaled.
_ROWS_SHOWN = 8
_RATE = (
    "Lower the learning rate, or give the optimizer a `clipnorm`. find_learning_rate() suggests a "
    "rate."
)
_SKIP = 'To leave out such batches, use `fleet_control(on_nan = "skip")`.'

Largest = tuple[int, tuple[int, ...], float]
"""A large value: the index of its array, its place in that array, and its size."""


def largest_in(arrays: Sequence[Array]) -> Largest | None:
    """The largest value, if that is large."""
    found = None
    for i, array in enumerate(arrays):
        if isinstance(array, np.ndarray) and array.dtype.kind in "fV" and array.size:
            values = values_of(array)
            extreme = max(values.max(), values.min(), key=abs)
            if abs(extreme) > (found[2] if found else _LARGE_VALUE):
                place = np.unravel_index((values == extreme).argmax(), values.shape)
                found = i, tuple(map(int, place)), float(abs(extreme))
    return found


@dataclass(frozen=True)
class DivergenceReport:
    """`epoch` and `step` count from 1, over the whole fit. `arrays` are as in `BadStep`.

    If the data is arrays, `in_data` has the number there, from 0, of each row of the batch.
    """

    epoch: int
    step: int
    structure: Structure
    arrays: tuple[Array, ...]
    in_data: Array | None = None
    has_used_up_scale: bool = False  # whether that is the cause, while all the state is finite
    largest_in_data: Largest | None = None
    finding: Finding = field(default_factory=Finding)

    @property
    def rows(self) -> list[int] | None:
        """From 1. Rows of the data itself come first, since a layer may spread their values."""
        rows = self._bad_data() or self.finding.rows
        return rows and [row + 1 for row in rows]

    @property
    def data_rows(self) -> list[int] | None:
        """The same `rows`, as the user's arrays number them."""
        if self.in_data is None or not self.rows:
            return None
        return sorted(int(self.in_data[row - 1]) + 1 for row in self.rows)

    def for_r(self) -> dict[str, Any]:
        batch = pack(self.structure, list(map(_for_r, self.arrays))) if self.arrays else None
        fields = {"epoch": self.epoch, "step": self.step, "batch": batch}
        return fields | {
            "rows": self.rows,
            "data_rows": self.data_rows,
            "layer": self.finding.layer,
        }

    def error(self, has_skipped: bool, has_checkpoint: bool) -> DivergenceError:
        when = f"at step {self.step}, in epoch {self.epoch}"
        text = f"The weights or the optimizer's state stopped being finite {when}."
        if self.has_used_up_scale:
            text = (
                f"The training stopped {when}. Loss scaling has left out step after step, since "
                "their gradients were not finite, and a smaller scale cannot help."
            )
        elif has_skipped:
            text += f" That made {MOST_IN_A_ROW} such steps in a row."
        kept = "The model is as it was before that step"
        kept += ", and so is its checkpoint." if has_checkpoint else "."
        if self.finding.has_exploded:
            kept += " Its weights had grown huge by then, so it is best to build it anew"
            kept += ', and to give `fleet_control(resume = "never")`.' if has_checkpoint else "."
        elif has_checkpoint and not self.has_used_up_scale:
            kept += " Run again, the script goes on from there."
        if self.arrays:
            kept += " `fit_report()$divergence` has the batch."
        may_skip = not (has_skipped or self.has_used_up_scale)
        fixes = [fix for fix in self._fixes() if fix != _SKIP or may_skip]
        return DivergenceError(" ".join([text, *self._causes()]), *fixes, kept)

    def _bad_data(self) -> list[int] | None:
        return rows_not_finite(self.arrays, len(self.arrays[0])) if self.arrays else None

    def _causes(self) -> list[str]:
        causes, finding, in_data = [], self.finding, self._bad_data()
        where = f" in {self._name_rows()} of {self._name_parts()}" if self.rows else ""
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
            causes.append(f"The loss and its gradient are finite, but the update is not{where}.")
        return causes

    def _name_rows(self) -> str:
        rows, count = self.data_rows or self.rows or [], len(self.arrays[0])
        if len(rows) == count > 1 and self.in_data is None:
            return f"all {count} rows"
        more = f" and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else ""
        return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_ROWS_SHOWN]))}{more}"

    def _part_of(self, index: int) -> str:
        """The argument that an array of the batch is in."""
        parts = self.structure if isinstance(self.structure, list) else [self.structure]
        names = zip(("x", "y", "sample_weight"), parts, strict=False)
        return next((name for name, part in names if index in leaves(part)), "x")

    def _name_parts(self) -> str:
        """Where the cause lies. A layer sees only `x`, and finite predictions leave only `y`."""
        parts = [self._part_of(i) for i, array in enumerate(self.arrays) if not is_finite(array)]
        if not parts and self.finding.place in (Place.LAYER, Place.LOSS):
            has_targets = isinstance(self.structure, list) and len(self.structure) > 1
            parts = ["y" if self.finding.place is Place.LOSS and has_targets else "x"]
        elif not parts and (largest := largest_in(self.arrays)):
            parts = [self._part_of(largest[0])]
        named = " and ".join(f"`{part}`" for part in dict.fromkeys(parts)) or "the data"
        return named if self.in_data is not None else f"the batch's {named.removeprefix('the ')}"

    def _advice_on_scale(self) -> list[str]:
        """A huge value may also have spoilt the weights some steps before they overflowed."""
        in_batch = largest_in(self.arrays)
        if (largest := in_batch or self.largest_in_data) is None:
            return []
        index, (row, *others), size = largest
        row = int(self.in_data[row]) if in_batch and self.in_data is not None else row
        place = f"{self._part_of(index)}[{', '.join(str(i + 1) for i in (row, *others))}]"
        limit = " The largest float16 is 65504." * self.has_used_up_scale
        subject = "The batch" if in_batch else "The data"
        return [f"{subject} has values up to {size:.3g}, at `{place}`, so scale the data.{limit}"]

    def _fixes(self) -> list[str]:
        if self._bad_data():
            return ["Remove or impute those values.", _SKIP]
        place = self.finding.place
        scale = self._advice_on_scale()
        if scale and self.has_used_up_scale:
            return scale
        if self.finding.has_exploded or place in (None, Place.UPDATE):
            is_of_some_rows = self.rows and len(self.rows) < len(self.arrays[0])
            is_of_batch = is_of_some_rows and largest_in(self.arrays)
            return [*scale, _SKIP] if is_of_batch else [*scale, _RATE]
        assert place is not None
        code = {Place.LAYER: "that layer", Place.LOSS: "the loss"}.get(place, "the model or loss")
        look = (
            f"Look in {code} for a log, a root or a division that can meet 0 or less, or for an "
            "exponential that can overflow."
        )
        if place is not Place.LAYER:
            look += " A sparse cross-entropy needs labels from 0 to one less than its classes."
        return [*scale, look, _SKIP]


def _for_r(array: Array) -> Any:
    if array.dtype == object:
        return np.char.decode(array.astype(bytes), errors="replace")
    return values_of(array)
