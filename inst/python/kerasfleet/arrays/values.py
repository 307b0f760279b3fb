"""Arrays, and how the replicas' copies of a variable relate to the session's one value."""

from __future__ import annotations

import enum
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

Copies = tuple[Array, ...]
"""A variable's value: one array for each replica, or a single merged one."""

ALIGNMENT = 64  # bytes; TensorFlow and JAX copy an array that is not aligned.


class Role(enum.Enum):
    SHARED = "shared"  # weights, optimizer slots, seeds: the same on every replica
    SUMMED = "summed"  # metric state: each replica holds its part
    AVERAGED = "averaged"  # batch statistics: each replica holds its own


@dataclass(frozen=True)
class PickedRows:
    """Stands for `all_data[rows]`, which is only made where NumPy asks for it.

    `all_data` lies in the feed, so just the numbers of the rows travel, and the trainer picks them.
    """

    all_data: Array
    rows: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.all_data.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.all_data.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, some: slice | Array) -> PickedRows:
        return PickedRows(self.all_data, self.rows[some])

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        result = aligned_empty(self.shape, self.all_data.dtype)
        self.all_data.take(self.rows, 0, result, mode="clip")  # The default mode copies twice.
        with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
            return np.asarray(result, dtype)


def count_values(arrays: Iterable[Any]) -> int:
    """Takes anything that has a `shape`."""
    return sum(math.prod(array.shape) for array in arrays)


def aligned_empty(shape: tuple[int, ...], dtype: npt.DTypeLike, make: Any = np.empty) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory: Array = make(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """A large one takes no memory until it is written to."""
    return aligned_empty(shape, dtype, np.zeros)


def is_all_zero(array: Array) -> bool:
    """Whether every bit is. Most arrays that are not show it in their first bytes."""
    if array.dtype == object or not array.flags.c_contiguous:
        return False
    bits = array.reshape(-1).view(np.uint8)
    return not (bits[:4096].any() or bits.max(initial=0))


def same(left: Array, right: Array) -> bool:
    """Whether two arrays hold the same values, taking NaN to equal NaN."""
    is_fixed = not (left.flags.writeable or right.flags.writeable)
    if left is right or (is_fixed and left.__array_interface__ == right.__array_interface__):
        return True  # Both are views of the same memory.
    if np.array_equal(left, right):
        return True
    return left.dtype.kind == "f" and np.array_equal(left, right, equal_nan=True)


def merge(copies: Copies, role: Role) -> Array:
    """The value that one device would hold."""
    first = copies[0]
    if len(copies) == 1:
        return first
    if role is Role.SUMMED:
        return np.asarray(np.sum(copies, axis=0), dtype=first.dtype)
    if first.dtype.kind != "f" or all(same(first, other) for other in copies[1:]):
        return first
    return np.asarray(np.mean(copies, axis=0), dtype=first.dtype)


def spread(copies: Copies, role: Role, replicas: int) -> Copies:
    """One array for each of `replicas`, exact if `copies` came from as many."""
    if len(copies) == replicas and role is not Role.SHARED:
        return copies
    value = merge(copies, role)
    rest = np.zeros_like(value) if role is Role.SUMMED else value
    return (value,) + (rest,) * (replicas - 1)


def digest(data: bytes | memoryview) -> str:
    """A checksum as checkpoints store it. It tells accidents apart, and is no secure hash."""
    return f"{zlib.crc32(data):08x}"


def is_finite(array: Array) -> bool:
    """A sum is the quickest look, and is enough unless it overflows."""
    with np.errstate(all="ignore"):
        has_floats = array.dtype.kind in "fV"  # NumPy knows bfloat16 only as "V".
        return not has_floats or bool(np.isfinite(array.sum()) or np.isfinite(array).all())
