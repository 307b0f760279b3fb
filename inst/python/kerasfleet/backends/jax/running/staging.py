"""Moves batches from the feed to the devices, and joins their rows again inside the step.

An array on the devices must have as many rows on each. So each worker pads its rows to a
common number, and the compiled step cuts the padding off before the model sees the batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kerasfleet.arrays.values import Array, aligned_empty
from kerasfleet.backends.jax.running.resident import Resident
from kerasfleet.backends.jax.running.state import along
from kerasfleet.feed.reorder import in_column_order, in_row_order
from kerasfleet.feed.runs import RunQueue


@dataclass(frozen=True)
class Form:
    """How staged arrays are laid out. A step is compiled once for each form that it meets."""

    all_rows: tuple[int, ...]  # of each worker, before padding
    transposed: tuple[bool, ...]  # for each array: whether its axes are reversed, as R has them

    def padded_rows(self, mesh: Mesh) -> int:
        most = max(self.all_rows)
        return most + -most % len(mesh.local_devices)

    def whole_batch(self, arrays: Sequence[Any], mesh: Mesh) -> list[Any]:
        """Inside the compiled step: one staged batch, as a single device would get it."""
        width, batch = self.padded_rows(mesh), []
        for array, transposed in zip(arrays, self.transposed, strict=True):
            by_rows = array.T if transposed else array
            parts = [by_rows[w * width :][:rows] for w, rows in enumerate(self.all_rows) if rows]
            whole = by_rows if sum(self.all_rows) == len(by_rows) else jnp.concatenate(parts)
            batch.append(jax.lax.with_sharding_constraint(whole, along(mesh, 0)))
        return batch


@dataclass(frozen=True)
class Staged:
    """A number of `batches` that are on the devices, or on their way there."""

    form: Form
    batches: int
    arrays: list[Any]


class Staging:
    """`specs` are the shapes and types of a whole batch's arrays.

    With a `capacity` above 1, each array has a new first axis, with room for so many batches.
    """

    def __init__(
        self, queue: RunQueue, resident: Resident, specs: Sequence[Any], capacity: int
    ) -> None:
        self._queue = queue
        self._resident = resident
        self._mesh = resident.mesh
        self._specs = specs
        self._capacity = capacity
        self._has_run = False  # whether the devices' memory shows what the step needs

    def stage_next(self) -> Iterator[Staged]:
        """Starts the transfer of each part of the queue's next run, and does not wait for it."""
        run = self._queue.get()
        assert run is not None
        cells, is_stacked = run.ticket.cells, self._capacity > 1
        # The devices reorder faster than the host. But all workers must compile the same step.
        may_transpose = len(run.all_rows) == 1 and not is_stacked
        form = Form(run.all_rows, tuple(cell.transposed and may_transpose for cell in cells))
        resident = [self._has_run and self._resident.admit(self._queue, cell) for cell in cells]
        views = [
            self._queue.view(run.ticket, cell.row_numbers() if is_resident else cell)
            for cell, is_resident in zip(cells, resident, strict=True)
        ]
        self._has_run, rows = True, form.padded_rows(self._mesh)
        for start in range(0, run.batches, self._capacity):
            count, arrays = min(self._capacity, run.batches - start), []
            for i, (view, spec) in enumerate(zip(views, self._specs, strict=True)):
                own = view[start * run.rows :][: count * run.rows]  # without a worker's spare row
                if resident[i]:
                    numbers = np.zeros((self._capacity, rows), np.int32)
                    numbers[:count, : run.rows] = own.reshape(count, run.rows)
                    numbers = numbers if is_stacked else numbers[0]
                    arrays.append(self._resident.pick(cells[i], numbers, spec.dtype))
                elif is_stacked:
                    arrays.append(self._stacked(own, count, rows, spec))
                else:
                    arrays.append(self._single(own, rows, spec, form.transposed[i]))
            yield Staged(form, count, arrays)

    def _stacked(self, array: Array, count: int, rows: int, spec: Any) -> Any:
        buffer, own = aligned_empty((self._capacity, rows, *spec.shape[1:]), spec.dtype), len(array)
        buffer[:count, : own // count] = array.reshape(count, own // count, *spec.shape[1:])
        return self._put(buffer, 1)

    def _single(self, array: Array, rows: int, spec: Any, transposed: bool) -> Any:
        if in_column_order(array) and not transposed:
            array = in_row_order(np.asfortranarray(array))
        if len(array) < rows or array.dtype != spec.dtype:
            own, order = array, "F" if transposed else "C"
            array = np.empty((rows, *spec.shape[1:]), spec.dtype, order)  # type: ignore[call-overload]
            array[: len(own)] = own
        return self._put(array.T, array.ndim - 1) if transposed else self._put(array, 0)

    def _put(self, array: Array, rows_axis: int) -> Any:
        return jax.make_array_from_process_local_data(along(self._mesh, rows_axis), array)
