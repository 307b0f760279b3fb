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

from kerasfleet.backends.jax.running.state import along
from kerasfleet.feed.reorder import in_column_order, in_row_order
from kerasfleet.feed.runs import RunQueue
from kerasfleet.protocol import RunStep
from kerasfleet.values import Array, aligned_empty


@dataclass(frozen=True)
class Form:
    """How staged arrays are laid out. A step is compiled once for each form that it meets."""

    all_rows: tuple[int, ...]  # of each worker, before padding
    transposed: tuple[bool, ...]  # for each array: whether its axes are reversed, as R has them


@dataclass(frozen=True)
class Staged:
    """So many `batches`, on the devices or on their way there."""

    form: Form
    batches: int
    arrays: list[Any]


class Staging:
    """`specs` are the shapes and types of a whole batch's arrays.

    With a `capacity` above 1, each array has a new first axis, with room for so many batches.
    """

    def __init__(self, queue: RunQueue, mesh: Mesh, specs: Sequence[Any], capacity: int) -> None:
        self._queue = queue
        self._mesh = mesh
        self._specs = specs
        self._capacity = capacity
        self._own_devices = len(mesh.local_devices)

    def stage_next(self) -> list[Staged]:
        """Starts the transfer of the queue's next run, and does not wait for it."""
        if (run := self._queue.get()) is None:
            return []
        return list(self._stacked(run) if self._capacity > 1 else self._one_by_one(run))

    def whole_batch(self, form: Form, arrays: Sequence[Any]) -> list[Any]:
        """Inside the compiled step: one staged batch, as a single device would get it."""
        width, batch = self._padded_rows(form), []
        for array, transposed in zip(arrays, form.transposed, strict=True):
            by_rows = array.T if transposed else array
            parts = [by_rows[w * width :][:rows] for w, rows in enumerate(form.all_rows) if rows]
            whole = by_rows if sum(form.all_rows) == len(by_rows) else jnp.concatenate(parts)
            batch.append(jax.lax.with_sharding_constraint(whole, along(self._mesh, 0)))
        return batch

    def _padded_rows(self, form: Form) -> int:
        most = max(form.all_rows)
        return most + -most % self._own_devices

    def _stacked(self, run: RunStep) -> Iterator[Staged]:
        form, rows = Form(run.all_rows, (False,) * len(self._specs)), run.rows
        shape, views = (self._capacity, self._padded_rows(form)), self._queue.arrays(run)
        for start in range(0, run.batches, self._capacity):
            count, arrays = min(self._capacity, run.batches - start), []
            for view, spec in zip(views, self._specs, strict=True):
                buffer = aligned_empty((*shape, *spec.shape[1:]), spec.dtype)
                own = view[start * rows :][: count * rows]  # This leaves out a worker's spare row.
                buffer[:count, :rows] = own.reshape(count, rows, *spec.shape[1:])
                arrays.append(self._put(buffer, 1))
            yield Staged(form, count, arrays)

    def _one_by_one(self, run: RunStep) -> Iterator[Staged]:
        # The devices reorder faster than the host. But all workers must compile the same step.
        alone = len(run.all_rows) == 1
        form = Form(run.all_rows, tuple(cell.transposed and alone for cell in run.ticket.cells))
        rows, views = self._padded_rows(form), self._queue.arrays(run)
        for batch in range(run.batches):
            arrays = []
            for view, spec, transposed in zip(views, self._specs, form.transposed, strict=True):
                array = view[batch * run.rows :][: run.rows]
                if in_column_order(array) and not transposed:
                    array = in_row_order(np.asfortranarray(array))
                if len(array) < rows or array.dtype != spec.dtype:
                    own, order = array, "F" if transposed else "C"
                    array = np.empty((rows, *spec.shape[1:]), spec.dtype, order)  # type: ignore[call-overload]
                    array[: len(own)] = own
                arrays.append(
                    self._put(array.T, array.ndim - 1) if transposed else self._put(array, 0)
                )
            yield Staged(form, 1, arrays)

    def _put(self, array: Array, rows_axis: int) -> Any:
        return jax.make_array_from_process_local_data(along(self._mesh, rows_axis), array)
