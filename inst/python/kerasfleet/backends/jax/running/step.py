"""One step of a model, run on all the devices over bundles of batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.backends.jax.running.compiled import CompiledSteps
from kerasfleet.backends.jax.running.program import ShardedProgram
from kerasfleet.backends.jax.running.resident import Resident
from kerasfleet.backends.jax.running.staging import Staged, Staging
from kerasfleet.backends.jax.running.state import DeviceState
from kerasfleet.feed.runs import RunQueue
from kerasfleet.wire.protocol import Predictions, RunStep


@dataclass(frozen=True)
class _Dispatched:
    """For each call of a run: its number of batches, and its outputs.

    `ends` has a sign of each call's end. If it `counts_good` batches, that is their number.
    """

    calls: list[tuple[int, list[Any]]]
    ends: list[Any]
    is_stacked: bool
    counts_good: bool

    def is_over(self) -> bool:
        return bool(self.ends[-1].is_ready())

    def wait(self) -> None:
        self.ends[-1].block_until_ready()

    def outputs(self) -> tuple[Array, ...]:
        """Every worker has the whole logs, so the first one gives them, and the others zeros."""
        values = map(np.array, self.calls[-1][1])
        return tuple(np.zeros_like(v) if jax.process_index() else v for v in values)

    def good_batches(self) -> int | None:
        before = 0
        for (batches, _), end in zip(
            self.calls, self.ends if self.counts_good else (), strict=False
        ):
            if (good := int(np.asarray(end))) < batches:
                return before + good
            before += batches
        return None

    def predictions(self) -> Predictions:
        def rows(output: Any, batches: int) -> Array:
            array = np.asarray(output)
            return array[:batches].reshape(-1, *array.shape[2:]) if self.is_stacked else array

        parts = ([rows(output, n) for output in outputs] for n, outputs in self.calls)
        return tuple(map(list, zip(*parts, strict=True)))


class ShardedStep:
    def __init__(
        self,
        program: ShardedProgram,
        queue: RunQueue,
        state: DeviceState,
        resident: Resident,
        compiled: CompiledSteps,
    ) -> None:
        self._program, self._queue, self._state, self._compiled = program, queue, state, compiled
        self._staging = Staging(queue, resident, program.batch, program.capacity)
        state.declare(program.placements)

    def start(self, run: RunStep) -> _Dispatched:
        calls, ends = [], []
        for staged in self._staging.stage_next():
            end, *outputs = self._dispatch(staged)
            calls.append((staged.batches, outputs))
            ends.append(end)
        return _Dispatched(calls, ends, self._program.capacity > 1, bool(self._program.watched))

    def skip(self) -> None:
        self._queue.get()

    def _dispatch(self, staged: Staged) -> list[Any]:
        program = self._program
        state = self._state.get(program.written), self._state.get(program.constant)
        arguments = *state, np.int32(staged.batches), staged.arrays
        written, outputs = self._compiled.get(
            (program, staged.form),
            lambda: program.jitted(staged.form).lower(*arguments),
        )(*arguments)
        self._state.replace(program.written, written)
        end, *outputs = outputs
        if program.watched:
            end = program.count_good(written, end, np.int32(staged.batches))
        return [end, *outputs]
