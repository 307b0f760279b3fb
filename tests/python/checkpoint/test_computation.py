"""A fit is known by what it computes, in any session, on any backend and with other libraries."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from checkpointed import SGD, Adam, X, Y, at_epoch_end, contents, fail, run, trained
from driving import dense, drive, keras, regression, tf
from kerasfleet.bridge.loading import load_checkpoint
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.resuming import checkpoint_writer, probing

layers, ops = keras.layers, keras.ops


def own_layer(function):
    class Own(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator()

        def call(self, x, training=False):
            return function(x, self.seeds, training)

    return Own()


def with_setting(value):
    class Scaled(layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight((), keras.initializers.Constant(value), trainable=False)

        def call(self, x):
            return x * self.factor

    return Scaled()


def schedule(function):
    class Own(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return function(ops.cast(step, "float32"))

    return SGD(Own())


def with_own_loss(factor):
    class Own(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return factor * super().compute_loss(x, y, y_pred, sample_weight, training)

    return Own


def noisy(*middle, **compiling):
    return dense(*middle, layers.BatchNormalization(), layers.Dropout(0.3), **compiling)


def normal(x, seeds, stddev):
    return x + keras.random.normal(ops.shape(x), stddev=stddev, seed=seeds)


CHANGES = {
    "layer": lambda v: noisy(own_layer(lambda x, *_: x * v)),
    "activation": lambda v: noisy(layers.Dense(3, lambda x: ops.tanh(v * x))),
    "loss": lambda v: noisy(loss=lambda y, pred: ops.abs(y - pred) ** v, optimizer=Adam()),
    "metric": lambda v: dense(metrics=[lambda y, pred: ops.abs(y - v * pred)]),
    "regularizer": lambda v: dense(layers.Dense(3, kernel_regularizer=lambda w: v * ops.sum(w))),
    "constraint": lambda v: dense(layers.Dense(3, kernel_constraint=lambda w: w / v)),
    "schedule": lambda v: dense(optimizer=schedule(lambda s: 0.1 / ops.where(s > 500, v, 1.0))),
    "step": lambda v: dense(cls=with_own_loss(v)),
    "noise": lambda v: dense(own_layer(lambda x, seeds, _: normal(x, seeds, v))),
    "setting": lambda v: dense(with_setting(v)),
}


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(probing.Prober, "libraries", lambda _: "later releases")


def refusal(*args, **kwargs):
    error = run(*args, **kwargs)["error"]
    assert error["kind"] == "checkpoint", error
    return error["message"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.guarantee("same answer") if name == "loss" else ())
        for name in CHANGES
    ],
)
def test_a_change_to_what_the_step_computes_is_another_fit(name, tmp_path, upgrade):
    build = CHANGES[name]
    trained(build(2.0), tmp_path)
    before = contents(tmp_path)
    for _ in range(2):
        assert "computes something else" in refusal(build(3.0), tmp_path, epochs=2)
        assert trained(build(2.0), tmp_path, devices=2)["steps"] == 0
        assert contents(tmp_path) == before
        upgrade()


def test_a_change_that_no_made_up_batch_meets_counts_too(tmp_path):
    def build(limit):
        return dense(own_layer(lambda x, *_: ops.minimum(x, limit)))

    trained(build(1000.0), tmp_path)
    assert "training step" in refusal(build(2000.0), tmp_path)


def test_code_that_runs_only_in_validation_counts_where_there_is_some(tmp_path):
    def build(factor):
        return dense(own_layer(lambda x, _, training: x if training else x * factor))

    given = {"validation": {"kind": "arrays", "value": [X, Y]}}
    trained(build(1.0), tmp_path, **given)
    assert "validation step" in refusal(build(2.0), tmp_path, **given)


def test_a_large_model_is_not_run_and_is_still_known(tmp_path, monkeypatch, upgrade):
    monkeypatch.setattr(probing, "_MOST_WEIGHTS", 1)
    build = CHANGES["layer"]
    trained(build(2.0), tmp_path)
    assert not archive.read(max(tmp_path.iterdir())).identity.computation.was_run
    assert "computes something else" in refusal(build(3.0), tmp_path)
    upgrade()
    assert trained(build(2.0), tmp_path, epochs=2)["steps"] == 3


def test_what_a_callback_sets_before_the_first_trace_is_set_again(tmp_path):
    def script(folder, *more):
        keras.utils.set_random_seed(1)
        factor = [5.0]
        setting = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: factor.insert(0, epoch + 0.5)
        )
        model = dense(own_layer(lambda x, *_: x * factor[0]))
        run(model, folder, epochs=3, callbacks=[setting, *more])
        return model.get_weights()

    script(tmp_path, at_epoch_end(1, fail))
    np.testing.assert_equal(script(tmp_path), script(None))


def test_an_epoch_that_goes_on_with_another_metric_has_only_that_metrics_values(tmp_path):
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, _: step == 1 and fail())
    run(dense(metrics=[lambda y, _: y * 0 + 100]), tmp_path, callbacks=[stop])
    other = dense(metrics=[lambda y, _: y * 0 + 1])
    (logs,) = trained(other, tmp_path, resume="always")["logs"]
    assert logs["lambda"] == 1


def test_another_seed_is_another_fit_unless_kerasfleet_drew_it(tmp_path):
    keras.utils.set_random_seed(1)
    trained(dense(), tmp_path)
    keras.utils.set_random_seed(2)
    assert "set_random_seed() was 1, and is now 2" in refusal(dense(), tmp_path)
    assert trained(dense(), tmp_path, r_state={"drawn_seed": 2})["steps"] == 0


def test_a_finished_fit_of_an_iterator_needs_its_first_batches(tmp_path):
    def outcome(batches):
        return drive("fit", dense(), batches, devices=1, checkpoint=str(tmp_path))

    batches = regression((4, 4, 4))
    assert [outcome(batches)["steps"] for _ in range(2)] == [3, 0]
    error = outcome([batches[0], batches[2], batches[1]])["error"]
    assert "not known to be its own" in error["message"]
    assert 'resume = "always"' in " ".join(error["hints"])


@pytest.mark.tensorflow
def test_a_finished_fit_of_a_shuffled_dataset_goes_by_its_pipeline(tmp_path):
    def outcome(seed, y=Y, factor=1.0):
        rows = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(24, seed)
        data = {"kind": "dataset", "value": rows.map(lambda x, y: (x * factor, y)).batch(8)}
        return drive("fit", dense(), [], data=data, devices=1, checkpoint=str(tmp_path))

    assert [outcome(seed)["steps"] for seed in (None, None, 5)] == [3, 0, 0]
    for other in (outcome(None, -Y), outcome(None, factor=2.0)):
        assert "not known to be its own" in other["error"]["message"]


@pytest.mark.parametrize("earlier_rows", ["", "epoch,loss\n0,9\n1,9\n2,9\n"])
def test_a_log_has_each_epoch_once(earlier_rows, tmp_path):
    (log := tmp_path / "log.csv").write_text(earlier_rows)
    for failing_epoch in (0, 0, 2, None, None):
        logger = keras.callbacks.CSVLogger(log, append=bool(earlier_rows))
        callbacks = [logger, at_epoch_end(failing_epoch, fail)]
        run(dense(), tmp_path / "saved", epochs=4, callbacks=callbacks)
    epochs = [row.partition(",")[0] for row in log.read_text().splitlines()]
    assert epochs == ["epoch", *"012" * bool(earlier_rows), *"0123"]


def test_a_finished_fit_is_loaded_with_its_average_and_goes_on_without(tmp_path):
    def build():
        keras.utils.set_random_seed(1)
        return dense(optimizer=SGD(0.05, use_ema=True))

    for epochs in (1, 1, 2):
        trained(model := build(), tmp_path, epochs=epochs)
        load_checkpoint(loaded := build(), str(tmp_path))
        np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    trained(unbroken := build(), None, epochs=2)
    np.testing.assert_equal(model.get_weights(), unbroken.get_weights())


@pytest.mark.guarantee("never hangs")
def test_a_file_system_that_hangs_does_not_hang_the_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "_WRITING_SECONDS", 0.2)
    answers, has_ended = threading.Event(), threading.Event()
    monkeypatch.setattr(Folder, "write", lambda *_: answers.wait(60) and has_ended.set())
    try:
        outcome = run(model := dense(), tmp_path, epochs=2)
    finally:
        answers.set()
    assert "has not ended in time" in outcome["error"]["message"]
    assert int(model.optimizer.iterations) == 6
    assert has_ended.wait(10)


def in_other_session(backend, folder, epochs):
    """Trains each model of `sessions.py`, with no seed. Returns their steps or their errors."""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    env = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": path, "PYTHONHASHSEED": "random"}
    command = [sys.executable, "-m", "sessions", str(folder), str(epochs)]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


@pytest.mark.timeout(900)
@pytest.mark.tensorflow  # It starts both backends itself.
@pytest.mark.in_full
def test_the_same_script_is_resumed_in_any_session_and_on_either_backend(tmp_path):
    for epochs, backend in enumerate(["tensorflow", "tensorflow", "jax", "jax", "tensorflow"], 1):
        outcomes = in_other_session(backend, tmp_path, epochs)
        assert list(outcomes.values()) == [[3, 3 * epochs]] * 3, (backend, outcomes)
