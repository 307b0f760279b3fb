"""A large checkpoint is written only as often as the fit can afford, and at every ending."""

import threading
import time
from unittest import mock

import pytest

from checkpointed import at_epoch_end, fail, run
from driving import dense, keras
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.resuming import checkpoint_writer


@pytest.mark.parametrize(("units", "fails"), [(4, False), (200_000, False), (200_000, True)])
def test_short_epochs_do_not_each_pay_for_a_large_checkpoint(units, fails, tmp_path, monkeypatch):
    written, write, clock = [], Folder.write, time.monotonic

    def as_if_slow(folder, record):
        write(folder, record)
        written.append(record.position.epoch)

    # Each write seems to take 10 seconds.
    monkeypatch.setattr(Folder, "write", as_if_slow)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 10 * len(written))
    callbacks = [at_epoch_end(4, fail)] * fails
    run(dense(keras.layers.Dense(units)), tmp_path, epochs=6, callbacks=callbacks)
    assert written == (list(range(1, 7)) if units == 4 else [1, 4 if fails else 6])
    assert archive.read(max(tmp_path.iterdir())).position.epoch == written[-1]


def test_a_write_that_is_stuck_keeps_the_folder_but_not_the_session(monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "_SMALL_BYTES", 0)
    monkeypatch.setattr(checkpoint_writer, "_CLOSING_SECONDS", 0.01)
    began, goes_on, closed = (threading.Event() for _ in range(3))
    context, folder = mock.MagicMock(), mock.Mock(last_bytes=0, close=closed.set)
    context.settings.control.checkpoint_every = context.driver.snapshots.cost = 1
    folder.write = lambda _: began.set() or goes_on.wait(30)
    writer = checkpoint_writer.CheckpointWriter(context)
    writer.open(folder)
    writer.offer(mock.Mock(variables={}))
    writer.write_soon(at_epoch_end=True)
    assert began.wait(30)
    writer.close()
    assert not closed.is_set()
    goes_on.set()
    assert closed.wait(30)
