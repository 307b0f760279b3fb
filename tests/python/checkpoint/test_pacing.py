"""A large checkpoint is written only as often as the fit can afford, and at every ending."""

import time

import pytest

from checkpointed import at_epoch_end, fail, run
from driving import dense, keras
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder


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
