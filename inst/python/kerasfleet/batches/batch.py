"""A batch that is ready for the feed, and the signature that a step is traced for."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, PickedRows, count_values
from kerasfleet.batches.checks import has_large_ids
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.wire.protocol import TensorType

Structure = int | list["Structure"] | dict[str, "Structure"] | None
"""How a step takes a batch: nested lists and names, with each array's index for it."""

# An R matrix is integer or double by the accident of its values, so one step may take both.
_WIDENINGS = {("int32", "float32"), ("int32", "float64")}


def pack(structure: Structure, arrays: Sequence[Any]) -> Any:
    if isinstance(structure, list):
        return tuple(pack(part, arrays) for part in structure)
    if isinstance(structure, dict):
        return {name: pack(part, arrays) for name, part in structure.items()}
    return None if structure is None else arrays[structure]


def _indices(structure: Structure) -> list[int]:
    if isinstance(structure, list | dict):
        parts = structure.values() if isinstance(structure, dict) else structure
        return [index for part in parts for index in _indices(part)]
    return [] if structure is None else [structure]


@dataclass(frozen=True)
class Adaptation:
    """How to fit a batch to what the model declares, should it reject what fit() would show it.

    `shapes` has that of one row of each array, which differs at most in axes of length one.
    `frames` has the indices of the columns of each data frame that is to become one matrix.
    """

    shapes: tuple[tuple[int, ...], ...]
    types: tuple[TensorType, ...]
    frames: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Batch:
    """`types` has the dtype that each array is to get, and None for axes that may vary.

    `doubt` says what looks wrong with the batch, should the model reject it.
    `fallback` has the dtypes to try then: those that the model declares, or else floatx for
    all but text and signed integers.

    With a `count` above 1 this is a bundle: so many batches of one shape, joined by rows. Each
    is still a step of its own, but they are checked, copied and sent together.

    Shuffled rows of a large array come as `PickedRows`, which have a shape but no values yet.
    """

    structure: Structure
    arrays: tuple[Array, ...]
    types: tuple[TensorType, ...]
    doubt: str = ""
    fallback: tuple[str, ...] = ()
    count: int = 1
    adaptation: Adaptation | None = None

    @property
    def rows(self) -> int:
        """The rows of one batch, also in a bundle."""
        return len(self.arrays[0]) // self.count

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.rows, *array.shape[1:]) for array in self.arrays]

    @property
    def size(self) -> int:
        """The number of values in one batch, also in a bundle."""
        return count_values(self.arrays) // self.count

    def take(self, rows: slice | Array, count: int = 1) -> Batch:
        return replace(self, arrays=tuple(_take(array, rows) for array in self.arrays), count=count)

    def made(self) -> Batch:
        """This batch with plain arrays for any `PickedRows`, for code that reads its values."""
        return replace(self, arrays=tuple(map(np.asarray, self.arrays)))

    def adapted(self) -> Batch:
        """This batch with its `adaptation` carried out."""
        if (plan := self.adaptation) is None:
            return self
        arrays, types = list(self.arrays), list(self.types)
        for i, (shape, type_) in enumerate(zip(plan.shapes, plan.types, strict=True)):
            array = arrays[i]
            if array.shape[1:] != shape:
                array = np.asarray(array) if isinstance(array, PickedRows) else array
                arrays[i] = array.reshape((len(array), *shape))
            types[i] = type_
        batch = replace(self, arrays=tuple(arrays), types=tuple(types), adaptation=None)
        return _with_matrices(batch, plan.frames) if plan.frames else batch

    def first(self, count: int = 1) -> Batch:
        """The first batches of a bundle."""
        return self if count >= self.count else self.take(slice(count * self.rows), count)

    def after(self, count: int) -> Batch | None:
        """What `first` leaves."""
        left = self.count - count
        return self.take(slice(count * self.rows, None), left) if left > 0 else None

    def form(self) -> object:
        """Batches of equal form differ in their values alone, and the same step takes them."""
        arrays = [
            (array.shape, array.dtype, type_.dtype == "int32" and has_large_ids(array))
            for array, type_ in zip(self.arrays, self.types, strict=True)
        ]
        return self.structure, arrays, self.types, self.fallback, self.adaptation, self.count


def _with_matrices(batch: Batch, frames: Sequence[Sequence[int]]) -> Batch:
    """Joins the columns of each of `frames` into a matrix, which takes its first column's place."""
    arrays, types, fallback = list(batch.arrays), list(batch.types), list(batch.fallback)
    for columns in frames:
        matrix = arrays[columns[0]] = np.column_stack([arrays[i] for i in columns])
        floats = [types[i].dtype for i in columns if "float" in types[i].dtype]
        dtype = fallback[columns[0]] = matrix.dtype.name if matrix.dtype.kind == "i" else floats[0]
        types[columns[0]] = TensorType(dtype, (None, matrix.shape[1]))
    kept = sorted(set(range(len(arrays))).difference(*(columns[1:] for columns in frames)))

    def renumbered(structure: Structure) -> Structure:
        if isinstance(structure, list):
            return list(map(renumbered, structure))
        if not isinstance(structure, dict):
            return None if structure is None else kept.index(structure)
        if (columns := tuple(structure.values())) in frames:
            return renumbered(columns[0])
        return {name: renumbered(part) for name, part in structure.items()}

    return replace(
        batch,
        structure=renumbered(batch.structure),
        arrays=tuple(arrays[i] for i in kept),
        types=tuple(types[i] for i in kept),
        fallback=tuple(fallback[i] for i in kept),
    )


def _take(array: Array | SparseRows | PickedRows, rows: slice | Array) -> Any:
    if isinstance(array, SparseRows):
        return array.dense(rows)
    if isinstance(rows, slice) or isinstance(array, PickedRows):
        return array[rows]
    if array.flags.fnc:
        return np.take(array.T, rows, axis=-1).T  # Follows R's column order in memory.
    return array[rows]


@dataclass(frozen=True)
class Signature:
    """`cast_from` has the dtypes of a batch that the model only took once it was cast."""

    structure: Structure
    types: tuple[TensorType, ...]
    cast_from: tuple[str, ...] = ()

    @property
    def dtypes(self) -> list[str]:
        return [type_.dtype for type_ in self.types]

    def resembles(self, batch: Batch, widens: bool = True) -> bool:
        """Whether the batch differs from this at most in the sizes of its axes.

        If it `widens`, integers may stand for floats, unless those would round them.
        """
        return self.structure == batch.structure and all(
            len(ours.shape) == len(theirs.shape)
            and (
                theirs.dtype in (ours.dtype, source)
                or (
                    widens and (theirs.dtype, ours.dtype) in _WIDENINGS and not has_large_ids(array)
                )
            )
            for ours, theirs, source, array in zip(
                self.types, batch.types, self.cast_from or self.dtypes, batch.arrays, strict=True
            )
        )

    def accepts(self, batch: Batch, widens: bool = True) -> bool:
        return self.resembles(batch, widens) and all(
            size is None or size == actual
            for type_, shape in zip(self.types, batch.shapes, strict=True)
            for size, actual in zip(type_.shape, shape, strict=True)
        )

    @property
    def rows(self) -> int | None:
        return self.types[0].shape[0]

    def with_rows(self, rows: int | None) -> Signature:
        return replace(
            self, types=tuple(replace(t, shape=(rows, *t.shape[1:])) for t in self.types)
        )

    def closed(self) -> Signature:
        """This signature, with some usual length for each axis that is open."""
        shapes = (tuple(32 if size is None else size for size in t.shape) for t in self.types)
        return replace(self, types=tuple(map(TensorType, self.dtypes, shapes)))

    def widened(self, batch: Batch) -> Signature:
        """This signature, with each axis on which a batch that resembles it differs left open."""
        types = []
        for type_, array in zip(self.types, batch.arrays, strict=True):
            sizes = zip(type_.shape, array.shape, strict=True)
            types.append(replace(type_, shape=tuple(a if a == b else None for a, b in sizes)))
        return replace(self, types=tuple(types))

    def recast(self, batch: Batch, floatx: str) -> list[Signature]:
        """What to try in turn if the model rejects this, the batch's own signature."""
        own = tuple(self.dtypes)
        fallback = batch.fallback or own
        floated = tuple(dtype if dtype == "string" else floatx for dtype in fallback)
        return [
            Signature(self.structure, tuple(map(TensorType, dtypes, self._shapes())), own)
            for dtypes in dict.fromkeys([fallback, floated])
            if dtypes != own
        ]

    def _shapes(self) -> list[tuple[int | None, ...]]:
        return [type_.shape for type_ in self.types]

    def to_json(self) -> str:
        types = [[t.dtype, t.shape] for t in self.types]
        return json.dumps([self.structure, types, *self.cast_from])

    @classmethod
    def from_json(cls, text: str) -> Signature:
        structure, pairs, *cast_from = json.loads(text)
        types = tuple(TensorType(dtype, tuple(shape)) for dtype, shape in pairs)
        return cls(structure, types, tuple(cast_from))


@dataclass(frozen=True)
class Port:
    """One of a model's declared inputs or outputs."""

    name: str
    type: TensorType


@dataclass(frozen=True)
class Ports:
    """A model's inputs or its outputs, in the order in which an unnamed list has them.

    It takes `named` ones as a dictionary. The `optional` ones may be left out: outputs that
    have no loss, and inputs that were made so.
    With `short_lists_skip`, a list that is too short for all ports leaves out just those.
    """

    ports: tuple[Port, ...] = ()
    named: bool = False
    optional: frozenset[str] = frozenset()
    short_lists_skip: bool = False

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.ports]

    @property
    def needed(self) -> list[str]:
        return [name for name in self.names if name not in self.optional]


@dataclass(frozen=True)
class Layout:
    """What a model declares about its batches. A step of the user's own may take anything.

    `custom_loss` is whether its own compute_loss() or compute_metrics() sees the batch, and
    `custom_call` whether its own call() does.
    `narrows` is whether the backend cuts 64-bit whole numbers to 32 bits.
    `floats_by_class` is Keras 2's rule: NumPy's floats become floatx, and a tensor's do not.
    """

    inputs: Ports = Ports()
    outputs: Ports = Ports()
    floatx: str = "float32"
    custom_step: bool = False
    custom_loss: bool = False
    custom_call: bool = False
    narrows: bool = False
    floats_by_class: bool = False

    @property
    def shows_batch(self) -> bool:
        """Whether the user's code gets the batch before Keras has cast and ordered it."""
        return self.custom_step or self.custom_loss or self.custom_call
