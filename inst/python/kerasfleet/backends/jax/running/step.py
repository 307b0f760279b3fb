"""One exported step, compiled for all the devices and run over bundles of batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from kerasfleet import bundles
from kerasfleet.backends.jax.running.compiled import CompiledSteps
from kerasfleet.backends.jax.running.resident import Resident
from kerasfleet.backends.jax.running.staging import Form, Staged, Staging
from kerasfleet.backends.jax.running.state import DeviceState, along
from kerasfleet.feed.runs import RunQueue
from kerasfleet.protocol import Kind, Predictions, RunStep, Step, Variable
from kerasfleet.values import Array

# A step on small batches runs in a compiled loop, unless its variables have more values than this.
# A single batch takes the loop too, so that results never depend on how batches were bundled.
_SMALL_STATE = 1 << 21


def _size(specs: Sequence[Any]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)


def _is_slow_in_a_loop(exported: Any) -> bool:
    """On a CPU, XLA takes ten times as long for a convolution that is inside a loop."""
    return "cpu" in exported.platforms and "stablehlo.convolution" in exported.mlir_module()


@dataclass(frozen=True)
class _Dispatched:
    """For each call of a run: its number of batches, and its outputs. `end` is the last's sign."""

    calls: list[tuple[int, list[Any]]]
    end: Any
    is_stacked: bool

    def is_over(self) -> bool:
        return bool(self.end.is_ready())

    def wait(self) -> None:
        self.end.block_until_ready()

    def outputs(self) -> tuple[Array, ...]:
        """Every worker has the whole logs, so the first one gives them, and the others zeros."""
        values = map(np.array, self.calls[-1][1])
        return tuple(np.zeros_like(v) if jax.process_index() else v for v in values)

    def predictions(self) -> Predictions:
        def rows(output: Any, batches: int) -> Array:
            array = np.asarray(output)
            return array[:batches].reshape(-1, *array.shape[2:]) if self.is_stacked else array

        parts = ([rows(output, n) for output in outputs] for n, outputs in self.calls)
        return tuple(map(list, zip(*parts, strict=True)))


class ShardedStep:
    def __init__(
        self,
        step: Step,
        queue: RunQueue,
        state: DeviceState,
        resident: Resident,
        compiled: CompiledSteps,
    ) -> None:
        self._queue, self._mesh, self._state, self._compiled = queue, state.mesh, state, compiled
        self._number, self._deterministic = step.number, step.deterministic
        self._exported = export.deserialize(bytearray(step.code))
        self._predicts = step.kind is Kind.PREDICT
        variables = [captured for captured in step.captures if isinstance(captured, Variable)]
        self._placements = {variable.key: state.declare(variable) for variable in variables}
        self._written = [key for key in self._placements if key in step.writes]
        self._constant = [key for key in self._placements if key not in step.writes]
        inputs, self._output_specs = self._exported.in_avals, self._exported.out_avals
        self._output_specs = self._output_specs[len(self._written) :]
        batch = inputs[len(variables) :]
        loops = _size(inputs) <= _SMALL_STATE and not _is_slow_in_a_loop(self._exported)
        self._capacity = bundles.capacity(_size([*batch, *self._output_specs])) if loops else 1
        self._staging = Staging(queue, resident, batch, self._capacity)

    def start(self, run: RunStep) -> _Dispatched:
        calls = []
        for staged in self._staging.stage_next():
            end, *outputs = self._dispatch(staged)
            calls.append((staged.batches, outputs))
        return _Dispatched(calls, end, self._capacity > 1)

    def skip(self) -> None:
        self._queue.get()

    def _dispatch(self, staged: Staged) -> list[Any]:
        state = self._state.get(self._written), self._state.get(self._constant)
        arguments = *state, np.int32(staged.batches), staged.arrays
        written, outputs = self._compiled.get(
            (self._number, staged.form),
            lambda: self._jitted(staged.form).lower(*arguments),
            self._deterministic,
        )(*arguments)
        self._state.replace(self._written, written)
        return list(outputs)

    def _jitted(self, form: Form) -> Any:
        def run(written: list[Any], constant: list[Any], batches: Any, arrays: list[Any]) -> Any:
            if self._capacity == 1:
                return self._one_batch(form, written, constant, arrays)

            def body(i: Any, carried: Any) -> Any:
                new, outputs = self._one_batch(form, carried[0], constant, [a[i] for a in arrays])
                if self._predicts:
                    pairs = zip(carried[1], outputs, strict=True)
                    outputs = [earlier.at[i].set(output) for earlier, output in pairs]
                return new, outputs

            room = (self._capacity,) if self._predicts else ()
            outputs = [jnp.zeros(room + spec.shape, spec.dtype) for spec in self._output_specs]
            return jax.lax.fori_loop(np.int32(0), batches, body, (written, outputs))

        def with_end(*arguments: Any) -> Any:
            """The next call takes the variables over, so another result shows this call's end."""
            written, outputs = run(*arguments)
            return written, [arguments[2] + 1, *outputs]

        shardings = [self._placements[key].sharding for key in self._written]
        placed = shardings, along(self._mesh, None)
        return jax.jit(with_end, donate_argnums=0, out_shardings=placed)

    def _one_batch(
        self, form: Form, written: list[Any], constant: list[Any], arrays: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        kept = dict(zip(self._written + self._constant, written + constant, strict=True))
        values = [placement.unpad(kept[key]) for key, placement in self._placements.items()]
        new, outputs = self._exported.call(values, self._staging.whole_batch(form, arrays))
        placements = (self._placements[key] for key in self._written)
        return [
            jax.lax.with_sharding_constraint(placement.pad(value), placement.sharding)
            for placement, value in zip(placements, new, strict=True)
        ], outputs
