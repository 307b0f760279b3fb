"""The shapes and a checksum of arrays, read in pieces so that none is copied whole."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator

import numpy as np

from kerasfleet.arrays.nesting import leaves
from kerasfleet.arrays.values import Array, digest
from kerasfleet.batches.batch import Batch
from kerasfleet.batches.leaves import show_shape
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.checkpoint.identity import Fingerprint
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import SLICE, Routine
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.reader import Drawn
from kerasfleet.sources.stream import Source

_PIECE = 1 << 16  # values
_REORDERED = 1 << 22  # values, above which reading against the order in memory is too slow


def fingerprint(source: Source) -> Routine[Fingerprint | None]:
    if not isinstance(source, Arrays):
        return None
    arrays = source.all_data.adapted().arrays
    shapes = ", ".join(show_shape((source.size, *array.shape[1:])) for array in arrays)
    return Fingerprint(f"arrays of shape {shapes}", (yield from checksum_of(source.all_data)))


def checksum_if_any(drawn: Drawn | None) -> Routine[str | None]:
    return None if drawn is None else (yield from checksum_of(drawn))


def checksum_of(batch: Drawn) -> Routine[str]:
    if not isinstance(batch, Batch):
        arrays = map(np.asarray, leaves(batch.arguments))
        parts = (repr(a.tolist()).encode() if a.dtype == object else a.tobytes() for a in arrays)
        return digest(b"".join(parts))
    # In the form that the model declares, a vector equals a matrix of one column.
    batch, checksum, yielded_at = batch.adapted(), 0, time.monotonic()
    for array, type_ in zip(batch.arrays, batch.types, strict=True):
        for piece in _pieces(array, type_.dtype):
            checksum = zlib.crc32(piece, checksum)
            if time.monotonic() > yielded_at + SLICE:
                yield Wait()
                yielded_at = time.monotonic()
    return f"{checksum:08x}"


def _pieces(array: Array | SparseRows, dtype: str) -> Iterator[bytes]:
    """The values in the type that the model gets, so that R's integers equal its doubles."""
    if isinstance(array, SparseRows):
        yield from _pieces(array.starts, "int64")
        yield from _pieces(array.columns, "int64")
        yield from _pieces(array.values, dtype)
        return
    for piece in np.nditer(
        array,
        ("external_loop", "buffered", "refs_ok", "zerosize_ok"),
        order="F" if array.size <= _REORDERED else "K",
        buffersize=_PIECE,
    ):
        values = np.asarray(piece)
        if values.dtype == object:
            yield b"".join(b"%d:%b" % (len(text), text) for text in values)
            continue
        with np.errstate(all="ignore"):
            cast = values.astype(dtype, copy=False)
        yield cast.tobytes()
