"""A step without a proof runs on one device, with one message, unless the user vouches for it."""

import gc

import numpy as np
import pytest

from driving import assert_same_answer, dense, drive, fit, keras, regression, tf, twins

layers, ops = keras.layers, keras.ops
WAYS_OUT = ("JAX", 'step_reduction = "mean"')


def centring():
    return layers.Lambda(lambda x: x - ops.mean(x, 0), name="centre")


def opaque():
    """Works row by row, in a way that no rule knows."""

    def largest_first(x):
        rows = tf.range(tf.shape(x)[0])
        return x * tf.gather_nd(x, tf.stack([rows, tf.argmax(x, 1, tf.int32)], 1))[:, None]

    return layers.Lambda(largest_first, (6,), name="opaque")


def test_a_layer_that_mixes_rows_is_named_with_its_operation():
    def build():
        before = layers.Dropout(0.5), layers.BatchNormalization()
        return dense(keras.Sequential([*before, centring()]), layers.Dense(3))

    told = ("Layer `centre`", "`Sub`", "`Mean`", *WAYS_OUT)
    assert_same_answer(build, regression((1, 6, 6)), 2, told=told)


@pytest.mark.parametrize("job", ["evaluate", "predict"])
def test_so_it_is_in_an_evaluation_and_a_prediction(job):
    model, ((x, y),) = dense(centring()), regression([6])
    outcome = drive(job, model, [(x,) if job == "predict" else (x, y)], devices=2)
    (message,) = outcome["messages"]
    assert "Layer `centre`" in message
    if job == "predict":
        np.testing.assert_allclose(outcome["value"], model(x), atol=1e-6)
    else:
        assert outcome["value"]["loss"] == pytest.approx(model.test_on_batch(x, y), abs=1e-6)


def in_a_loop(x):
    return ops.fori_loop(0, 2, lambda _, x: x / ops.max(ops.abs(x)), x)


@tf.custom_gradient
def with_normalised_gradient(x):
    return x * 1, lambda dy: dy / tf.norm(dy)


MIXING = {
    "Max": lambda x: x / ops.maximum(ops.max(ops.abs(x)), 0.9),
    "ReverseV2": lambda x: x + tf.reverse(x, [0]),
    "StridedSlice": lambda x: x - x[:1],
    "Softmax": lambda x: tf.transpose(tf.nn.softmax(tf.transpose(x))),
    "RealDiv": lambda x: x / ops.cast(ops.shape(x)[0], "float32"),
    "IdentityN": with_normalised_gradient,
    "Greater": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
    "RealDiv`, which takes a `Mean": lambda x: x / ops.mean(ops.abs(x)),
    "Max`.": in_a_loop,
}


@pytest.mark.parametrize("operation", MIXING)
def test_each_way_to_mix_rows_gives_one_devices_answer(operation):
    def build():
        return dense(layers.Lambda(MIXING[operation], (6,), name="mixer"))

    assert_same_answer(build, regression(), 2, told=("Layer `mixer`", f"`{operation}"))


def test_an_added_loss_that_mixes_rows_is_named():
    class Spread(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.var(x, 0)))
            return x

    assert_same_answer(lambda: dense(Spread(name="spread")), regression(), 2, told=["`spread`"])


def test_a_step_that_mixes_rows_only_in_validation_moves_to_one_device_then():
    class Late(layers.Layer):
        def call(self, x, training=False):
            return x if training else x - ops.mean(x, 0)

    model, reference = twins(lambda: dense(layers.Dropout(0.5), Late(), optimizer="adam"))
    ((x, y),) = regression([9])
    arrays = {"kind": "arrays", "value": (x, y), "batch_size": 4}
    outcome = drive("fit", model, [], devices=2, data=arrays, validation=dict(arrays), epochs=2)
    history = reference.fit(x, y, 4, 2, 0, validation_data=(x, y), shuffle=False).history
    assert len(outcome["messages"]) == 1
    assert [logs["val_loss"] for logs in outcome["logs"]] == pytest.approx(
        history["val_loss"], 1e-5
    )


@pytest.mark.in_full
@pytest.mark.parametrize("word", ["mean", "sum"])
def test_the_users_word_splits_a_step_without_a_proof(word):
    def build():
        after = layers.Dropout(0.5), layers.BatchNormalization()
        coupled = keras.losses.Dice()  # A compiled loss still gets the whole batch.
        return dense(opaque(), *after, loss=coupled, metrics=[keras.metrics.R2Score()])

    batches = [(x, np.abs(y)) for x, y in regression((7, 8, 5))]
    assert_same_answer(build, batches, 3, 1e-4, control={"step_reduction": word})
    assert_same_answer(build, batches, 3, told=("Layer `opaque`", "`Range`", *WAYS_OUT))


@pytest.mark.parametrize("word", ["auto", "mean"])
def test_a_variable_that_is_made_from_rows_needs_one_device_whatever_the_word(word):
    class Centre(layers.Layer):
        def build(self, shape):
            self.centre = self.add_weight(shape=(), trainable=False, name="centre")

        def call(self, x):
            self.centre.assign(ops.mean(x))
            return x - self.centre

    control, told = {"step_reduction": word}, ("Layer `keeper` updates", "centre`", "JAX")
    assert_same_answer(
        lambda: dense(Centre(name="keeper")), regression(), 2, 1e-5, told, control=control
    )


@pytest.mark.in_full
@pytest.mark.parametrize("devices", [1, 2])
def test_a_fit_leaves_no_graph_behind(devices):
    def graphs_after_a_fit():
        fit(
            dense(layers.Activation("swish"), layers.BatchNormalization()), regression([4]), devices
        )
        keras.backend.clear_session()
        gc.collect()
        return sum(type(thing).__name__ == "FuncGraph" for thing in gc.get_objects())

    graphs_after_a_fit()
    before = graphs_after_a_fit()
    assert max(graphs_after_a_fit(), graphs_after_a_fit()) <= before


def nested_normalisation():
    inner = keras.Sequential([layers.Dense(5), layers.BatchNormalization(momentum=0.5)])
    return dense(keras.Sequential([inner]), layers.BatchNormalization())


def test_statistics_are_the_whole_batchs_in_every_layer_and_the_model_is_left_as_it_was():
    model, _ = assert_same_answer(nested_normalisation, regression((7, 8, 5)), 3)
    assert not model.layers[-2].synchronized
    assert not model.layers[2].layers[0].layers[1].synchronized


def test_without_sync_batch_norm_each_replica_takes_its_own_statistics():
    model = dense(layers.BatchNormalization(momentum=0.0))
    ((x, y),) = regression([8])
    hidden = model.layers[1](x).numpy()
    outcome = fit(model, [(x, y)], 2, control={"sync_batch_norm": False})
    assert len(outcome["devices"]) == 2
    own = (hidden[:4].var(0) + hidden[4:].var(0)) / 2
    np.testing.assert_allclose(model.layers[2].moving_variance, own, atol=1e-6)


def with_fixed_rows(*middle):
    model = keras.Sequential([keras.Input(batch_shape=(6, 4)), *middle, layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


def test_a_fixed_batch_shape_trains():
    assert_same_answer(with_fixed_rows, regression((6, 6)), 2)


def test_code_that_needs_all_rows_trains_on_one_device():
    def build():
        return with_fixed_rows(layers.Lambda(lambda x: ops.reshape(x, (6, 4))))

    assert_same_answer(build, regression((6, 6)), 2, told=["`Reshape`"])


def test_a_missing_y_is_told_from_the_batch():
    error = drive("fit", dense(), [(x,) for x, _ in regression()], devices=2)["error"]
    assert error["kind"] == "batch"
    assert "`y`" in error["message"]


def test_labels_from_1_are_recognised_and_the_error_is_given_once():
    batches = [(x, 1 + np.arange(len(x)) % 2) for x, _ in regression()]

    def own_loss(y, pred):
        return keras.losses.sparse_categorical_crossentropy(y, pred, from_logits=True)

    error = drive("fit", dense(loss=own_loss), batches, devices=2)["error"]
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
