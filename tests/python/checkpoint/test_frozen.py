import dataclasses
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.r_protocol.errors import CheckpointError

LARGE = np.arange(1 << 21, dtype="f4")


def record(epoch, large=LARGE):
    trained = np.full(9, epoch, "f4")
    variables = {"model/0": (large,), "model/1": (trained,)}
    best = {"0": [large.copy(), trained]}
    plain = Record(Position(epoch), 9, False, 1, ["Dense"], [], variables, (None, []), [], {}, best)
    return dataclasses.replace(plain, frozen=frozenset({"model/0"}))


def write(path, *records):
    folder = Folder(str(path), print)
    folder.read()
    for each in records:
        folder.write(each)
    folder.close()


def assert_opens_as(path, expected):
    warnings = []
    folder = Folder(str(path), warnings.append)
    try:
        found = folder.read()
    finally:
        folder.close()
    np.testing.assert_equal(found.variables, expected.variables)
    np.testing.assert_equal(found.callback_arrays, expected.callback_arrays)
    return warnings


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_after_the_first_a_checkpoint_costs_what_has_changed(tmp_path):
    folder = Folder(str(tmp_path), print)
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
    write(tmp_path, record(3), record(4))  # A resumed fit writes the harmed one again.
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


def test_a_resumed_fit_reuses_the_files(tmp_path):
    write(tmp_path, record(1))
    first = {path: path.stat().st_mtime_ns for path in tmp_path.glob("frozen-*")}
    write(tmp_path, record(2), record(3), record(4))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("frozen-*")} == first
    assert assert_opens_as(tmp_path, record(4)) == []


def test_each_file_is_opened_once_however_many_weights_it_has(tmp_path, monkeypatch):
    variables = {f"model/{i}": (part,) for i, part in enumerate(np.split(LARGE, 64))}
    many = dataclasses.replace(record(1), variables=variables, frozen=frozenset(variables))
    write(tmp_path, many)
    opened, open_zip = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda path: opened.append(path.name) or open_zip(path))
    assert assert_opens_as(tmp_path, many) == []
    assert sum(name.startswith("frozen") for name in opened) == 2


@pytest.mark.parametrize("megabytes", [12, 16.5], ids=["one copy fits", "two, but no more"])
def test_on_a_tight_disk_one_copy_does(tmp_path, megabytes):
    code = "import sys, test_frozen as t; t.on_a_tight_disk(sys.argv[1])"
    mount = f'mount -t tmpfs -o size={int(megabytes * 1024)}k none "$2" && exec "$0" -c "$1" "$2"'
    command = ["unshare", "-rm", "sh", "-c", mount, sys.executable, code, str(tmp_path)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


def on_a_tight_disk(path):
    def with_a_megabyte(epoch):
        variables = {**record(epoch).variables, "model/2": (np.full(1 << 18, epoch, "f4"),)}
        return dataclasses.replace(record(epoch), variables=variables)

    for epochs in ((1, 2), (3, 4)):
        write(path, *map(with_a_megabyte, epochs))
        assert assert_opens_as(path, with_a_megabyte(epochs[1])) == []
        assert len(list(Path(path).glob("frozen-*"))) == 1
