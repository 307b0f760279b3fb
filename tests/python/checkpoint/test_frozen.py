import dataclasses

import numpy as np
import pytest

from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.errors import CheckpointError

LARGE = np.arange(1 << 21, dtype="f4")


def record(epoch, large=LARGE):
    trained = np.full(9, epoch, "f4")
    variables = {"model/0": (large,), "model/1": (trained,)}
    best = {"0": [large.copy(), trained]}
    plain = Record(Position(epoch), 9, False, 1, ["Dense"], [], variables, (None, []), [], {}, best)
    return dataclasses.replace(plain, frozen=frozenset({"model/0"}))


def write(path, *records):
    folder = Folder(str(path))
    folder.read(print)
    for each in records:
        folder.write(each)
    folder.close()


def assert_opens_as(path, expected):
    warnings, folder = [], Folder(str(path))
    try:
        found = folder.read(lambda _, text: warnings.append(text))
    finally:
        folder.close()
    np.testing.assert_equal(found.variables, expected.variables)
    np.testing.assert_equal(found.best_weights, expected.best_weights)
    return warnings


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_after_the_first_a_checkpoint_costs_what_has_changed(tmp_path):
    folder = Folder(str(tmp_path))
    folder.write(record(1))
    first = {path: path.stat().st_mtime_ns for path in tmp_path.glob("frozen-*")}
    for epoch in (2, 3, 4):
        folder.write(record(epoch))
    folder.close()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("frozen-*")} == first
    assert all(path.stat().st_size < 5000 for path in tmp_path.glob("checkpoint-*"))
    assert assert_opens_as(tmp_path, record(4)) == []


@pytest.mark.parametrize("harm", [damage, lambda path: path.unlink()])
@pytest.mark.parametrize("copy", "ab")
def test_one_damaged_file_costs_no_checkpoint(tmp_path, harm, copy):
    write(tmp_path, record(1), record(2))
    harm(next(tmp_path.glob(f"frozen-*-{copy}.zip")))
    assert bool(assert_opens_as(tmp_path, record(2))) == (copy == "a")
    write(tmp_path, record(3), record(4))  # A resumed fit does not rely on the harmed pair.
    damage(next(tmp_path.glob("frozen-*-a.zip")))
    assert assert_opens_as(tmp_path, record(4))
    assert len(list(tmp_path.iterdir())) == 4


def test_damage_to_both_copies_is_noticed(tmp_path):
    write(tmp_path, record(1))
    for path in tmp_path.glob("frozen-*"):
        damage(path)
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        assert_opens_as(tmp_path, record(1))


def test_a_frozen_weight_that_a_callback_has_set_is_stored_again(tmp_path):
    write(tmp_path, record(1), record(2, LARGE + 1))
    assert assert_opens_as(tmp_path, record(2, LARGE + 1)) == []
    max(tmp_path.glob("checkpoint-*")).write_bytes(b"")
    assert assert_opens_as(tmp_path, record(1))
