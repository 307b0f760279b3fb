"""Whether a step could not be traced because of the batch or of the model.

This is told from the two of them, by trying other batches. The wording of Keras's
errors changes from release to release, so nothing is read from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kerasfleet.arrays.nesting import leaves
from kerasfleet.batches.batch import Batch, Layout, Signature, pack
from kerasfleet.batches.leaves import show_shape
from kerasfleet.batches.shapes import fits
from kerasfleet.r_protocol.errors import BatchError, FleetError, ModelError
from kerasfleet.wire.protocol import Kind, TensorType


def blame(
    model: Any,
    layout: Layout,
    kind: Kind,
    batch: Batch,
    earlier: Sequence[Signature],
    traces: Callable[[Signature], bool],
) -> FleetError:
    """`earlier` are the signatures of the steps so far, and `traces` tries another."""
    parts = batch.structure if isinstance(batch.structure, list) else [batch.structure]
    x, y = (set(leaves(part)) - {None} for part in (parts[0], parts[1:2]))
    shapes = ", ".join(show_shape(array.shape) for array in batch.arrays)
    loss = getattr(model, "loss", None)
    if kind is not Kind.PREDICT and not y and loss and not layout.custom_step:
        return BatchError("It has no `y`, which the model's loss needs.")
    if batch.doubt and any(map(traces, _with_fitting_targets(layout, batch, parts[1]))):
        return BatchError(batch.doubt)
    earlier = [signature.with_rows(None) for signature in earlier]
    if earlier and not any(signature.accepts(batch) for signature in earlier):
        before = ", ".join(show_shape(type_.shape) for type_ in earlier[0].types)
        return BatchError(f"Its arrays have shapes {shapes}, but the model expects {before}.")
    if (shape := _shape_built_for(model)) and len(x) == 1:
        (index,) = x
        came = batch.shapes[index]
        # The number of rows is only named if no other will do, as in a stateful model.
        for rows in dict.fromkeys([batch.rows, shape[0] or batch.rows]):
            differs = rows != batch.rows or not fits(came, shape)
            if differs and traces(_with_shapes(batch, {index: shape}).with_rows(rows)):
                wanted = (None if rows == batch.rows else rows, *shape[1:])
                hints = [] if wanted[0] is None else [f"Give it batches of {rows} rows each."]
                return BatchError(
                    f"`x` has shape {show_shape(came)}, but the model was built for "
                    f"{show_shape(wanted)}.",
                    *hints,
                )
    return ModelError(f"The model's {kind.value} step could not be traced.")


def _with_fitting_targets(layout: Layout, batch: Batch, y: Any) -> Iterator[Signature]:
    """The batch with targets that are shaped like the outputs, and like labels for them."""
    ports = layout.outputs.ports
    places = pack(y, range(len(batch.arrays)))
    if isinstance(places, dict):
        places = [places.get(port.name) for port in ports]
    pairs = [pair for pair in zip(leaves(places), ports, strict=False) if pair[0]]
    yield _with_shapes(batch, {index: port.type.shape for index, port in pairs})
    yield _with_shapes(batch, {index: port.type.shape[:-1] or (None,) for index, port in pairs})


def _with_shapes(batch: Batch, shapes: dict[int, tuple[int | None, ...]]) -> Signature:
    types: list[TensorType] = [
        replace(type_, shape=shapes.get(i, type_.shape)) for i, type_ in enumerate(batch.types)
    ]
    return Signature(batch.structure, tuple(types))


def _shape_built_for(model: Any) -> tuple[int | None, ...] | None:
    shape = (model.get_build_config() or {}).get("input_shape") if model.built else None
    shape = shape or getattr(model, "input_shape", None)
    if isinstance(shape, list | tuple) and all(isinstance(size, int | None) for size in shape):
        return tuple(shape)
    return None
