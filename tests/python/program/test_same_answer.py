"""Keras's own step, on several replicas, against one device."""

import numpy as np
import pytest

from driving import (
    ROWS,
    assert_same_answer,
    assert_same_weights,
    dense,
    fit,
    keras,
    regression,
    twins,
)

layers, optimizers = keras.layers, keras.optimizers
on_replicas = pytest.mark.parametrize("devices", [pytest.param(2, marks=pytest.mark.in_full), 3])


@pytest.mark.guarantee("same answer")
@on_replicas
@pytest.mark.parametrize("rows", [6, 7, 1])
def test_a_step_matches_train_on_batch(devices, rows):
    model, reference = twins(lambda: dense(optimizer="adam", metrics=["mae"]))
    batches = regression([rows])
    (logs,) = fit(model, batches, devices)["logs"]
    expected = reference.train_on_batch(*batches[0], return_dict=True)
    assert logs == pytest.approx({name: float(x) for name, x in expected.items()}, abs=1e-5)
    assert_same_weights(model, reference)


@on_replicas
@pytest.mark.parametrize(
    "reduction",
    [
        *("sum_over_batch_size", "mean", "sum", "mean_with_sample_weight"),
        pytest.param(None, marks=pytest.mark.tensorflow),  # JAX needs a scalar loss.
    ],
)
def test_every_reduction_with_sample_weights(devices, reduction):
    def build():
        penalised = layers.Dense(3, kernel_regularizer="l2") if reduction else layers.Dense(3)
        return dense(
            penalised,
            loss=keras.losses.MeanSquaredError(reduction=reduction),
            optimizer=optimizers.SGD(0.01),
            metrics=[keras.metrics.RootMeanSquaredError()],
            weighted_metrics=["mae"],
        )

    assert_same_answer(build, regression(weighted=True), devices)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.AdamW(0.01, global_clipnorm=0.1),
        lambda: optimizers.SGD(0.1, clipnorm=0.05),
        lambda: optimizers.SGD(0.1, clipvalue=0.02),
        pytest.param(
            lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2), marks=pytest.mark.on_both
        ),
        lambda: optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
        lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5),
        lambda: optimizers.RMSprop(optimizers.schedules.ExponentialDecay(0.01, 2, 0.5)),
    ],
    ids=["global clip", "clip norm", "clip value", "accumulate", "ema overwrite", "ema", "decay"],
)
def test_optimizers_see_the_global_gradient(optimizer):
    assert_same_answer(lambda: dense(optimizer=optimizer()), regression(), 3)


def tokens():
    rng = np.random.default_rng(2)
    batches = []
    for n in ROWS:
        x = rng.integers(1, 9, (n, 5)).astype("int32")
        x[np.arange(5) >= rng.integers(1, 6, (n, 1))] = 0
        batches.append((x, rng.integers(0, 3, (n, 5)).astype("int32")))
    return batches


@on_replicas
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
def test_masks_and_embeddings(devices, reduction):
    def build():
        model = keras.Sequential(
            [keras.Input((5,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)]
        )
        model.add(layers.Dense(3, "softmax"))
        loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
        model.compile(optimizers.Adam(0.01), loss, metrics=["accuracy"])
        return model

    assert_same_answer(build, tokens(), devices)


def test_a_masked_recurrent_layer():
    def build():
        embedding = layers.Embedding(9, 4, mask_zero=True)
        model = keras.Sequential(
            [keras.Input((5,), dtype="int32"), embedding, layers.LSTM(3, return_sequences=True)]
        )
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_same_answer(build, tokens(), 2)


@on_replicas
def test_several_outputs_with_their_own_reductions(devices):
    def build():
        inputs = keras.Input((4,))
        shared = layers.Dense(5, "relu")(inputs)
        outputs = [layers.Dense(2, name="a")(shared), layers.Dense(1, "sigmoid", name="b")(shared)]
        model = keras.Model(inputs, outputs)
        losses = [keras.losses.MeanAbsoluteError(reduction="sum"), "binary_crossentropy"]
        model.compile("sgd", losses, loss_weights=[0.3, 2.0], metrics=[["mse"], ["auc"]])
        return model

    batches = [(x, (y, (y[:, :1] > 0).astype("f4"))) for x, y in regression()]
    assert_same_answer(build, batches, devices)


def test_a_loss_that_a_layer_adds():
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(keras.ops.mean(keras.ops.square(x)))
            return x

    assert_same_answer(lambda: dense(Penalty()), regression(), 3)


@on_replicas
def test_batch_normalisation_and_dropout(devices):
    def build():
        return dense(layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3))

    assert_same_answer(build, regression(), devices)


@pytest.mark.tensorflow
def test_statistics_of_each_replica_ignore_idle_replicas():
    model, reference = twins(lambda: dense(layers.BatchNormalization(momentum=0.5)))
    batches = regression([1])
    fit(model, batches, 3, control={"sync_batch_norm": False})
    reference.train_on_batch(*batches[0])
    ours, theirs = model.layers[2], reference.layers[2]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    np.testing.assert_allclose(ours.moving_mean, theirs.moving_mean, atol=1e-6)
    np.testing.assert_allclose(ours.moving_variance, theirs.moving_variance, atol=1e-6)


@pytest.mark.tensorflow
def test_lookup_tables():
    words = np.array(["a b", "b c d", "d", "é a", "c c", "x", "a d", "b"], object)

    def build():
        vectorise = layers.TextVectorization(vocabulary=list("abcdé"), output_sequence_length=3)
        text, code = keras.Input((1,), dtype="string"), keras.Input((1,), dtype="int64")
        embedded = layers.Flatten()(layers.Embedding(7, 2)(vectorise(text)))
        coded = layers.IntegerLookup(vocabulary=[2**40, 5], output_mode="one_hot")(code)
        joined = layers.Concatenate()([embedded, keras.ops.cast(coded, "float32")])
        model = keras.Model([text, code], layers.Dense(2)(joined))
        model.compile("adam", "mse")
        return model

    codes = np.array([2**40, 5, 7, 2**40 + 1] * 2)
    batches = [((words[: len(y), None], codes[: len(y), None]), y) for _, y in regression()]
    assert_same_answer(build, batches, 2)


def half_precision(scale=2.0**15):
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.05), initial_scale=scale)
    return dense(dtype="mixed_float16", optimizer=optimizer)


@on_replicas
def test_mixed_float16_with_the_default_loss_scale(devices):
    model, reference = assert_same_answer(half_precision, regression(), devices, tolerance=2e-3)
    assert int(model.optimizer.iterations) == int(reference.optimizer.iterations) > 0


@pytest.mark.tensorflow  # On JAX these batches do not overflow, so the scale never changes.
def test_a_model_that_is_built_by_the_fit_follows_the_loss_scale():
    def build():
        model = keras.Sequential([layers.Dense(2, dtype="mixed_float16")])
        model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.05)), "mse")
        return model

    def train(model):
        return fit(model, regression(), 2) and model

    unbuilt, built = twins(build)
    built.build((None, 4))
    assert_same_weights(train(unbuilt), train(built))
    assert float(built.optimizer.dynamic_scale) < 2**15


def test_an_overflow_on_one_replica_skips_the_step_on_all():
    model = half_precision(scale=8.0)
    before = model.get_weights()
    ((x, y),) = regression([4])
    y[3] = 6e4
    fit(model, [(x, y)], 2)
    assert float(model.optimizer.dynamic_scale) == 4
    for ours, theirs in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_replicas_draw_different_dropout_masks():
    model = keras.Sequential([keras.Input((64,)), layers.Dropout(0.5)])
    model.add(layers.Dense(1, use_bias=False, kernel_initializer="zeros"))
    model.compile(optimizers.SGD(1.0), "mae")
    fit(model, [(np.ones((2, 64), "f4"), np.ones((2, 1), "f4"))], 2)
    # With one mask for both rows, an input would count twice or not at all.
    assert set(model.get_weights()[0].ravel()) == {0, 1, 2}


def test_a_seed_makes_a_fit_repeatable_whatever_else_was_seeded():
    def weights(seed, other_seed):
        keras.utils.set_random_seed(other_seed)
        model = dense(layers.Dropout(0.5))
        model.set_weights([np.full(w.shape, 0.1) for w in model.weights])
        fit(model, regression(), 2, seed=seed)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    np.testing.assert_array_equal(weights(1, 10), weights(1, 20))
    assert not np.array_equal(weights(1, 10), weights(2, 10))
