"""Keeps large arrays on the devices for a whole fit, so that a batch is only numbers of rows."""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import Mesh

from kerasfleet.arrays.values import Array
from kerasfleet.backends.jax.running.state import along
from kerasfleet.backends.room import Room
from kerasfleet.feed.runs import RunQueue
from kerasfleet.wire.protocol import Cell, Ticket


class Resident:
    """Each device has the whole of an array, since any row may be its turn."""

    def __init__(self, mesh: Mesh, room: Room) -> None:
        self.mesh = mesh
        self._room = room
        self._arrays: dict[Ticket, Any] = {}  # None for an array that there is no room for
        self._pickers = [
            jax.jit(_picked, static_argnums=2, out_shardings=along(mesh, axis)) for axis in (0, 1)
        ]

    def admit(self, queue: RunQueue, cell: Cell) -> bool:
        """Puts the array whose rows `cell` picks on the devices. Returns whether it fits there."""
        if (ticket := cell.rows_of) is None or self.mesh.is_multi_process:
            return False
        if not queue.is_whole(ticket):
            return False
        if ticket not in self._arrays:
            fits, everywhere = self._room.take(ticket.size), along(self.mesh, None)
            array = queue.view(ticket, ticket.cells[0])
            self._arrays[ticket] = jax.device_put(array, everywhere) if fits else None
        return self._arrays[ticket] is not None

    def pick(self, cell: Cell, rows: Array, dtype: Any) -> Any:
        """The last axis of `rows` is divided among the devices."""
        assert cell.rows_of is not None
        return self._pickers[rows.ndim - 1](self._arrays[cell.rows_of], rows, dtype)

    def clear(self) -> None:
        self._arrays.clear()


def _picked(array: Any, rows: Any, dtype: Any) -> Any:
    return array[rows].astype(dtype)
