"""Arrays as members of a zip file, each with zip's CRC-32."""

from __future__ import annotations

import zipfile

import numpy as np

from kerasfleet.arrays.values import Array


def member_name(folder: str, key: str, copy: int) -> str:
    return f"{folder}/{key}/{copy}.npy"


def write_member(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        np.lib.format.write_array(member, _portable(array), allow_pickle=False)


def read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        stored: Array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read():  # The checksum is tested on reaching the end.
            raise ValueError(f"{name} is too long")
    return stored


def _portable(array: Array) -> Array:
    """.npy has no type for bfloat16, nor for text without pickle."""
    if array.dtype == object:
        return array.astype("S")
    return array.astype("float32") if array.dtype.kind == "V" else array
