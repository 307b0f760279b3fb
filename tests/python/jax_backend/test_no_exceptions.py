"""What differs from one device on TensorFlow does not on JAX, and the work is still divided."""

import re

import jax
import numpy as np
import pytest

from driving import (
    MOST_DEVICES,
    assert_same_answer,
    assert_same_weights,
    dense,
    drive,
    fit,
    keras,
    one_device,
    regression,
    twins,
)
from kerasfleet.backends.jax.running.replicas import Replicas
from kerasfleet.backends.jax.running.staging import Staging

layers, ops = keras.layers, keras.ops
RNG = np.random.default_rng(1)


def images(rows, size=6, order="C"):
    def batch(n):
        return np.array(RNG.uniform(size=(n, size, size, 3)), "f4", order=order), RNG.integers(
            0, 3, n
        )

    return list(map(batch, rows))


def augmenting(size=6):
    middle = [layers.RandomFlip(), layers.RandomRotation(0.2), layers.Conv2D(4, 3)]
    middle += [layers.BatchNormalization(), layers.GlobalAveragePooling2D(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((size, size, 3)), *middle, layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, 0) + ops.flip(x, 0)


@pytest.mark.parametrize(
    "devices",
    [pytest.param(1, marks=pytest.mark.in_full), pytest.param(2, marks=pytest.mark.in_full), 3],
)
def test_batch_normalisation_dropout_and_layers_that_couple_rows(devices):
    def build():
        return dense(layers.BatchNormalization(), layers.Dropout(0.4), Centre(), metrics=["mae"])

    assert_same_answer(build, regression((9, 7, 1, 2, 9)), devices)


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.in_full), 3])
def test_random_image_layers(devices):
    assert_same_answer(augmenting, images((7, 7, 2)), devices)


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.in_full), 2])
def test_large_batches_in_rs_order_are_reordered_on_the_devices(devices):
    assert_same_answer(lambda: augmenting(48), images((6, 5), 48, "F"), devices)


def test_a_stateful_rnn_on_several_devices():
    def build():
        model = keras.Sequential([keras.Input((4, 1), batch_size=6), layers.LSTM(2, stateful=True)])
        model.compile("sgd", "mse")
        return model

    assert_same_answer(build, [(x[..., None], y) for x, y in regression([6] * 3)], 3)


def test_a_stateless_step_of_the_users_own_with_nested_logs():
    class Halving(keras.Model):
        def train_step(self, state, data):
            logs, (trainable, *rest) = super().train_step(state, data)
            return {"own": {"rows": ops.sum(data[1])}, **logs}, ([w / 2 for w in trainable], *rest)

    assert_same_answer(lambda: dense(cls=Halving), regression((7, 8)), 3)


def test_kernels_that_jax_does_not_export_by_default():
    def loss(y, p):
        return ops.sum(ops.linalg.svd(y - p, compute_uv=False))

    assert_same_answer(lambda: dense(loss=loss), regression((7, 7)), 2)


def test_evaluation_and_prediction_of_an_unbuilt_model():
    model = keras.Sequential([layers.Dense(3), Centre(), layers.Dense(2)])
    batches = regression((7, 7, 1))
    predicted = drive("predict", model, [x for x, _ in batches], devices=3)["value"]
    expected = np.concatenate([model.predict_on_batch(x) for x, _ in batches])
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
    model.compile(loss="mse", metrics=["mae"])
    logs = drive("evaluate", model, batches[:1], devices=3)["value"]
    assert logs == pytest.approx(model.evaluate(*batches[0], return_dict=True, verbose=0), abs=1e-5)


@pytest.mark.skipif(MOST_DEVICES < 3, reason="needs three devices")
@pytest.mark.parametrize(("rows", "share"), [(39, 13), (38, 13)])
def test_each_device_holds_and_computes_only_its_share_of_the_rows(rows, share, monkeypatch):
    held, texts, stage, compile_ = [], [], Staging.stage_next, Replicas._compile

    def staging(self):
        parts = list(stage(self))
        held.extend(shard.data.shape[-2] for shard in parts[0].arrays[0].addressable_shards)
        return parts

    def compiling(self, *arguments):
        compiled = compile_(self, *arguments)
        texts.append(compiled.as_text())
        return compiled

    monkeypatch.setattr(Staging, "stage_next", staging)
    monkeypatch.setattr(Replicas, "_compile", compiling)
    fit(dense(layers.BatchNormalization(), layers.Dropout(0.5)), regression([rows]), 3)
    assert held == [share] * 3
    hidden = {int(size) for size in re.findall(r"f32\[(\d+),6\]", texts[0])}
    assert max(hidden) == share


def test_each_new_shape_is_compiled_once_and_many_get_one_message(monkeypatch):
    compiled, compile_ = [], Replicas._compile
    monkeypatch.setattr(Replicas, "_compile", lambda *a: compiled.append(1) or compile_(*a))
    assert fit(dense(), regression((8, 8, 3) * 3), 1)["messages"] == []
    assert len(compiled) == 2
    (message,) = fit(dense(), regression(range(1, 12)), 1)["messages"]
    assert "Padding" in message


def host_callback():
    def double(x):
        return x * jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), "float32"), np.ones(2, "f4"))

    return dense(layers.Lambda(double, output_shape=(6,)))


def test_a_host_callback_and_text_are_refused_by_name():
    error = drive("fit", host_callback(), regression())["error"]
    assert (error["kind"], "pure_callback" in error["message"]) == ("model", True)
    model = keras.Sequential([layers.Dense(1)])
    error = drive("predict", model, [np.array(["a", "b"], object)])["error"]
    assert (error["kind"], "holds text" in error["message"]) == ("batch", True)


def test_a_model_from_a_keras_distribution_is_refused_only_while_that_is_in_force():
    keras.utils.set_random_seed(1)
    with keras.distribution.DataParallel().scope():
        model = dense()
        assert "DataParallel" in drive("fit", model, regression())["error"]["message"]
    reference = next(twins(dense))
    reference.set_weights(model.get_weights())
    fit(model, regression((7, 5)))
    one_device(reference, regression((7, 5)))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("convolves", [False, True])
def test_on_a_cpu_only_a_step_without_convolutions_is_put_in_a_loop(convolves, monkeypatch):
    texts, compile_ = [], Replicas._compile

    def compiling(self, lowered):
        texts.append(lowered.as_text())
        return compile_(self, lowered)

    monkeypatch.setattr(Replicas, "_compile", compiling)
    middle = layers.Conv1D(2, 2) if convolves else layers.Dense(2)
    fit(dense(layers.Reshape((3, 2)), middle, layers.Flatten()), regression([4]), 1)
    assert ("stablehlo.while" in texts[0]) == (not convolves)
