"""The JAX backend in the trainer; `backends/running.py` says what each method is for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from kerasfleet.backends.jax.running.compiled import CompiledSteps
from kerasfleet.backends.jax.running.devices import claim_devices
from kerasfleet.backends.jax.running.state import DeviceState
from kerasfleet.backends.jax.running.step import ShardedStep
from kerasfleet.feed.runs import RunQueue
from kerasfleet.protocol import Printed, Start, Step, Variable
from kerasfleet.values import Copies, Role, merge

_NOT_DETERMINISTIC = (
    "XLA has no deterministic form of this step on a GPU, as happens with max pooling. "
    "It runs all the same, but two runs may differ in their last digits.\n"
)


class Replicas:
    def __init__(self, start: Start) -> None:
        self._mesh = claim_devices(start)
        self._state = DeviceState(self._mesh, start.shard)
        self._is_first = start.rank == 0
        self._deterministic = start.deterministic and start.devices[0].startswith("GPU")
        self._roles: dict[str, Role] = {}
        self._printed: Printed = ()
        self._compiled = CompiledSteps(self._compile)

    @property
    def times_emptied(self) -> int:
        return self._compiled.times_emptied

    def load(self, step: Step, runs: RunQueue) -> ShardedStep:
        self._roles |= {v.key: v.role for v in step.captures if isinstance(v, Variable)}
        return ShardedStep(step, runs, self._mesh, self._state, self._compiled)

    def assign(self, values: Mapping[str, Copies]) -> None:
        for key, copies in values.items():
            self._state.assign(key, merge(copies, self._roles[key]))

    def read(self, keys: Iterable[str]) -> dict[str, Copies]:
        """Every worker has the whole of a metric's state, which the session adds up over them."""
        values: dict[str, Copies] = {}
        for key in sorted(keys):
            value = self._state.read(key)
            counts = self._is_first or self._roles[key] is not Role.SUMMED
            values[key] = (value if counts else np.zeros_like(value),)
        return values

    def printed(self) -> Printed:
        printed, self._printed = self._printed, ()
        return printed

    def describe(self, error: Exception) -> str | None:
        is_own = isinstance(error, jax.errors.JaxRuntimeError)
        return f"JaxRuntimeError: {error}" if is_own else None

    def clear(self) -> None:
        self._state.clear()
        self._roles.clear()
        self._compiled.clear()

    def close(self) -> None:
        self.clear()

    def _compile(self, lowered: Any) -> Any:
        if not self._deterministic:
            return lowered.compile()
        try:
            return lowered.compile({"xla_gpu_deterministic_ops": True})
        except jax.errors.JaxRuntimeError:
            compiled = lowered.compile()  # If the error had another cause, this raises it again.
            self._printed = (("stderr", _NOT_DETERMINISTIC),)
            return compiled
