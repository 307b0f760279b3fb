"""A large model is written only when something can look at it, and its checkpoints on a thread."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from checkpointed import X, Y, run, trained
from driving import assert_same_weights, dense, fit, keras, kill_trainer, regression, twins
from kerasfleet.backends.choose import backend_of
from kerasfleet.batches.batch import Signature
from kerasfleet.checkpoint import archive
from kerasfleet.engine import snapshots
from kerasfleet.engine.mirror import Mirror
from kerasfleet.jobs.passes import Passes
from kerasfleet.program.backend import Target
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.resuming import checkpoint_writer
from kerasfleet.supervisor.host import Host
from kerasfleet.wire.protocol import Kind, TensorType

callbacks = keras.callbacks
VALIDATION = {"kind": "arrays", "value": [X[:8], Y[:8]], "batch_size": 8}


@pytest.fixture
def updates(monkeypatch):
    """Has every model count as large. Lists the steps of each snapshot that is put into one."""
    steps, update = [], Mirror.update_model

    def noting(mirror):
        steps.append(mirror._driver.steps_held)
        update(mirror)

    monkeypatch.setattr(Host, "cheap_snapshot_bytes", 0)
    monkeypatch.setattr(snapshots.Snapshots, "cost", 1e4)
    monkeypatch.setattr(checkpoint_writer, "_SMALL_BYTES", 0)
    monkeypatch.setattr(Mirror, "update_model", noting)
    return steps


@pytest.fixture
def at_fourth_epoch(monkeypatch):
    def arrange(act):
        def beginning(passes, this, begin=Passes.begin):
            if this.epoch == 3:
                act()
            return begin(passes, this)

        monkeypatch.setattr(Passes, "begin", beginning)

    return arrange


def build():
    return dense(keras.layers.Dense(5000), keras.layers.Dropout(0.2), metrics=["mae"])


def blind_callbacks(path):
    plateau = callbacks.ReduceLROnPlateau(patience=1, min_delta=9)
    return [plateau, callbacks.EarlyStopping(patience=4, min_delta=9), callbacks.CSVLogger(path)]


@pytest.mark.guarantee("same answer")
def test_epochs_that_nothing_looks_at_give_what_fit_gives(updates, tmp_path):
    model, reference = twins(lambda: dense(keras.layers.Dense(5000), metrics=["mae"]))
    given = {"epochs": 9, "validation": dict(VALIDATION), "seed": None}
    outcome = trained(model, None, callbacks=blind_callbacks(tmp_path / "ours"), **given)
    assert updates == [3, 3, 15]  # A validation's step is traced with the model up to date.
    given = {"epochs": 9, "validation_data": (X[:8], Y[:8]), "shuffle": False, "verbose": 0}
    history = reference.fit(
        X, Y, 8, callbacks=blind_callbacks(tmp_path / "theirs"), **given
    ).history
    for name, values in history.items():
        assert [logs[name] for logs in outcome["logs"]] == pytest.approx(values, rel=1e-4)
    assert_same_weights(model, reference, 1e-4)


class Peeking(keras.metrics.MeanAbsoluteError):
    pass


@pytest.mark.parametrize(
    ("given", "compiling"),
    [
        ({"callbacks": [callbacks.LambdaCallback()]}, {}),
        (
            {"callbacks": [callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)]},
            {},
        ),
        ({"callbacks": [type("EarlyStopping", (callbacks.History,), {})()]}, {}),
        ({"data": {"kind": "iterator", "value": iter([(X[:8], Y[:8])] * 9), "steps": 3}}, {}),
        ({}, {"metrics": [Peeking()]}),
    ],
)
def test_whatever_could_look_at_the_model_finds_it_up_to_date(given, compiling, updates):
    trained(dense(**compiling), None, epochs=3, **given)
    assert updates == [3, 6, 9]


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param((Kind.TEST, "begin"), marks=pytest.mark.guarantee("work is kept")),
        (Kind.TEST, "end"),
        (Kind.TRAIN, "begin"),
        (Kind.TRAIN, "end"),
    ],
)
def test_an_interrupt_between_snapshots_resumes_to_the_bit(moment, updates, monkeypatch, tmp_path):
    def arguments():
        return {
            "epochs": 5,
            "validation": dict(VALIDATION),
            "callbacks": blind_callbacks(os.devnull),
        }

    (model, unbroken), original = twins(build), getattr(Passes, moment[1])
    expected = trained(unbroken, None, **arguments())

    def interrupting(passes, this):
        yield from original(passes, this)
        if (this.kind, this.epoch) == (moment[0], 2):
            raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(Passes, moment[1], interrupting)
        updates.clear()
        broken = run(model, tmp_path, **arguments())
    assert (broken["status"], updates) == ("interrupted", [3, 3, broken["steps"]])
    model, _ = twins(build)
    resumed = trained(model, tmp_path, **arguments())
    assert resumed["steps"] == 15 - broken["steps"]
    assert resumed["logs"] == expected["logs"]
    assert_same_weights(model, unbroken, tolerance=0)


@pytest.mark.parametrize(
    "restarts", [pytest.param(1, marks=pytest.mark.guarantee("work is kept")), 0]
)
def test_a_crash_replays_several_epochs_or_else_they_leave_the_history(
    restarts, updates, at_fourth_epoch, tmp_path
):
    model, reference = twins(build)
    expected = trained(reference, None, epochs=5 if restarts else 1)
    control = {"isolation": "process", "max_restarts": restarts}
    at_fourth_epoch(kill_trainer)
    outcome = run(model, tmp_path, epochs=5, control=control)
    assert len(outcome["incidents"]) == 1
    assert (outcome["steps"], outcome["logs"]) == (expected["steps"], expected["logs"])
    assert model.history.history["loss"] == [logs["loss"] for logs in expected["logs"]]
    assert_same_weights(model, reference, tolerance=0)
    assert archive.read(max(tmp_path.iterdir())).position.epoch == len(expected["logs"])


def test_the_fit_goes_on_while_a_checkpoint_is_written(
    updates, at_fourth_epoch, monkeypatch, tmp_path
):
    later_epoch, waits, sync = threading.Event(), [], os.fsync
    at_fourth_epoch(later_epoch.set)
    monkeypatch.setattr(os, "fsync", lambda fd: waits.append(later_epoch.wait(30)) or sync(fd))
    threads, model = threading.active_count(), build()
    trained(model, tmp_path, epochs=4)
    assert set(waits) == {True}
    assert threading.active_count() == threads
    first, last = map(archive.read, sorted(tmp_path.iterdir()))
    assert (first.position.epoch, first.variables["optimizer/0"][0]) == (1, 3)
    np.testing.assert_array_equal(last.variables["model/0"][0], model.get_weights()[0])


@pytest.mark.on_both
def test_fresh_slots_take_no_memory_in_the_session_and_fit_can_use_them():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    fit(dense(optimizer="adam"), regression([2]), 1)  # The backend then has what it needs once.
    model = dense(keras.layers.Dense(4000), keras.layers.Dense(4000), optimizer="adam")
    signature = Signature([0, 1], tuple(TensorType("float32", (2, n)) for n in (4, 2)))
    target, before = Target(False, False, False, False, "auto", True), resident()
    Program(model, backend_of(model), target, None, Notices()).trace_signature(
        Kind.TRAIN, signature
    )
    assert resident() - before < 4 * model.count_params()  # The slots are twice that.
    model.train_on_batch(*regression([2])[0])
    assert np.any(max(model.optimizer.variables, key=lambda v: np.prod(v.shape)).numpy())


@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn", "bfloat16", "float64"])
def test_a_snapshots_size_goes_by_the_variables_types(dtype):
    assert TensorType(dtype, (3, 5)).nbytes == np.zeros((3, 5), dtype).nbytes
