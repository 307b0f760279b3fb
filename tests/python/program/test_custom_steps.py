"""Steps of the user's own: what is split, what runs on one device, and what is refused."""

import numpy as np
import pytest
from tensorflow.python.distribute import values_util
from tensorflow.python.ops import gen_random_ops, nn_ops

from driving import assert_same_answer, dense, drive, fit, keras, regression, tf, twins

layers, ops = keras.layers, keras.ops


def with_step(reduce=ops.mean, treat=list, after=lambda model: None, wrap=lambda f: f, **kwargs):
    class Custom(keras.Model):
        def train_step(self, data):
            return wrap(self.update)(*data)

        def update(self, x, y):
            with tf.GradientTape() as tape:
                loss = reduce(ops.square(self(x, training=True) - y)) + sum(self.losses)
            grads = treat(tape.gradient(loss, self.trainable_weights))
            self.optimizer.apply(grads, self.trainable_weights)
            after(self)
            self.metrics[0].update_state(loss)
            return {"last": loss, "mean": self.metrics[0].result()}

    middle = kwargs.pop("middle", lambda: layers.Dense(3, kernel_regularizer="l2"))
    return lambda: dense(middle(), cls=Custom, loss=None, optimizer=keras.optimizers.SGD(0.01))


def shrink(model):
    for weight in model.trainable_weights:
        weight.assign(weight * 0.9)


@pytest.mark.parametrize(
    "build",
    [
        with_step(),
        with_step(after=shrink),
        with_step(treat=lambda grads: tf.clip_by_global_norm(grads, 0.1)[0]),
        with_step(wrap=tf.function),
        with_step(middle=lambda: layers.BatchNormalization(synchronized=True)),
    ],
    ids=["plain", "code after apply", "own clipping", "tf.function", "synchronised"],
)
def test_a_step_that_averages_matches(build):
    assert_same_answer(build, regression(), 3)


def test_gradients_that_no_tape_made_are_summed_too():
    class Symbolic(keras.Model):
        def train_step(self, data):
            loss = ops.mean(ops.square(self(data[0], training=True) - data[1]))
            weights = self.trainable_weights
            self.optimizer.apply(tf.gradients(loss, [w.value for w in weights]), weights)
            return {"last": loss}

    def build():
        return dense(layers.BatchNormalization(synchronized=True), cls=Symbolic)

    assert_same_answer(build, regression(), 3)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.forger = keras.Sequential([keras.Input((2,)), layers.Dense(4, "tanh")])
        self.critic = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        self.critic_optimizer = keras.optimizers.Adam(0.01)
        self.tracker = keras.metrics.Mean(name="critic")
        self.built = True
        self.compile(optimizer=keras.optimizers.Adam(0.01))

    def train_step(self, data):
        real, noise = data
        with tf.GradientTape() as tape:
            scores = ops.softplus(self.critic(self.forger(noise))) + ops.softplus(
                -self.critic(real)
            )
            loss = ops.mean(scores)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(loss, weights), weights)
        self.tracker.update_state(loss)
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.softplus(-self.critic(self.forger(noise))))
        weights = self.forger.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"critic": self.tracker.result(), "forger": loss}


@pytest.mark.parametrize("devices", [2, 3])
def test_two_optimizers(devices):
    model, reference = assert_same_answer(Gan, regression(), devices)
    pairs = zip(model.critic_optimizer.variables, reference.critic_optimizer.variables, strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def test_a_step_that_sums_and_then_adds_a_penalty_runs_on_one_device():
    assert_same_answer(with_step(reduce=ops.sum), regression(), 2, told=["The step", "`AddV2`"])


def test_a_step_that_is_said_to_sum_matches():
    assert_same_answer(
        with_step(reduce=ops.sum), regression(), 3, control={"step_reduction": "sum"}
    )


def test_raw_random_ops_are_warned_of_where_a_seed_is_given():
    model = dense(layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1)))
    (warning,) = fit(model, regression(), seed=1)["warnings"]
    assert "RandomStandardNormal" in warning


def stateful():
    model = keras.Sequential([keras.Input((4, 1), batch_size=6), layers.LSTM(2, stateful=True)])
    model.compile("sgd", "mse")
    return model


def calls_python():
    def double(x):
        return tf.ensure_shape(tf.py_function(lambda v: 2 * v, [x], tf.float32), x.shape)

    return dense(layers.Lambda(double, output_shape=(6,)))


def sometimes(update):
    return lambda x, y: tf.cond(x[0, 0] > 0, lambda: update(x, y), lambda: update(x, -y))


@pytest.mark.parametrize("word", ["auto", "mean"])
def test_an_update_that_depends_on_a_replicas_rows_runs_on_one_device(word):
    model = with_step(wrap=sometimes)()
    outcome = fit(model, regression(), control={"step_reduction": word})
    assert (len(outcome["devices"]), len(outcome["messages"]), outcome["steps"]) == (1, 1, 5)


@pytest.mark.parametrize(
    ("build", "named"),
    [(calls_python, "py_function"), (lambda: dense(run_eagerly=True), "run_eagerly")],
)
def test_what_cannot_leave_the_session_is_refused_by_name(build, named):
    model = build()
    before = model.get_weights()
    error = drive("fit", model, regression(), devices=2)["error"]
    assert error["kind"] == "model"
    assert named in error["message"]
    assert all(map(np.array_equal, model.get_weights(), before))


def test_a_stateful_rnn_trains_on_one_device():
    model, reference = twins(stateful)
    batches = [(x[..., None], y) for x, y in regression([6, 6, 6])]
    (message,) = fit(model, batches, 2)["messages"]
    assert "stateful RNN" in message
    for batch in batches:
        reference.train_on_batch(*batch)
    for ours, theirs in zip(model.variables, reference.variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_from_a_strategys_scope_still_works_with_it(inside):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    keras.utils.set_random_seed(1)
    with strategy.scope():
        model = dense(layers.Dense(3), optimizer="adam", metrics=["mae"])
    keras.utils.set_random_seed(1)
    reference = dense(layers.Dense(3), optimizer="adam", metrics=["mae"])
    reference.set_weights(model.get_weights())
    ((x, y),) = regression([8])

    with (strategy if inside else tf.distribute.get_strategy()).scope():
        assert fit(model, [(x, y)], devices=None)["devices"] == ["CPU:0", "CPU:1"]
    model.fit(x, y, shuffle=False, verbose=0)

    reference.fit(x, y, epochs=2, shuffle=False, verbose=0)
    for ours, theirs in zip(model.weights, reference.weights, strict=True):
        for copy in ours.value.values:
            np.testing.assert_allclose(copy.numpy(), theirs.numpy(), atol=1e-5)


def failing(update):
    return lambda x, y: update(x, y) + 1


@pytest.mark.parametrize(("wrap", "status"), [(lambda f: f, "completed"), (failing, "failed")])
def test_a_trace_leaves_keras_and_tensorflow_as_they_were(wrap, status):
    def classes(base):
        yield base
        for subclass in base.__subclasses__():
            yield from classes(subclass)

    def methods():
        return {
            (owner, name): value
            for owner in owners
            for name, value in vars(owner).items()
            if callable(value) or isinstance(value, property)
        }

    model = with_step(reduce=ops.sum, wrap=wrap)()
    bases = [keras.Loss, keras.Metric, keras.Layer, keras.Optimizer, keras.random.SeedGenerator]
    bases += [tf.GradientTape, type(tf.function(lambda: None))]
    owners = [cls for base in bases for cls in classes(base)]
    owners += [values_util, nn_ops, gen_random_ops, tf, tf.compat.v1.nn, model.optimizer]
    graph = tf.compat.v1.get_default_graph()

    def private_state():
        stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
        return nn_ops.config, model.optimizer._distribution_strategy, *map(list, stacks)

    before = methods(), private_state()
    outcome = drive("fit", model, regression(), {"step_reduction": "sum"}, devices=2)
    assert outcome["status"] == status
    assert (methods(), private_state()) == before
