"""The JAX backend in the trainer; `backends/running.py` says what each method is for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from kerasfleet.arrays.values import Array, Copies, Role, merge
from kerasfleet.backends.jax.running.compiled import CompiledSteps
from kerasfleet.backends.jax.running.devices import claim_devices
from kerasfleet.backends.jax.running.program import ShardedProgram
from kerasfleet.backends.jax.running.resident import Resident
from kerasfleet.backends.jax.running.state import DeviceState
from kerasfleet.backends.jax.running.step import ShardedStep
from kerasfleet.backends.room import Room
from kerasfleet.backends.running import Held
from kerasfleet.feed.runs import RunQueue
from kerasfleet.program.kept import Kept, identify
from kerasfleet.wire.protocol import Printed, Start, Step, Variable

_NOT_DETERMINISTIC = (
    "XLA has no deterministic form of this step on a GPU. "
    "It runs all the same, but two runs may differ in their last digits.\n"
)


class Replicas:
    def __init__(self, start: Start) -> None:
        mesh, self.room = claim_devices(start), Room(start.devices)
        self._state = DeviceState(mesh)
        self._shard = start.shard
        self._resident = Resident(mesh, self.room)
        self._is_first = start.rank == 0
        self._deterministic = start.deterministic and start.devices[0].startswith("GPU")
        self._roles: dict[str, Role] = {}
        self._printed: Printed = ()
        self._has_given_up_determinism = False
        self._compiled = CompiledSteps(self._compile)
        self._programs: Kept[ShardedProgram] = Kept()
        self._may_keep = not start.peers  # A cluster's trainers must all compile together.

    @property
    def times_emptied(self) -> int:
        return self._compiled.times_emptied

    def load(self, step: Step, runs: RunQueue) -> ShardedStep:
        self._roles |= {v.key: v.role for v in step.captures if isinstance(v, Variable)}
        key, size = identify(step)
        program = self._programs.find(key) if self._may_keep else None
        if program is None:
            program = ShardedProgram(step, self._state.mesh, self._shard)
            self._programs.add(key, program, size)
        return ShardedStep(program, runs, self._state, self._resident, self._compiled)

    def assign(self, values: Mapping[str, Copies]) -> None:
        for key, copies in values.items():
            self._state.assign(key, merge(copies, self._roles[key]))

    def read(self, keys: Iterable[str]) -> dict[str, Copies]:
        return {key: self._own_part(key, self._state.read(key)) for key in sorted(keys)}

    def hold(self, keys: Iterable[str], give_up: bool = False) -> Held:
        def own_part(key: str, read: Callable[[], Array]) -> Copies:
            return self._own_part(key, read())

        return {k: partial(own_part, k, self._state.hold(k, give_up)) for k in sorted(keys)}

    def printed(self) -> Printed:
        printed, self._printed = self._printed, ()
        return printed

    def describe(self, error: Exception) -> str | None:
        is_own = isinstance(error, jax.errors.JaxRuntimeError)
        return f"JaxRuntimeError: {error}" if is_own else None

    def clear(self) -> None:
        self._state.clear()
        self._roles.clear()
        self._resident.clear()
        self.room.forget()
        # Only a compilation finds that a step cannot be deterministic, and each call must be told.
        if self._may_keep and not self._has_given_up_determinism:
            self._compiled.forget(self._programs.trim())
        else:
            self._programs.empty()
            self._compiled.clear()
            self._has_given_up_determinism = False

    def close(self) -> None:
        self._may_keep = False
        self.clear()

    def _own_part(self, key: str, value: Array) -> Copies:
        """Every worker has the whole of a metric's state, which the session adds up over them."""
        counts = self._is_first or self._roles[key] is not Role.SUMMED
        return (value if counts else np.zeros_like(value),)

    def _compile(self, lowered: Any) -> Any:
        # XLA has an option that makes deterministic scatters fast, but it has given wrong results.
        if not self._deterministic:
            return lowered.compile()
        try:
            return lowered.compile({"xla_gpu_deterministic_ops": True})
        except jax.errors.JaxRuntimeError:
            compiled = lowered.compile()  # If the error had another cause, this raises it again.
            self._printed = (("stderr", _NOT_DETERMINISTIC),)
            self._has_given_up_determinism = True
            return compiled
