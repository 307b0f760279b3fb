"""A batch that is ready for the feed, and the signature that a step is traced for."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kerasfleet.protocol import TensorType
from kerasfleet.values import Array

Structure = int | list["Structure"] | dict[str, "Structure"] | None
"""How a step takes a batch: nested lists and names, with each array's index for it."""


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
class Batch:
    """`types` has the dtype that each array is to get, and None for axes that may vary.

    `doubt` says what looks wrong with the batch, should the model reject it.
    """

    structure: Structure
    arrays: tuple[Array, ...]
    types: tuple[TensorType, ...]
    doubt: str = ""

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    def take(self, rows: slice | Array) -> Batch:
        return replace(self, arrays=tuple(_take(array, rows) for array in self.arrays))


def _take(array: Array, rows: slice | Array) -> Array:
    if isinstance(rows, slice):
        return array[rows]
    if array.flags.fnc:
        return np.take(array.T, rows, axis=-1).T  # Follows R's column order in memory.
    return array[rows]


@dataclass(frozen=True)
class Signature:
    structure: Structure
    types: tuple[TensorType, ...]

    @property
    def dtypes(self) -> list[str]:
        return [type_.dtype for type_ in self.types]

    @property
    def targets(self) -> list[int]:
        """The indices of the arrays in `y`."""
        return _indices(self.structure[1:2]) if isinstance(self.structure, list) else []

    def resembles(self, batch: Batch) -> bool:
        """Whether the batch differs from this at most in the sizes of its axes."""
        return self.structure == batch.structure and all(
            len(ours.shape) == len(theirs.shape)
            and (ours.dtype == theirs.dtype or ("float" in ours.dtype and "int" in theirs.dtype))
            for ours, theirs in zip(self.types, batch.types, strict=True)
        )

    def accepts(self, batch: Batch) -> bool:
        return self.resembles(batch) and all(
            size is None or size == actual
            for type_, array in zip(self.types, batch.arrays, strict=True)
            for size, actual in zip(type_.shape, array.shape, strict=True)
        )

    def widened(self, batch: Batch) -> Signature:
        """This, with each axis on which a batch that resembles it differs left open."""
        types = []
        for type_, array in zip(self.types, batch.arrays, strict=True):
            sizes = zip(type_.shape, array.shape, strict=True)
            types.append(replace(type_, shape=tuple(a if a == b else None for a, b in sizes)))
        return replace(self, types=tuple(types))

    def floated(self, floatx: str) -> Signature:
        types = (replace(t, dtype=floatx) if "int" in t.dtype else t for t in self.types)
        return replace(self, types=tuple(types))

    def to_json(self) -> str:
        return json.dumps([self.structure, [[t.dtype, t.shape] for t in self.types]])

    @classmethod
    def from_json(cls, text: str) -> Signature:
        structure, types = json.loads(text)
        return cls(structure, tuple(TensorType(dtype, tuple(shape)) for dtype, shape in types))


@dataclass(frozen=True)
class Port:
    """One of a model's declared inputs or outputs."""

    name: str
    type: TensorType


@dataclass(frozen=True)
class Ports:
    """A model's inputs or its outputs. It takes `named` ones as a dictionary."""

    ports: tuple[Port, ...] = ()
    named: bool = False


@dataclass(frozen=True)
class Layout:
    """What a model declares about its batches. A step of the user's own may take anything."""

    inputs: Ports = Ports()
    outputs: Ports = Ports()
    floatx: str = "float32"
    custom_step: bool = False
