"""Real links on loopback, without trainers."""

import contextlib
import dataclasses
import os
import pickle
import socket
import time

import numpy as np
import pytest

from kerasfleet.cluster.gate import job_key
from kerasfleet.cluster.link import Link
from kerasfleet.cluster.membership import Cluster
from kerasfleet.wire.codec import Plain


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()


@pytest.fixture
def link(address):
    cluster = Cluster(0, 3, "127.0.0.1", address, "job", frozenset({"127.0.0.1"}))
    with contextlib.ExitStack() as stack:
        yield lambda rank, key=b"ours": stack.enter_context(
            contextlib.closing(Link(dataclasses.replace(cluster, rank=rank), key, timeout=30))
        )


def heard(link, count):
    deadline = time.monotonic() + 20
    while len(link.inbox) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return list(link.inbox)


def test_all_hear_all_in_one_order_and_then_nothing_listens(link, address):
    links = []
    for rank in (1, 0, 2):
        links.append(link(rank))
        for number in range(50):
            links[-1].post({"type": "offer", "number": number})
    first, *others = (heard(each, 150) for each in links)
    assert others == [first, first]
    assert [m["number"] for m in first if m["from"] == 2] == list(range(50))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address, 5)

    links[2].close()
    assert heard(links[0], 151)[-1] == {
        "type": "lost",
        "from": 2,
        "reason": "its connection closed",
    }


def test_only_the_jobs_own_workers_get_in(link, address):
    first = link(0)
    first.post({"type": "offer"})
    with socket.create_connection(address, 5) as stranger:
        stranger.sendall(pickle.dumps("x" * 100)[:52])
        assert len(b"".join(iter(lambda: stranger.recv(99), b""))) == 16  # the challenge alone
    other_job = link(1, key=b"theirs")
    other_job.post({"type": "end"})
    assert heard(other_job, 1)[0]["type"] == "refused"
    assert heard(link(1), 1) == list(first.inbox) == [{"type": "offer", "from": 0}]


def test_the_key_is_the_users_and_the_jobs_own(tmp_path):
    key = job_key({}, str(tmp_path / "a"), "1")
    assert key == job_key({}, str(tmp_path / "a"), "1")
    assert key not in (job_key({}, str(tmp_path / "a"), "2"), job_key({}, str(tmp_path / "b"), "1"))
    assert [os.stat(path).st_mode & 0o77 for path in (tmp_path / "a").iterdir()] == [0]
    env = {"KERASFLEET_SECRET": "shared"}
    assert job_key(env, str(tmp_path / "a"), "1") == job_key(env, str(tmp_path / "b"), "1")


def test_arrays_cross_with_their_types():
    arrays = [np.array(1.5, "f2"), np.zeros((0, 2), "i8"), np.arange(6).reshape(2, 3).T]
    arrays.append(np.array([[b"\xff", b""]], object))
    for sent, received in zip(arrays, Plain().decode(Plain().encode(arrays)), strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
