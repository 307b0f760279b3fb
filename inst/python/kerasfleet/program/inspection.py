"""Runs one batch through the session's model, to see where a value stops being finite.

The model must hold the weights from before the bad step. It is left as it was.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerasfleet.arrays.nesting import leaves
from kerasfleet.arrays.values import Array, is_finite
from kerasfleet.batches.batch import Structure, pack
from kerasfleet.program.layout import overrides
from kerasfleet.program.program import Program
from kerasfleet.system.patching import replaced

_HUGE_WEIGHT = 1e4
_SEARCH_SECONDS = 10  # for finding the rows behind a loss or a gradient


class Place(enum.Enum):
    LAYER = "layer"
    LOSS = "loss"
    GRADIENT = "gradient"
    UPDATE = "update"


@dataclass(frozen=True)
class Finding:
    """The first `place` with a value that is not finite. Whatever cannot be told is None."""

    place: Place | None = None
    layer: str | None = None
    rows: list[int] | None = None  # from 0
    has_exploded: bool = False  # whether the weights had grown huge before


def inspect_step(program: Program, structure: Structure, arrays: Sequence[Array]) -> Finding:
    with _keeping_variables(program), program.backend.on_host():
        try:
            finding = _Inspection(program, structure, arrays).run()
        except Exception:  # A model need not be able to run outside of its step.
            finding = Finding()
    weights = (np.asarray(weight.numpy()) for weight in program.model.trainable_weights)
    has_exploded = any(np.abs(each).max(initial=0) > _HUGE_WEIGHT for each in weights)
    return replace(finding, has_exploded=has_exploded)


def rows_not_finite(arrays: Sequence[Any], count: int) -> list[int] | None:
    """The rows that have NaN or Inf in any of the arrays that have `count` rows."""
    is_bad = np.zeros(count, bool)
    for array in map(np.asarray, arrays):
        if array.shape[:1] == (count,) and not is_finite(array):
            is_bad |= ~np.isfinite(array).reshape(count, -1).all(axis=1)
    return [int(row) for row in np.flatnonzero(is_bad)] or None


@contextlib.contextmanager
def _keeping_variables(program: Program) -> Iterator[None]:
    before = dict(program.state.known)
    try:
        yield
    finally:
        program.state.write({key: (before[key],) for key in program.state.changes()})


class _Inspection:
    def __init__(self, program: Program, structure: Structure, arrays: Sequence[Array]) -> None:
        self._program, self._model = program, program.model
        self._structure, self._arrays = structure, arrays
        self._rows = len(arrays[0])

    def run(self) -> Finding:
        model, dialect, everything = self._model, self._program.dialect, range(self._rows)
        with _keeping_variables(self._program), self._watching_layers() as spoilt:
            x, y, weights = self._batch(everything)
            predictions = model(x, training=True)
            is_custom = overrides(model, dialect, "train_step")
            result = predictions if is_custom else self._loss(x, y, predictions, weights)
        gradients = [] if is_custom or not _are_finite(result) else self._gradients(everything)
        # A layer may give infinities by design, as a mask does. A custom step hides their effect.
        if spoilt and (is_custom or not _are_finite([result, gradients])):
            return spoilt[0]
        if is_custom:
            return Finding()
        if not _are_finite(result):
            return Finding(Place.LOSS, rows=self._search(self._has_bad_loss(predictions)))
        if not _are_finite(gradients):
            rows = self._search(lambda rows: not _are_finite(self._gradients(rows)))
            return Finding(Place.GRADIENT, rows=rows)
        if not self._is_update_bad(everything):
            return Finding()
        return Finding(Place.UPDATE, rows=self._search(self._is_update_bad))

    def _batch(self, rows: range) -> tuple[Any, Any, Any]:
        arrays = (array[rows.start : rows.stop] for array in self._arrays)
        data = pack(self._structure, list(map(self._program.backend.as_tensor, arrays)))
        x, y, weights = self._program.dialect.keras.utils.unpack_x_y_sample_weight(data)
        return x, y, weights

    def _loss(self, x: Any, y: Any, predictions: Any, weights: Any) -> Any:
        return self._model.compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights)

    def _has_bad_loss(self, predictions: Any) -> Callable[[range], bool]:
        def is_bad(rows: range) -> bool:
            x, y, weights = self._batch(rows)
            with _keeping_variables(self._program):
                return not _are_finite(self._loss(x, y, _rows_of(predictions, rows), weights))

        return is_bad

    def _gradients(self, rows: range) -> list[Any]:
        x, y, weights = self._batch(rows)

        def loss() -> Any:
            return self._loss(x, y, self._model(x, training=True), weights)

        with _keeping_variables(self._program):
            return self._program.backend.gradients(loss, self._model.trainable_weights)

    def _is_update_bad(self, rows: range) -> bool:
        """Normalisation updates its statistics as the model runs."""
        model, dialect = self._model, self._program.dialect
        state = [*model.weights, *dialect.optimizer_variables(model.optimizer)]
        before = list(map(_are_finite, state))
        pairs = zip(self._gradients(rows), model.trainable_weights, strict=True)
        with _keeping_variables(self._program):
            model(self._batch(rows)[0], training=True)
            optimizer = dialect.optimizers_in(model.optimizer)[-1]
            optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
            return before != list(map(_are_finite, state))

    def _search(self, is_bad: Callable[[range], bool]) -> list[int] | None:
        """The rows that are bad by themselves, found by halving."""
        deadline, found, parts = time.monotonic() + _SEARCH_SECONDS, [], [range(self._rows)]
        with contextlib.suppress(Exception):  # A model may need batches of one size.
            while parts and time.monotonic() < deadline:
                if len(rows := parts.pop()) == 1:
                    found.append(rows[0])
                    continue
                halves = rows[len(rows) // 2 :], rows[: len(rows) // 2]
                parts += filter(is_bad, halves)
            return None if parts else sorted(found) or None
        return None

    @contextlib.contextmanager
    def _watching_layers(self) -> Iterator[list[Finding]]:
        """Gives a list of the layers whose output is not finite, in the order in which they end."""
        spoilt: list[Finding] = []

        def watched(layer: Any) -> Callable[..., Any]:
            @functools.wraps(original := layer.call)
            def call(*args: Any, **kwargs: Any) -> Any:
                output = original(*args, **kwargs)
                if not spoilt and not _are_finite(output):
                    rows = rows_not_finite(leaves(output), self._rows)
                    spoilt.append(Finding(Place.LAYER, layer.name, rows))
                return output

            return call

        with contextlib.ExitStack() as stack:
            for layer in self._program.dialect.layers(self._model):
                stack.enter_context(replaced(layer, "call", watched(layer)))
            yield spoilt


def _are_finite(values: Any) -> bool:
    """A value that is being traced, as in a recurrent layer's loop, cannot be looked at."""
    for value in leaves(values):
        with contextlib.suppress(Exception):
            if not is_finite(np.asarray(value)):
                return False
    return True


def _rows_of(value: Any, rows: range) -> Any:
    if isinstance(value, dict):
        return {name: _rows_of(part, rows) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_rows_of(part, rows) for part in value)
    return value[rows.start : rows.stop]
