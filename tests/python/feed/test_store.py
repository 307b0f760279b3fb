import contextlib
import os

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kerasfleet import posix
from kerasfleet.feed.chunks import split_rows
from kerasfleet.feed.store import Blocks, Feed


def read(feed, ticket):
    return [Blocks(feed.fds).view(ticket.block, cell) for cell in ticket.cells]


@given(st.lists(arrays.arrays("i4", arrays.array_shapes()), min_size=1, max_size=4), st.booleans())
def test_arrays_come_back_cast_and_in_their_shape(batch, column_order):
    batch = [np.asfortranarray(a) if column_order else a for a in batch]
    with contextlib.closing(Feed()) as feed:
        np.testing.assert_equal(read(feed, feed.put(batch, ["int64"] * len(batch))), batch)


def test_released_memory_is_used_again_and_held_memory_is_not():
    with contextlib.closing(Feed()) as feed:
        held = feed.put([np.full(1 << 18, -1.0)], ["float32"])
        for i in range(200):
            feed.release(feed.put([np.full(1 << 18, i)], ["float32"]))
        assert sum(os.fstat(fd).st_size for fd in feed.fds) <= 1 << 23
        assert set(read(feed, held)[0]) == {-1}


def test_what_shared_memory_cannot_hold_goes_to_a_file(monkeypatch):
    monkeypatch.setattr(posix, "free_bytes", lambda _: 10 << 20)
    with contextlib.closing(Feed()) as feed:
        tickets = [feed.put([np.full(1 << 20, i)], ["float32"]) for i in range(3)]
        assert [ticket.block.file for ticket in tickets] == [0, 1, 1]
        assert [read(feed, ticket)[0][-1] for ticket in tickets] == [0, 1, 2]


@given(st.integers(0, 40), st.integers(1, 8))
def test_every_row_goes_to_one_replica(rows, replicas):
    parts = split_rows(rows, replicas)
    assert [i for start, stop, own in parts if own for i in range(start, stop)] == list(range(rows))
    assert all(stop > start for start, stop, _ in parts)
