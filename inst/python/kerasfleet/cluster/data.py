"""Refuses workers whose data, taken together, would not be trained exactly once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kerasfleet.cluster.team import OPT_OUT_HINT
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.fingerprint import checksum_if_any, checksum_of
from kerasfleet.sources.indexed import RIndexed
from kerasfleet.sources.stream import Stream

Gather = Callable[[Any], Routine[list[Any]]]
"""Offers a value to all workers, and returns what each has offered."""

_LOOK_AHEAD = 4  # If two workers have so many equal batches in a row, they have the same data.
_SAME_DATA_HINT = (
    "Give all workers the same data: it is divided for you. If the script shuffles, samples or "
    "splits it, call `set.seed()` first, with one seed on all workers."
)
_SHARE_HINTS = (
    "Give each worker its share, such as "
    "`files <- files[seq_along(files) %% fleet_size() == fleet_rank() - 1]`, or "
    "`dataset_shard(dataset, fleet_size(), fleet_rank() - 1L)`.",
    "A generator that draws at random needs `set.seed(fleet_rank())`.",
    "Arrays and a `batch_source()` are divided for you.",
)


def insist_on_same_arrays(stream: Stream, gather: Gather) -> Routine[None]:
    if isinstance(stream.source, Arrays):
        checksums = yield from gather((yield from checksum_of(stream.source.all_data)))
        _insist_on_same(checksums, f"The {stream.name} arrays have other values")


def check_first_batches(
    stream: Stream, epoch: int, step: int, limit: int | None, gather: Gather
) -> Routine[None]:
    """At the start of a stream's first pass, which runs from `step` to before `limit`."""
    if isinstance(stream.source, RIndexed):
        yield from _insist_on_same_source(stream.name, stream.source, epoch, step, gather)
    elif not stream.source.divisible:
        most = _LOOK_AHEAD if limit is None else min(_LOOK_AHEAD, limit - step)
        yield from _insist_on_shares(stream, epoch, step, most, gather)


def _insist_on_same(checksums: list[str | None], difference: str) -> None:
    for rank, theirs in enumerate(checksums):
        if theirs != checksums[0]:
            raise ArgumentError(
                f"{difference} on worker {rank + 1} than on worker 1, so some rows would be left "
                "out, and others repeated.",
                _SAME_DATA_HINT,
                OPT_OUT_HINT,
            )


def _insist_on_same_source(
    name: str, source: RIndexed, epoch: int, step: int, gather: Gather
) -> Routine[None]:
    """All make the batch that comes first. If it is other each time, they cannot be compared."""
    place = source.cursor(epoch, step)
    if place.offset >= source.length:
        return
    own = yield from checksum_if_any(
        (yield from source.sample(place.offset, place.epoch, source.seed))
    )
    checksums = yield from gather(own)
    if len(set(checksums)) == 1 or None in checksums:
        return
    again = yield from checksum_if_any(
        (yield from source.sample(place.offset, place.epoch, source.seed))
    )
    if all((yield from gather(again == own))):
        _insist_on_same(
            checksums, f"The {name} batch_source() has another batch {place.offset + 1}"
        )


def _insist_on_shares(
    stream: Stream, epoch: int, step: int, most: int, gather: Gather
) -> Routine[None]:
    """Looks further ahead only for as long as two workers' batches have all been alike."""
    seen: list[str | None] = []
    twins = None
    for distance in range(most):
        seen.append(
            (yield from checksum_if_any((yield from stream.look_ahead(epoch, step, distance))))
        )
        if not (twins := _twins_among((yield from gather(seen)))):
            return
    if twins:
        raise ArgumentError(
            f"The {stream.name} data yields the same batches on workers {twins[0]} and "
            f"{twins[1]}, so each batch would count once for every worker.",
            *_SHARE_HINTS,
            OPT_OUT_HINT,
        )


def _twins_among(offers: list[list[str | None]]) -> tuple[int, int] | None:
    """The numbers of two workers that have batches, and the same ones."""
    for rank, theirs in enumerate(offers):
        if any(theirs) and (first := offers.index(theirs)) < rank:
            return first + 1, rank + 1
    return None
