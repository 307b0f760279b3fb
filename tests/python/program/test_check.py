"""What can be neither split nor given the whole batch is found, and named."""

import numpy as np
import pytest

from driving import (
    assert_same_answer,
    assert_same_weights,
    dense,
    drive,
    fit,
    keras,
    regression,
    tf,
    twins,
)
from kerasfleet.backends.tensorflow.rows.check import Check

layers, ops = keras.layers, keras.ops


def centring():
    return layers.Lambda(lambda x: x - ops.mean(x, 0), name="centre")


def opaque():
    """Works row by row, in a way that no rule knows, so that the check has to run."""
    return layers.Lambda(lambda x: tf.map_fn(tf.tanh, x), output_shape=(6,))


@pytest.mark.parametrize("job", ["fit", "evaluate", "predict"])
def test_a_layer_that_mixes_rows_is_named(job):
    batches = [batch[: 1 if job == "predict" else 2] for batch in regression()]
    model = dense(opaque(), centring(), layers.Dense(3))
    (warning,) = drive(job, model, batches, devices=2)["warnings"]
    assert "Layer `centre`" in warning
    assert "`devices = 1`" in warning


def test_it_is_found_behind_dropout_and_batch_normalisation_and_a_first_batch_of_one_row():
    model = dense(layers.Dropout(0.5), layers.BatchNormalization(), centring())
    (warning,) = fit(model, regression((1, 6, 6)))["warnings"]
    assert "Layer `centre`" in warning


def test_an_added_loss_that_mixes_rows_is_named():
    class Spread(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.var(x, 0)))
            return x

    (warning,) = fit(dense(Spread(name="spread")), regression())["warnings"]
    assert "layer `spread`" in warning


def test_dropout_and_batch_normalisation_raise_no_alarm():
    middle = opaque(), layers.Dropout(0.5), layers.BatchNormalization(), layers.GaussianNoise(1)
    assert fit(dense(*middle), regression())["warnings"] == []


def test_the_check_runs_once_and_changes_nothing(monkeypatch):
    def build():
        return dense(opaque(), layers.Dropout(0.5), layers.BatchNormalization(), optimizer="adam")

    checked, unchecked = twins(build)
    runs, run = [], Check.run
    monkeypatch.setattr(Check, "run", lambda *args: runs.append(run(*args)))
    outcome = fit(checked, regression(), seed=1)
    monkeypatch.setattr(Check, "run", lambda *_: None)
    assert outcome["logs"] == fit(unchecked, regression(), seed=1)["logs"]
    assert (runs, outcome["drawn"]) == ([None], [5])
    assert_same_weights(checked, unchecked, tolerance=0)


def nested_normalisation():
    inner = keras.Sequential([layers.Dense(5), layers.BatchNormalization(momentum=0.5)])
    return dense(keras.Sequential([inner]), layers.BatchNormalization())


def test_sync_batch_norm_reaches_every_layer_and_leaves_the_model_as_it_was():
    control = {"sync_batch_norm": True}
    model, _ = assert_same_answer(nested_normalisation, regression((7, 8, 5)), 3, control=control)
    assert not model.layers[-2].synchronized
    assert not model.layers[2].layers[0].layers[1].synchronized


@pytest.mark.parametrize(
    ("devices", "sync", "trainable", "told"),
    [(2, False, True, 1), (1, False, True, 0), (2, True, True, 0), (2, False, False, 0)],
)
def test_only_a_replicas_own_statistics_are_told_of(devices, sync, trainable, told):
    model = dense(layers.BatchNormalization(trainable=trainable))
    messages = fit(model, regression(), devices, control={"sync_batch_norm": sync})["messages"]
    assert sum("sync_batch_norm" in text for text in messages) == told


def with_fixed_rows(*middle):
    model = keras.Sequential([keras.Input(batch_shape=(6, 4)), *middle, layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


def test_a_fixed_batch_shape_trains():
    assert_same_answer(with_fixed_rows, regression((6, 6)), 2)


def test_code_that_needs_all_rows_is_refused_on_replicas_and_trains_on_one_device():
    def build():
        return with_fixed_rows(layers.Lambda(lambda x: ops.reshape(x, (6, 4))))

    error = drive("fit", build(), regression((6, 6)), devices=2)["error"]
    assert error["kind"] == "model"
    assert "`devices = 1`" in str(error["hints"])
    assert_same_answer(build, regression((6, 6)), 1)


def test_a_missing_y_is_told_from_the_batch():
    error = drive("fit", dense(), [(x,) for x, _ in regression()], devices=2)["error"]
    assert error["kind"] == "batch"
    assert "`y`" in error["message"]


def test_labels_from_1_are_recognised_and_the_error_is_given_once():
    batches = [(x, 1 + np.arange(len(x)) % 2) for x, _ in regression()]
    model = dense(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    error = drive("fit", model, batches, devices=2)["error"]
    text = "\n".join([error["message"], *error["hints"]])
    assert "count from 1" in text
    assert text.count("outside the valid range") == 1
    assert "node" not in text


def test_what_a_step_prints_arrives():
    def loss(y, p):
        tf.print("rows", tf.shape(y)[0])
        return ops.square(y - p)

    printed = fit(dense(loss=loss), regression((4, 5)), 1)["printed"]
    assert "".join(printed).split() == ["rows", "4", "rows", "5"]
