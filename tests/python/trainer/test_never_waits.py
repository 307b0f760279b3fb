"""What keeps GPUs busy, on CPUs that are told that they have memory to spare."""

import time

import numpy as np
import pytest

from driving import (
    assert_same_weights,
    dense,
    fit,
    keras,
    one_device,
    patched_trainer,
    regression,
    twins,
)
from kerasfleet.arrays import bundles
from kerasfleet.backends.room import Room
from kerasfleet.engine import snapshots
from kerasfleet.engine.driver import Driver
from kerasfleet.hosts import near
from kerasfleet.jobs import tally

# The first trainer sends one piece of a snapshot. It then waits for the file "go", and does `ACT`.
HOLDING_BACK = """
import os, time
from kerasfleet.backends.room import Room
from kerasfleet.wire.channel import Channel
from kerasfleet.wire.protocol import Piece
Room.has, send, pieces = lambda *_: True, Channel.send_whole, []
def send_whole(channel, message):
    if isinstance(message, Piece) and len(pieces) == 1 and not os.path.exists("held"):
        open("held", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        ACT
    pieces.extend([1] * isinstance(message, Piece))
    send(channel, message)
Channel.send_whole = send_whole
"""


@pytest.mark.parametrize(
    ("act", "incidents"),
    [
        pytest.param("pass", [], marks=pytest.mark.guarantee("every batch once")),
        pytest.param("os._exit(1)", ["crash"], marks=pytest.mark.guarantee("every batch once")),
        pytest.param("time.sleep(600)", ["stall"], marks=pytest.mark.in_full),
    ],
)
def test_steps_go_on_while_a_snapshot_is_sent(act, incidents, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(near, "script_command", patched_trainer(HOLDING_BACK.replace("ACT", act)))
    monkeypatch.setattr(snapshots, "snapshot_due", lambda _, commands, *__: commands == 8)
    monkeypatch.setattr(tally, "_LARGE_BYTES", 0)  # So the model shows each snapshot.
    model, reference = twins(lambda: dense(*(keras.layers.Dense(200) for _ in range(3))))
    batches, seen = [(x / 10, y) for x, y in regression([6] * 40)], {}

    def drawing():
        for number, batch in enumerate(batches):
            if number == 25:  # With `prefetch`, the trainer has run all but two of the steps.
                assert (tmp_path / "held").exists()
                (tmp_path / "go").touch()
            time.sleep(0.02)
            seen[int(np.asarray(model.optimizer.iterations))] = model.get_weights()
            yield batch

    control = {"isolation": "process", "prefetch": 2, "step_timeout": 2}
    outcome = fit(model, drawing(), 2, control=control)
    assert [incident["kind"] for incident in outcome["incidents"]] == incidents
    steps = 0 if incidents else sorted(seen)[1]  # The snapshot is of the moment that was asked for.
    if steps:
        one_device(reference, batches[:steps])
        for ours, theirs in zip(seen[steps], reference.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    one_device(reference, batches[steps:])
    assert_same_weights(model, reference, 1e-4)


@pytest.mark.jax
@pytest.mark.parametrize("batch_size", [7, 200])  # in a compiled loop, and not
def test_an_array_on_the_devices_changes_no_bit(batch_size, monkeypatch):
    from kerasfleet.backends.jax.running.resident import Resident

    rng, picks, pick = np.random.default_rng(1), [], Resident.pick
    arrays = [np.asfortranarray(rng.normal(size=(1400, 800))), rng.normal(size=(1400, 1))]
    monkeypatch.setattr(Resident, "pick", lambda *given: picks.append(1) or pick(*given))

    def trained():
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((800,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        data = {"kind": "arrays", "value": arrays, "batch_size": batch_size, "shuffle": True}
        fit(model, [], 3, data=data, epochs=2, seed=1)
        return model

    from_the_host = trained()
    assert not picks
    monkeypatch.setattr(Room, "has", lambda *_: True)
    assert_same_weights(trained(), from_the_host, tolerance=0)
    assert picks


def test_steps_are_timed_and_bundled_under_a_coarse_clock(monkeypatch):
    """Before Python 3.13, `time.monotonic` ticks every 15.6 ms on Windows."""
    clock, room, timed = time.monotonic, bundles.room, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() // 0.0156 * 0.0156)
    monkeypatch.setattr(bundles, "room", lambda *given: timed.append(given[0]) or room(*given))
    submit, sizes = Driver.submit, []
    monkeypatch.setattr(Driver, "submit", lambda *given: sizes.append(given[2]) or submit(*given))
    fit(dense(), regression([4] * 300), 1)
    known = timed[next(i for i, seconds in enumerate(timed) if seconds) :]
    assert all(known)
    assert len(sizes) < 300
