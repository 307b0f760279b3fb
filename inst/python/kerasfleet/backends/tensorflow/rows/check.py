"""Tests the claims of a step that could not be proven, on a few rows of an early batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.rows.joins import MEAN, SAME, Rows
from kerasfleet.backends.tensorflow.rows.simulation import Captured, NoisyError, simulate
from kerasfleet.backends.tensorflow.rows.splitting import Claim
from kerasfleet.errors import ModelError
from kerasfleet.program.blame import FIXED_ROWS_HINT
from kerasfleet.values import Array

_ROWS = 5  # Odd, since an even split hides a mean that is weighted wrongly.
_SECONDS = 120
_LONGEST_GRADIENT = 4096  # Only so many values of each are compared.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str


def needs_check(claims: Sequence[Claim]) -> bool:
    return any(claim.decisive and not claim.proven for claim in claims)


class Check:
    """`graph` is the step's, with its `captures`, and `values` has those of its variables."""

    def __init__(
        self,
        graph: Any,
        captures: Sequence[Captured],
        values: Mapping[str, Array],
        claims: Sequence[Claim],
        sums: bool,
    ) -> None:
        self._graph, self._captures, self._values = graph, captures, values
        self._sums = sums
        forward = [t for claim in claims if not claim.is_gradient for t in claim.tensors]
        # A proven gradient follows from the forward pass, unless code there has its own gradient.
        has_own_gradient = any(op.type == "IdentityN" for op in queries.ancestors(forward))
        self._claims = [c for c in claims if not c.proven or (c.is_gradient and has_own_gradient)]
        types = {t.dtype for op in graph.get_operations() for t in op.outputs}
        is_half = types & {tf.float16, tf.bfloat16}
        self._tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE

    def run(self, batch: Sequence[Array]) -> Finding | None:
        """Raises a ModelError if the step takes the batch, but not a part of it."""
        chosen = np.linspace(0, len(batch[0]) - 1, _ROWS).round().astype(int)
        decisive = [claim for claim in self._claims if claim.decisive]
        try:
            try:
                return self._find(decisive, [array[chosen] for array in batch])
            except tf.errors.InvalidArgumentError:
                self._simulate(decisive, batch, split=False)  # It may need so many rows.
        except (NoisyError, tf.errors.InvalidArgumentError):
            return None  # The trainer will say what is wrong with the batch.
        except tf.errors.OpError as error:
            text = "Could not check that the replicas' step agrees with one device's"
            return Finding("rows", f"{text} ({type(error).__name__}).")
        try:
            return self._find(decisive, batch)
        except tf.errors.InvalidArgumentError:
            raise ModelError(
                f"The model takes a batch of {len(batch[0])} rows, but not a replica's part of it.",
                FIXED_ROWS_HINT,
            ) from None

    def _find(self, decisive: Sequence[Claim], batch: Sequence[Array]) -> Finding | None:
        if (broken := self._first_broken(decisive, batch)) is None:
            return None
        earlier = self._claims[: next(i for i, c in enumerate(self._claims) if c is broken)]
        clues = [claim for claim in earlier if not claim.decisive]
        return self._finding((clues and self._first_broken(clues, batch)) or broken)

    def _simulate(self, claims: Sequence[Claim], batch: Sequence[Array], split: bool) -> Any:
        tensors = [tensor for claim in claims for tensor in claim.tensors]
        inputs = self._graph, self._captures, self._values, batch
        return simulate(*inputs, tensors, _summary, split, _SECONDS)

    def _first_broken(self, claims: Sequence[Claim], batch: Sequence[Array]) -> Claim | None:
        results = zip(*self._simulate(claims, batch, split=True), strict=True)
        rows = len(batch[0])
        share = (rows + 1) // 2 / rows
        for claim in claims:
            triples = [next(results) for _ in claim.tensors]
            if not self._holds(claim, triples, share):
                return claim
        return None

    def _holds(self, claim: Claim, triples: Sequence[Sequence[Array]], share: float) -> bool:
        """Each of `triples` is a tensor's value unsplit, on the first replica and on the second."""
        if triples[0][0].dtype == object:
            return True
        # A gradient that should be zero is all rounding, so the others set a floor.
        floor = 0.1 * _norm([_norm(whole) for whole, _, _ in triples])
        for whole, first, second in triples:
            try:
                if isinstance(claim.join, Rows):
                    joined = np.concatenate([first, second], claim.join.axis)
                elif claim.join in (SAME, MEAN):
                    joined = share * first + (1 - share) * second
                else:
                    joined = first + second
            except ValueError:
                return False
            if joined.shape != whole.shape:
                return False
            finite = np.isfinite(whole)
            scale = max(floor, *map(_norm, (whole, first, second)))
            if not np.linalg.norm(joined[finite] - whole[finite]) <= self._tolerance * scale + 1e-6:
                return False
        return True

    def _finding(self, claim: Claim) -> Finding:
        start = f"{claim.part} is not the same on several replicas as on one device"
        if not claim.about_reduction:
            return Finding(
                "rows",
                f"{start}: it mixes the rows of a batch, and each replica has only its own. Use "
                "`devices = 1`, or move that part into the compiled loss, which gets the whole "
                "batch.",
            )
        taken, other = ("sum", "mean") if self._sums else ("mean", "sum")
        return Finding(
            "reduction",
            f"{start}: it is taken to be a {taken} over the rows of a batch, and is not. If it is "
            f'a {other}, say so with `fleet_control(step_reduction = "{other}")`. Otherwise move '
            "it into a compiled loss or metric, which gets the whole batch, or use `devices = 1`.",
        )


def _norm(values: Any) -> float:
    values = np.asarray(values)
    return float(np.linalg.norm(values[np.isfinite(values)]))


def _summary(value: Any) -> Any:
    """What is compared of a tensor: no large gradient is brought out whole."""
    if isinstance(value, tf.IndexedSlices):
        value = tf.math.unsorted_segment_sum(value.values, value.indices % 64, 64)
    if (size := value.shape.num_elements() or 0) > _LONGEST_GRADIENT:
        value = tf.reshape(value, [-1])[:: size // _LONGEST_GRADIENT | 1]
    return value if value.dtype == tf.string else tf.cast(value, tf.float64)
