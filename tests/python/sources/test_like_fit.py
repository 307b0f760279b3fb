"""The model gets what Keras's own fit(), evaluate() and predict() would give it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from driving import drive

both_versions = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])

RNG = np.random.default_rng(1)
X = RNG.normal(size=(10, 4)).astype("f4")
Y = RNG.normal(size=(10, 1)).astype("f4")
TEXT = np.array(["good", "bad", "très bon", "awful", "fine", "so so", "no", "yes", "ok", "eh"], "O")
LABELS = np.arange(10) % 2
SIZE = 4


def twins(k, build):
    model, reference = build(k), build(k)
    model.set_weights(reference.get_weights())
    return model, reference


def batches(parts):
    return [tf.nest.map_structure(lambda a, i=i: a[i : i + SIZE], parts) for i in (0, 4, 8)]


def marked(parts):
    """As R passes on Python's arrays."""
    return [{".kind": "python", "value": part} for part in parts]


def given(source, parts):
    """The same data as a run's `data`, and as the arguments of Keras's method."""
    if source == "dataset":
        dataset = tf.data.Dataset.from_tensor_slices(parts).batch(SIZE)
        return {"kind": "dataset", "value": dataset}, {"x": dataset}
    if source == "iterator":
        return {"kind": "iterator", "value": iter(batches(parts))}, {
            "x": (batch for batch in batches(parts))
        }
    if source == "tensors":
        parts = tf.nest.map_structure(tf.constant, parts)
    data = {"kind": "arrays", "value": marked(parts), "batch_size": SIZE}
    return data, dict(zip(("x", "y", "sample_weight"), parts, strict=False), batch_size=SIZE)


def run(job, model, data, **arguments):
    outcome = drive(job, model, [], data=data, devices=2, **arguments)
    if "error" in outcome:
        raise AssertionError(outcome["error"]) from outcome["error"]["parent"]
    return outcome


def assert_close(ours, theirs):
    tf.nest.map_structure(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), ours, theirs)


def assert_fits_alike(k, build, source, parts):
    """Returns the warnings."""
    model, reference = twins(k, build)
    data, arguments = given(source, parts)
    expected = reference.fit(**arguments, shuffle=False, verbose=0).history
    outcome = run("fit", model, data)
    assert_close(outcome["logs"][0], {name: values[0] for name, values in expected.items()})
    assert_close(model.get_weights(), reference.get_weights())
    return outcome["warnings"]


DTYPES = ["uint8", "bool", "float16", "float64", "int16", "int64"]


@both_versions
@pytest.mark.parametrize("source", ["arrays", "tensors", "dataset", "iterator"])
def test_a_step_gets_the_types_that_keras_gives_it(k, source):
    class Typed(k.Model):
        def call(self, x):
            return x

        def predict_step(self, data):
            return {
                name: tf.cast(x, "float32") * 0 + x.dtype.as_datatype_enum
                for name, x in k.utils.unpack_x_y_sample_weight(data)[0].items()
            }

    data, arguments = given(source, ({dtype: np.abs(X).astype(dtype) for dtype in DTYPES},))
    assert_close(run("predict", Typed(), data)["value"], Typed().predict(**arguments, verbose=0))


@both_versions
@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_pixels_train_as_bytes(k, source):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.top = k.layers.Dense(1)

        def call(self, x):
            return self.top(tf.image.convert_image_dtype(x, tf.float32))

    pixels = RNG.integers(0, 256, (10, 4), "uint8")

    def build(k):
        model = Net()
        model(pixels)
        model.compile("sgd", "mse")
        return model

    assert assert_fits_alike(k, build, source, (pixels, Y > 0)) == []


def two_heads(named, loss):
    def build(k):
        x = k.Input((4,))
        heads = {name: k.layers.Dense(1, name=name)(x) for name in ("size", "kind")}
        model = k.Model(x, heads if named else list(heads.values()))
        model.compile("sgd", loss)
        return model

    return build


PAIRINGS = {
    "list of losses": (True, ["mse", "mae"], (Y, Y + 5)),
    "one loss": (True, "mse", (Y, Y + 5)),
    "named losses": (True, {"size": "mse", "kind": "mae"}, (Y, Y + 5)),
    "named targets": (True, ["mse", "mae"], {"size": Y, "kind": Y + 5}),
    "unnamed outputs, named losses": (False, {"kind": "mae", "size": "mse"}, (Y, Y + 5)),
    "unnamed outputs, named targets": (False, ["mse", "mae"], {"kind": Y + 5, "size": Y}),
}


@pytest.mark.in_full
# Keras 2 refuses unnamed targets for named outputs.
@pytest.mark.parametrize(
    ("k", "case"),
    [(keras, case) for case in PAIRINGS] + [(tf_keras, case) for case in list(PAIRINGS)[3:]],
)
def test_targets_and_losses_meet_the_outputs_that_keras_gives_them(k, case):
    named, loss, y = PAIRINGS[case]
    assert assert_fits_alike(k, two_heads(named, loss), "arrays", (X, y)) == []


@both_versions
def test_unnamed_weights_meet_the_outputs_that_keras_gives_them(k):
    weights = (np.abs(X[:, 0]), np.abs(X[:, 1]))
    parts = (X, (Y, Y + 5), weights)
    assert assert_fits_alike(k, two_heads(False, ["mse", "mae"]), "dataset", parts) == []


@both_versions
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_extra_element_is_passed_over_with_one_warning(k):
    def build(k):
        inputs = {name: k.Input((2,), name=name) for name in "ba"}
        model = k.Model(inputs, k.layers.Dense(1)(k.layers.Concatenate()(list(inputs.values()))))
        model.compile("sgd", "mse")
        return model

    x = {"a": X[:, :2], "b": X[:, 2:], "id": np.arange(10)}
    (warning,) = assert_fits_alike(k, build, "dataset", (x, Y))
    assert "`x$id`" in warning


class Task(keras.Model):
    """Takes text, as a KerasHub task does, though its inputs are ids and a mask."""

    calls = 0

    def preprocess_samples(self, x, y=None, sample_weight=None):
        Task.calls += 1
        ids = tf.strings.unicode_decode(x, "UTF-8").to_tensor(shape=(None, 6)) % 128
        y = None if y is None else 1 - y  # Weights by class must go by these.
        return keras.utils.pack_x_y_sample_weight({"ids": ids, "mask": ids > 0}, y, sample_weight)

    def fit(self, x, **arguments):
        return super().fit(x.map(self.preprocess_samples), **arguments)

    def evaluate(self, x, **arguments):
        return super().evaluate(x.map(self.preprocess_samples), **arguments)

    def predict(self, x, **arguments):
        return super().predict(x.map(self.preprocess_samples), **arguments)


def task(k, cls=Task):
    inputs = {"ids": k.Input((6,), dtype="int32", name="ids"), "mask": k.Input((6,), name="mask")}
    embedded = k.layers.Flatten()(k.layers.Embedding(128, 2)(inputs["ids"]))
    joined = k.layers.Concatenate()([embedded, inputs["mask"]])
    model = cls(inputs, k.layers.Dense(2, "softmax")(joined))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("source", ["arrays", "dataset", "iterator"])
def test_each_batch_is_preprocessed_once(source):
    model, reference = twins(keras, task)
    dataset = given("dataset", (TEXT, LABELS))[1]["x"]
    history = reference.fit(dataset, class_weight={0: 1.0, 1: 4.0}, shuffle=False, verbose=0)
    logs = reference.evaluate(dataset, return_dict=True, verbose=0)
    predictions = reference.predict(dataset, verbose=0)

    def data(*parts):
        return given(source, parts)[0]

    Task.calls = 0
    weighted = {**data(TEXT, LABELS), "class_weight": {"0": 1, "1": 4}}
    outcome = run("fit", model, weighted, validation=data(TEXT, LABELS))
    assert outcome["warnings"] == []
    assert_close(outcome["logs"], [{"loss": history.history["loss"][0], "val_loss": logs["loss"]}])
    assert_close(run("evaluate", model, data(TEXT, LABELS))["value"], logs)
    assert_close(run("predict", model, data(TEXT))["value"], predictions)
    assert Task.calls == 4 * 3


def test_several_inputs_reach_preprocessing_as_a_tuple():
    class Pairs(Task):
        def preprocess_samples(self, x):
            assert isinstance(x, tuple)
            return super().preprocess_samples(tf.strings.join(x))

    model = task(keras, Pairs)
    parts = ((TEXT, TEXT[::-1]),)
    dataset = tf.data.Dataset.from_tensor_slices(parts).batch(SIZE)
    outcome = run("predict", model, given("arrays", parts)[0])
    assert_close(outcome["value"], model.predict(dataset, verbose=0))


def test_preprocessing_may_make_the_targets():
    class Denoiser(keras.Model):
        def preprocess_samples(self, x):
            return x / 2, x[:, :1], tf.abs(x[:, 1])

    def build(k):
        x = k.Input((4,))
        model = Denoiser(x, k.layers.Dense(1)(x))
        model.compile("sgd", "mse")
        return model

    model, reference = twins(keras, build)
    x, y, weights = reference.preprocess_samples(tf.constant(X))
    arguments = {"validation_split": 0.2}
    history = reference.fit(x, y, SIZE, sample_weight=weights, shuffle=False, **arguments).history
    split = {"kind": "split", "batch_size": SIZE}
    outcome = run("fit", model, given("arrays", (X,))[0], validation=split, **arguments)
    assert_close(outcome["logs"][0], {name: values[0] for name, values in history.items()})


def linear(k, cls=None):
    x = k.Input((4,))
    model = (cls or k.Model)(x, k.layers.Dense(1)(x))
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("base", [keras.Model, Task], ids=["model", "task"])
def test_a_method_that_would_not_be_called_is_refused(method, base):
    model = linear(keras, type("Own", (base,), {method: lambda self: None}))
    error = drive(method, model, [], data=given("arrays", (X, Y))[0])["error"]
    assert error["kind"] == "model"
    assert f"own `{method}()`" in error["message"]
    assert model.optimizer.iterations.numpy() == 0


def test_a_fit_is_refused_if_its_validation_or_its_function_is_the_models_own():
    def make_train_function(self):
        self.train_function = lambda iterator: {}

    data = {name: given("arrays", (X, Y))[0] for name in ("data", "validation")}
    model = linear(keras, type("Own", (keras.Model,), {"evaluate": lambda self: None}))
    assert "own `evaluate()`" in drive("fit", model, [], **data)["error"]["message"]
    assert run("fit", model, given("arrays", (X, Y))[0])["steps"] == 3
    model = linear(keras, type("Own", (keras.Model,), {"make_train_function": make_train_function}))
    assert "own `make_train_function()`" in drive("fit", model, [(X, Y)])["error"]["message"]


@pytest.mark.parametrize("rows", [8, 9, 10])
@pytest.mark.parametrize("devices", [1, 2])
def test_the_logged_loss_of_each_output_is_weighted_as_keras_weights_it(devices, rows):
    """From Keras 3.16 on, that is by the static number of rows."""
    model = two_heads(False, ["mse", "mae"])(keras)
    data, arguments = given("arrays", (X[:rows], (Y[:rows], Y[:rows] * 9)))
    expected = model.evaluate(**arguments, return_dict=True, verbose=0)
    assert_close(drive("evaluate", model, [], data=data, devices=devices)["value"], expected)


@both_versions
def test_a_subclass_of_terminate_on_nan_stops_where_keras_does(k):
    class Watcher(k.callbacks.TerminateOnNaN):
        pass

    y = Y.copy()
    y[5] = np.inf
    model, reference = twins(k, linear)
    data, arguments = given("dataset", (X, y))
    reference.fit(**arguments, epochs=3, callbacks=[Watcher()], verbose=0, shuffle=False)
    run("fit", model, data, epochs=3, callbacks=[Watcher()], control={"on_nan": "continue"})
    assert model.optimizer.iterations.numpy() == reference.optimizer.iterations.numpy() == 2
