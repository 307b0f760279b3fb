import dataclasses
import multiprocessing
import random
import resource
import shutil
import signal
import time
import zipfile

import numpy as np
import pytest

from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.r_protocol.errors import CheckpointError


def record(epoch, size=50):
    variables = {"model/0": (np.full(size, epoch, "f4"),)}
    return Record(Position(epoch), 9, False, 1, ["Dense"], [], variables, (None, []), [], {}, {})


def newest(path):
    warnings = []
    folder = Folder(str(path), warnings.append)
    try:
        return folder.read(), warnings
    finally:
        folder.close()


def filled(path, *epochs):
    folder = Folder(str(path), print)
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
    folder, before = Folder(str(tmp_path), print), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(CheckpointError, match="too large"):
            folder.write(record(3, size=1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        folder.close()
    assert sorted(tmp_path.iterdir()) == files
    assert newest(tmp_path)[0].position.epoch == 2


def test_each_file_has_the_whole_history_though_only_new_epochs_are_encoded(tmp_path):
    folder, logs = (
        Folder(str(tmp_path), print),
        [(epoch, {"loss": epoch / 2}) for epoch in range(4)],
    )
    for history in (logs[:1], logs[:1], logs, logs[:2], [(0, {}), (1, {}), (2, {})], []):
        folder.write(dataclasses.replace(record(1), logs=history))
        assert archive.read(max(tmp_path.iterdir())).logs == history
    folder.close()


def write_until_killed(path):
    signal.alarm(30)
    folder = Folder(str(path), print)
    folder.read()
    while True:
        folder.write(record(7, size=1 << 20))


@pytest.mark.parametrize("seed", range(5))
def test_sigkill_during_a_write_leaves_a_whole_one_and_no_lock(tmp_path, seed):
    filled(tmp_path, 7)
    writer = multiprocessing.get_context("fork").Process(target=write_until_killed, args=[tmp_path])
    writer.start()
    while not any(tmp_path.glob("*.partial")):
        assert writer.is_alive()
    time.sleep(random.Random(seed).uniform(0, 0.05))
    writer.kill()
    writer.join(10)
    found, warnings = newest(tmp_path)
    assert not warnings
    assert set(found.variables["model/0"][0]) == {7}
    assert all(path.suffix == ".zip" for path in filled(tmp_path, 8))


def test_only_what_is_proven_ours_is_removed_or_renamed(tmp_path):
    names = ["frozen-backbone.zip", f"frozen-{'0' * 16}-a.zip", "checkpoint-000007.zip"]
    names += ["checkpoint-1.zip", "superseded-000001.zip", "checkpoint.partial", ".lock"]
    for name in names:
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("manifest.json", '{"version": 1}')
    theirs = {name: (tmp_path / name).read_bytes() for name in names}
    assert newest(tmp_path) == (None, [])
    filled(tmp_path, 1, 2, 3)
    folder = Folder(str(tmp_path), print)
    folder.supersede()
    folder.write(record(4))
    folder.close()
    assert {name: (tmp_path / name).read_bytes() for name in names} == theirs
    assert len(list(tmp_path.iterdir())) == len(names) + 1
    assert newest(tmp_path)[0].position.epoch == 4


def test_a_deleted_folder_is_made_again_and_locked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Folder("saved", print)
    folder.write(record(1))
    shutil.rmtree("saved")
    monkeypatch.chdir("/")
    assert not folder.has_checkpoint
    folder.write(record(2))
    assert folder.has_checkpoint
    with pytest.raises(CheckpointError, match="Another fit is using"):
        Folder(str(tmp_path / "saved"), print)
    folder.close()
    assert newest(tmp_path / "saved")[0].position.epoch == 2


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_folder_that_another_fit_has_taken_is_left_alone(tmp_path, has_ended):
    path = tmp_path / "saved"
    ours = Folder(str(path), print)
    ours.write(record(1))
    shutil.rmtree(path)
    theirs = Folder(str(path), print)
    if has_ended:
        theirs.write(record(5))
        theirs.close()
    before = sorted(path.iterdir())
    for epoch in (2, 3):
        with pytest.raises(CheckpointError, match="Another fit has taken"):
            ours.write(record(epoch))
    assert not ours.has_checkpoint
    ours.close()
    assert sorted(path.iterdir()) == before
    theirs.close()


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "saved").touch()
    with pytest.raises(CheckpointError, match="a file is in the way"):
        Folder(str(tmp_path / "saved"), print)


def test_a_diverged_checkpoint_of_an_earlier_release_is_passed_over(tmp_path):
    folder = Folder(str(tmp_path), print)
    folder.write(record(1))
    folder.write(dataclasses.replace(record(2), variables={"model/0": (np.array([np.nan]),)}))
    folder.close()
    found, (warning,) = newest(tmp_path)
    assert (found.position.epoch, "not finite" in warning) == (1, True)
