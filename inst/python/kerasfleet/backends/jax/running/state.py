"""The program's variables on the devices: whole on each, or divided among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kerasfleet.arrays.values import Array, Role
from kerasfleet.backends.jax.running.devices import AXIS
from kerasfleet.wire.protocol import Variable

_SMALLEST_DIVIDED = 1024  # values
_SMALLEST_COPIED = 1 << 14  # values; a smaller variable may as well be held twice for a moment


def along(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Divides an array over the devices along one axis. None gives each device all of it."""
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)
    return NamedSharding(mesh, spec)


@dataclass(frozen=True)
class Placement:
    """How one variable is kept. An array that is divided must be `padded` to equal parts."""

    shape: tuple[int, ...]
    padded: tuple[int, ...]
    sharding: NamedSharding

    @classmethod
    def of(cls, variable: Variable, mesh: Mesh, shard: bool) -> Placement:
        shape, parts = tuple(size or 0 for size in variable.type.shape), mesh.size
        if variable.per_row:  # Each device has whole members of a pack.
            return cls(shape, shape, along(mesh, 0))
        if not shard or variable.role is Role.SUMMED or math.prod(shape) < _SMALLEST_DIVIDED:
            return cls(shape, shape, along(mesh, None))
        axis = max(range(len(shape)), key=lambda i: (shape[i] % parts == 0, shape[i]))
        padded = (*shape[:axis], shape[axis] + -shape[axis] % parts, *shape[axis + 1 :])
        return cls(shape, padded, along(mesh, axis))

    def pad(self, value: Any) -> Any:
        if self.padded == self.shape:
            return value
        widths = [(0, full - own) for full, own in zip(self.padded, self.shape, strict=True)]
        return (np if isinstance(value, np.ndarray) else jnp).pad(value, widths)

    def unpad(self, value: Any) -> Any:
        return value if self.padded == self.shape else value[tuple(map(slice, self.shape))]


class DeviceState:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._placements: dict[str, Placement] = {}
        self._arrays: dict[str, Any] = {}
        self._gather = jax.jit(lambda array: array, out_shardings=along(mesh, None))

    def declare(self, placements: Mapping[str, Placement]) -> None:
        self._placements.update(placements)

    def get(self, keys: list[str]) -> list[Any]:
        return [self._arrays[key] for key in keys]

    def replace(self, keys: list[str], arrays: list[Any]) -> None:
        self._arrays.update(zip(keys, arrays, strict=True))

    def assign(self, key: str, value: Array) -> None:
        placement = self._placements[key]
        padded = placement.pad(value)
        self._arrays.pop(key, None)  # This frees the old value's memory for the new value.
        if padded.size < _SMALLEST_COPIED and not self.mesh.is_multi_process:
            self._arrays[key] = jax.device_put(padded, placement.sharding)
            return
        # A CPU device would borrow the array, and the first step would then hold both that and a
        # copy, for all variables at once. Only a second `device_put` makes the copy now.
        parts = placement.sharding.addressable_devices_indices_map(placement.padded).items()
        owned = [
            jax.device_put(jax.device_put(padded[index], device), device, may_alias=False)
            for device, index in parts
        ]
        self._arrays[key] = jax.make_array_from_single_device_arrays(
            placement.padded, placement.sharding, jax.block_until_ready(owned)
        )

    def read(self, key: str) -> Array:
        """In a cluster, all trainers must read their divided variables in the same order."""
        return self._on_host(self._placements[key], self._arrays[key])

    def hold(self, key: str, give_up: bool) -> Callable[[], Array]:
        """The next step takes a variable's memory over, so the value is copied on the devices."""
        if self.mesh.is_multi_process:
            return self.read(key).view  # Another thread could not take part in a gathering.
        array = self._arrays.pop(key) if give_up else self._arrays[key]
        array = array if give_up else jax.device_put(array, array.sharding, may_alias=False)
        return partial(self._on_host, self._placements[key], array)

    def _on_host(self, placement: Placement, array: Any) -> Array:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = self._gather(array)
        value: Array = placement.unpad(np.asarray(array))
        return value

    def clear(self) -> None:
        self._placements.clear()
        self._arrays.clear()
