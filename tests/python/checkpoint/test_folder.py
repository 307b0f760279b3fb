import dataclasses
import multiprocessing
import random
import resource
import signal
import time

import numpy as np
import pytest

from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.errors import CheckpointError


def record(epoch, size=50):
    variables = {"model/0": (np.full(size, epoch, "f4"),)}
    return Record(Position(epoch), 9, False, 1, ["Dense"], [], variables, (None, []), [], {}, {})


def newest(path):
    warnings = []
    folder = Folder(str(path))
    try:
        return folder.read(lambda _, text: warnings.append(text)), warnings
    finally:
        folder.close()


def filled(path, *epochs):
    folder = Folder(str(path))
    for epoch in epochs:
        folder.write(record(epoch))
    folder.close()
    return sorted(path.iterdir())


def test_no_changed_byte_goes_unnoticed(tmp_path):
    _, path = filled(tmp_path, 1, 2)
    whole = path.read_bytes()
    fallbacks = 0
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 0x11]) + whole[i + 1 :])
        found, warnings = newest(tmp_path)
        fallbacks += len(warnings)
        expected = record(1 if warnings else 2)  # Such things as a member's date do not matter.
        np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(expected))
    assert fallbacks > len(whole) / 2


def test_if_all_are_damaged_nothing_starts_again_unasked(tmp_path):
    filled(tmp_path, 1)[0].write_bytes(b"")
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        newest(tmp_path)


def test_a_newer_format_is_refused_and_left(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        files = filled(tmp_path, 1, 2)
    with pytest.raises(CheckpointError, match=f"format version {archive.VERSION + 1}"):
        newest(tmp_path)
    assert sorted(tmp_path.iterdir()) == files


def test_a_write_that_finds_no_room_leaves_the_previous_one(tmp_path):
    files = filled(tmp_path, 1, 2)
    folder, before = Folder(str(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            folder.write(record(3, size=1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        folder.close()
    assert sorted(tmp_path.iterdir()) == files
    assert newest(tmp_path)[0].position.epoch == 2


def test_each_file_has_the_whole_history_though_only_new_epochs_are_encoded(tmp_path):
    folder, logs = Folder(str(tmp_path)), [(epoch, {"loss": epoch / 2}) for epoch in range(4)]
    for history in (logs[:1], logs[:1], logs, logs[:2], [(0, {}), (1, {}), (2, {})], []):
        folder.write(dataclasses.replace(record(1), logs=history))
        assert archive.read(max(tmp_path.iterdir())).logs == history
    folder.close()


def write_until_killed(path):
    signal.alarm(30)
    folder = Folder(str(path))
    folder.read(print)
    while True:
        folder.write(record(7, size=1 << 20))


@pytest.mark.parametrize("seed", range(5))
def test_sigkill_during_a_write_leaves_a_whole_one_and_no_lock(tmp_path, seed):
    filled(tmp_path, 7)
    writer = multiprocessing.get_context("fork").Process(target=write_until_killed, args=[tmp_path])
    writer.start()
    while not (tmp_path / "checkpoint.partial").exists():
        assert writer.is_alive()
    time.sleep(random.Random(seed).uniform(0, 0.05))
    writer.kill()
    writer.join(10)
    found, warnings = newest(tmp_path)
    assert not warnings
    assert set(found.variables["model/0"][0]) == {7}
