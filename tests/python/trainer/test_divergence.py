"""A bad step is found where no replay can be relied on, and whatever the model's size or layout."""

import numpy as np
import pytest

from driving import (
    assert_same_weights,
    dense,
    drive,
    keras,
    one_device,
    regression,
    tf,
    twins,
)
from kerasfleet.engine import divergences, snapshots


def with_infinity_at(step, count=12):
    batches = regression((6,) * count)
    batches[step - 1][0][2, 1] = np.inf
    return batches


def assert_stops_at(step, build, batches, control=None, **arguments):
    model, reference = twins(build)
    outcome = drive("fit", model, batches, control, **{"devices": 2, **arguments})
    assert outcome["error"]["kind"] == "divergence", outcome["error"]
    assert (outcome["divergence"]["step"], outcome["steps"]) == (step, step - 1)
    assert outcome["divergence"]["rows"] == [3]
    one_device(reference, batches[: step - 1])
    assert_same_weights(model, reference)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The devices watch each step from the start, and no replay may be used to find the step."""
    monkeypatch.setattr(divergences, "replay_repeats", lambda *_: False)
    monkeypatch.delattr(divergences.Divergences, "_search_for_bad_step")


@pytest.mark.guarantee("work is kept")
@pytest.mark.parametrize("step", [2, 12])
def test_devices_that_watch_each_step_tell_the_bad_one(as_on_a_gpu, step):
    assert_stops_at(step, dense, with_infinity_at(step))


@pytest.mark.tensorflow
def test_a_step_that_xla_compiles_is_watched(as_on_a_gpu):
    assert_stops_at(7, lambda: dense(jit_compile=True), with_infinity_at(7), devices=1)


@pytest.mark.jax
def test_weights_that_are_divided_among_devices_are_watched(as_on_a_gpu):
    def build():
        return dense(keras.layers.Dense(301))

    assert_stops_at(5, build, with_infinity_at(5), {"shard": True}, devices=3)


def test_an_epoch_that_would_end_without_a_snapshot_finds_its_bad_step(monkeypatch):
    monkeypatch.setattr(snapshots.Snapshots, "is_costly", lambda _: True)
    batches = with_infinity_at(10)
    arrays = list(map(np.concatenate, zip(*batches, strict=True)))
    data = {"kind": "arrays", "value": arrays, "batch_size": 6, "steps": 4}
    assert_stops_at(10, dense, batches, data=data, epochs=3)


@pytest.mark.tensorflow
def test_a_step_with_noise_that_no_replay_repeats_is_watched_from_the_start():
    class Noisy(keras.layers.Layer):
        def call(self, x):
            is_marked = keras.ops.max(x) > 100
            draw = tf.random.uniform(())
            return x * tf.where(is_marked & (draw < 2), np.inf, 1.0)

    def build():
        model = keras.Sequential([keras.Input((4,)), Noisy(), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        return model

    batches = regression((6,) * 8)
    batches[4][0][0, 0] = 1000
    model, reference = twins(build)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(divergences.Divergences, "_search_for_bad_step")
        outcome = drive("fit", model, batches, devices=1)
    assert outcome["divergence"]["step"] == 5
    one_device(reference, batches[:4])
    assert_same_weights(model, reference)
