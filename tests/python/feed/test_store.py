import contextlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kerasfleet.arrays.values import PickedRows
from kerasfleet.feed import store
from kerasfleet.feed.runs import split_rows
from kerasfleet.feed.store import Blocks, Feed
from kerasfleet.system import posix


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


def lasting(feed, whole):
    routine = feed.lasting_array(whole.shape, whole.dtype.name)
    with pytest.raises(StopIteration) as end:
        [next(routine) for _ in range(1000)]
    if (array := end.value.value) is not None:
        array[...] = whole
    return array


@given(arrays.arrays("i4", arrays.array_shapes()), st.lists(st.integers(0, 99), min_size=1))
def test_picked_rows_come_back_cast_while_other_batches_come_and_go(whole, numbers):
    rows = np.array(numbers) % len(whole)
    with contextlib.closing(Feed()) as feed:
        picked = PickedRows(lasting(feed, whole), rows)
        ticket = feed.put([picked, rows], ["float64", "int32"])
        for _ in range(3):
            feed.release(feed.put([np.ones(1 << 20)], ["float32"]))
        assert read(feed, ticket)[0].dtype == "float64"
        np.testing.assert_equal(read(feed, ticket), [whole[rows], rows])


@pytest.mark.parametrize("free", [[10 << 20], [1 << 30, 1 << 30, 0]], ids=["at once", "midway"])
def test_a_lasting_array_that_finds_no_room_keeps_none(free, monkeypatch):
    answers = iter(free)
    monkeypatch.setattr(posix, "free_bytes", lambda _: next(answers))
    with contextlib.closing(Feed()) as feed:
        assert lasting(feed, np.zeros((40, 1 << 20), "u1")) is None
        assert [os.fstat(fd).st_size for fd in feed.fds] == [0, 0]


def test_batches_go_to_the_disk_before_they_force_a_large_snapshot(monkeypatch):
    monkeypatch.setattr(store, "_MEMORY_BUDGET", 8 << 20)
    with contextlib.closing(Feed()) as feed:
        tickets = [feed.put([np.full(1 << 20, i)], ["float32"]) for i in range(4)]  # 4 MB each
        assert [ticket.block.file for ticket in tickets] == [0, 0, 1, 1]
        assert [feed.view(ticket, 0)[0] for ticket in tickets] == [0, 1, 2, 3]
        assert [feed.is_full(snapshot << 20) for snapshot in (1, 4, 5)] == [True, True, False]
        monkeypatch.setattr(posix, "free_bytes", lambda _: 1 << 20)
        assert feed.is_full(5 << 20)


def test_batches_go_to_the_disk_on_windows_too(monkeypatch):
    monkeypatch.setattr(store, "_MEMORY_BUDGET", 1 << 20)
    monkeypatch.setattr(posix, "AVAILABLE", False)
    with contextlib.closing(Feed()) as feed:
        feed.put([np.zeros(1 << 20)], ["float32"])
        assert not feed.is_full(2 << 20)
