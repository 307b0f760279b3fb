"""The session reads packets among any noise, and takes from them only what it has asked for."""

import json
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerasfleet.arrays.values import Role
from kerasfleet.far.answers import ANSWERS, TrainersCodec
from kerasfleet.far.packets import GarbledError, Packer, Stream, Unpacker
from kerasfleet.launcher.expectations import Expectations, UnaskedError
from kerasfleet.launcher.machine import LauncherError, Machine
from kerasfleet.wire import protocol
from kerasfleet.wire.channel import Assembler, as_bytes
from kerasfleet.wire.protocol import Done, Read, Reading, TensorType

TOKEN = b"0123456789abcdef"


@given(st.lists(st.tuples(st.binary(max_size=40), st.binary(max_size=40))), st.integers(1, 70))
def test_packets_come_whole_among_noise_however_they_are_cut(pairs, size):
    packer, unpacker = Packer(TOKEN), Unpacker(TOKEN)
    data = b"".join(noise + packer.pack(Stream.MAIN, 1, payload) for noise, payload in pairs)
    found = [p for at in range(0, len(data), size) for p in unpacker.unpack(data[at : at + size])]
    assert found == [(Stream.MAIN, 1, payload) for _, payload in pairs]
    assert unpacker.stray == b"".join(noise for noise, _ in pairs)


@given(st.data())
def test_a_changed_byte_never_gives_a_wrong_packet(data):
    packer, payloads = Packer(TOKEN), [b"one", b"two", b"three" * 20000]
    packets = [packer.pack(Stream.MAIN, 1, payload) for payload in payloads]
    stream = bytearray(b"".join(packets))
    stream[data.draw(st.integers(0, len(packets[0]) - 2))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(GarbledError):
        next(Unpacker(TOKEN).unpack(bytes(stream)))


def read(sent, question=Read()):  # noqa: B008
    """What the session makes of these bytes, after it has asked about a weight of 1,000 values."""
    weight = protocol.Variable("w", TensorType("float32", (1000,)), Role.SHARED, False)
    step = protocol.Step(0, protocol.Kind.TRAIN, b"", (), (weight,), frozenset(), "")
    expected = Expectations()
    expected.ask(protocol.Load(step))
    expected.answer(Done(0))
    if question:
        expected.ask(question)
    assembler = Assembler(ANSWERS, expected.check_answer_size)
    while size := min(len(sent), assembler.space.nbytes):
        assembler.space[:size], sent = sent[:size], sent[size:]
        assembler.advance(size)
    return list(map(expected.answer, assembler.take()))


def written(message):
    return b"".join(as_bytes(TrainersCodec(), message))


def framed(first, *frames):
    sizes = struct.pack(f"<{2 + len(frames)}Q", len(first), len(frames), *map(len, frames))
    return b"".join([sizes, first, *frames])


def test_an_answer_arrives_as_a_local_one_would():
    values = {"w": (np.arange(1000, dtype="f4"),)}
    (done,) = read(written(Done(1, Reading(values, 0, (np.array(2.0),), 5), printed=(("a", "b"),))))
    np.testing.assert_array_equal(done.result.values["w"][0], values["w"][0], strict=True)
    assert (done.result.outputs, done.result.steps_held, done.printed) == ((2,), 5, (("a", "b"),))


def test_nothing_that_comes_back_runs_code(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (tmp_path / "ran", "w")

    attempts = [
        framed(pickle.dumps(Opens())),
        framed(json.dumps({".record": "open", "file": str(tmp_path / "ran")}).encode()),
        framed(json.dumps({".frame": 1, "dtype": "object", "shape": [1]}).encode(), bytes(8)),
    ]
    for attempt in attempts:
        with pytest.raises((ValueError, KeyError)):
            read(attempt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("sent", "question"),
    [
        (struct.pack("<2Q", 1 << 40, 0), Read()),
        (struct.pack("<2Q", 2, 1 << 30), Read()),
        (struct.pack("<3Q", 2, 1, 1 << 26) + b"{}", Read()),
        (written(Done(0)), None),
        (written(protocol.Reset(1)), Read()),
        (written(Done(0, Reading({"other": (np.zeros(1000),)}, None, ()))), Read()),
        (written(Done(0, Reading({"w": (np.zeros(999),)}, None, ()))), Read()),
    ],
    ids=["long", "many frames", "large frame", "unasked", "wrong kind", "wrong key", "wrong shape"],
)
def test_what_was_not_asked_for_is_refused(sent, question):
    with pytest.raises(UnaskedError):
        read(sent, question)


@pytest.mark.parametrize(
    ("backend", "version", "is_good"),
    [
        ("jax", "1.2.3", True),
        ("jax", "1.2.10", True),
        ("jax", "1.2.2", False),
        ("jax", "1.3.3", False),
        ("tensorflow", "1.2.0", True),
        ("tensorflow", "1.1.3", False),
    ],
)
def test_only_a_release_that_can_read_the_step_is_taken(backend, version, is_good, monkeypatch):
    monkeypatch.setattr(Machine, "own_version", "1.2.3")
    try:
        Machine(backend, "box", "python", version, 0, "", "").check()
    except LauncherError as error:
        hints = error.hints
    else:
        hints = ()
    assert ['==1.2.3" "numpy<=' in hint for hint in hints] == [True] * (not is_good)
