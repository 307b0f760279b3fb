"""Losses and metrics give one device's values, however they use the rows of a batch."""

import inspect

import numpy as np
import pytest

from driving import ON_JAX, ROWS, assert_same_answer, dense, keras, regression, tf

layers, losses, metrics, ops = keras.layers, keras.losses, keras.metrics, keras.ops


@pytest.fixture
def gathered(monkeypatch):
    """The shapes of the tensors whose rows were sent to every replica."""
    if ON_JAX:
        return []  # XLA decides that, out of sight.
    from kerasfleet.backends.tensorflow.graph.collectives import Collectives

    shapes, send = [], Collectives.sum_of_any_size

    def noting(self, tensor):
        shapes.append(tensor.shape)
        return send(self, tensor)

    monkeypatch.setattr(Collectives, "sum_of_any_size", noting)
    return shapes


def built_in(module, base):
    """Every public class, so that one which Keras adds is tested without further ado."""
    found = inspect.getmembers(module, lambda x: inspect.isclass(x) and issubclass(x, base))
    return {name: cls for name, cls in found if cls is not base}


def targets(name, rows, rng):
    """Of the kind that the class called `name` takes, for three scores in each row."""
    labels = rng.integers(0, 3, rows)
    if name == "CTC":
        return rng.integers(1, 3, (rows, 2))
    if name.startswith("Sparse") or name in ("Circle", "CategoricalGeneralizedCrossEntropy"):
        return labels
    if name in ("IoU", "MeanIoU"):
        return labels[:, None].repeat(3, 1)
    # A percentage of a target of 0 is in the billions, and would leave the weights to rounding.
    return np.eye(3, dtype="f4")[labels] + 20 * ("Percentage" in name)


def one_output_each(names):
    inputs = keras.Input((4,))
    shared = layers.Dense(5, "tanh")(inputs)
    outputs = {}
    for name in names:
        steps = layers.RepeatVector(6)(shared) if name == "CTC" else shared
        outputs[name] = layers.Dense(3, "softmax", name=name)(steps)
    return keras.Model(inputs, outputs)


def batches_for(names, weighted):
    rng = np.random.default_rng(3)
    return [
        (x, {name: targets(name, len(x), rng) for name in names}, *weights)
        for x, _, *weights in regression(weighted=weighted)
    ]


LOSSES = built_in(losses, losses.Loss)
# The hinges look at all labels of a batch, to see whether they are 0 and 1 or -1 and 1.
COUPLED_LOSSES = {"Circle", "Dice", "Hinge", "SquaredHinge", "Tversky"}


@pytest.mark.in_full
@pytest.mark.parametrize("coupled", [True, False])
def test_every_built_in_loss(coupled, gathered):
    names = [name for name in LOSSES if (name in COUPLED_LOSSES) == coupled]

    def build():
        model = one_output_each(names)
        model.compile(keras.optimizers.SGD(0.01), {name: LOSSES[name]() for name in names})
        return model

    assert_same_answer(build, batches_for(names, weighted=not coupled), 3)
    assert ON_JAX or bool(gathered) == coupled


NEEDED = {
    "fn": lambda y, p: ops.abs(y - p),
    "num_classes": 3,
    "precision": 0.3,
    "recall": 0.3,
    "sensitivity": 0.3,
    "specificity": 0.3,
    "target_class_ids": [0, 1],
}


def made(cls):
    parameters = inspect.signature(cls).parameters
    needed = [name for name, p in parameters.items() if p.default is p.empty and name in NEEDED]
    return cls(name="metric", **{name: NEEDED[name] for name in needed})


@pytest.mark.in_full
@pytest.mark.timeout(600)
def test_every_built_in_metric():
    classes = built_in(metrics, metrics.Metric)
    # These two take values, not targets and predictions. Custom steps test them.
    names = [name for name in classes if name not in ("Mean", "Sum")]

    def build():
        model = one_output_each(names)
        each = {name: made(classes[name]) for name in names}
        model.compile("sgd", dict.fromkeys(names, lambda y, p: p[:, 0]), metrics=each)
        return model

    batches = batches_for(names, weighted=False)
    # JAX compiles this large step again for each number of rows.
    assert_same_answer(build, batches[:1] * 2 if ON_JAX else batches, 2)


@pytest.mark.tensorflow
def test_row_wise_metrics_and_masks_gather_nothing(gathered):
    def build():
        model = keras.Sequential([keras.Input((5,)), layers.Embedding(9, 4, mask_zero=True)])
        model.add(layers.Dense(3, "softmax"))
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    assert_same_answer(build, masked(), 2)
    assert gathered == []


def masked():
    rng = np.random.default_rng(2)
    return [(rng.integers(0, 4, (n, 5)), rng.integers(0, 3, (n, 5))) for n in ROWS]


def pairs(y, p):
    return ops.mean(ops.square((p[:, None] - p[None]) - (y[:, None] - y[None])), (1, 2))


COUPLINGS = {
    "sum": lambda y, p: ops.sum(ops.square(y - p)) / 10,
    "root": lambda y, p: ops.sqrt(ops.mean(ops.square(y - p))),
    "ratio": lambda y, p: ops.sum(ops.square(y - p)) / (1 + ops.sum(ops.square(y))),
    "worst": lambda y, p: ops.max(ops.abs(y - p)),
    "centred": lambda y, p: ops.square(p - ops.mean(p, 0) - y)[:, 0],
    "ranked": lambda y, p: ops.square(ops.sort(p[:, 0]) - ops.sort(y[:, 0])),
    "first row": lambda y, p: ops.square(p[0, 0] - y[0, 0]),
    "by the number of rows": lambda y, p: ops.abs(y - p) / ops.cast(ops.shape(y)[0], "float32"),
    "pairs": pairs,
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_a_function_that_couples_rows_as_loss_and_as_metric(name):
    def build():
        metric = metrics.MeanMetricWrapper(COUPLINGS[name], name="metric")
        return dense(loss=COUPLINGS[name], metrics=[metric])

    assert_same_answer(build, regression(), 3)


@pytest.mark.in_full
@pytest.mark.parametrize(
    "reduction",
    # JAX cannot differentiate a loss that is left unreduced.
    ["sum_over_batch_size", "sum", "mean_with_sample_weight", *([] if ON_JAX else [None])],
)
def test_a_coupled_loss_with_weights(reduction):
    class Pairs(losses.Loss):
        def call(self, y, p):
            return pairs(y, p) / 10

    def build():
        return dense(loss=Pairs(reduction=reduction), weighted_metrics=[metrics.R2Score()])

    assert_same_answer(build, regression((7, 8, 5), weighted=True), 2)


def test_a_coupled_loss_with_a_mask():
    def loss(y, p):
        return losses.sparse_categorical_crossentropy(y, p) * ops.mean(p[..., 0])

    def build():
        model = keras.Sequential([keras.Input((5,)), layers.Embedding(9, 4, mask_zero=True)])
        model.add(layers.Dense(3, "softmax"))
        model.compile("sgd", loss, metrics=[loss])
        return model

    assert_same_answer(build, masked(), 3)


def test_a_metric_that_is_no_sum():
    class Worst(metrics.Metric):
        def __init__(self):
            super().__init__(name="worst")
            self.worst = self.add_variable((), "zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.worst.assign(ops.maximum(self.worst, ops.max(y_pred - y_true)))

        def result(self):
            return self.worst.value if ON_JAX else self.worst

    # Keras 3.10 reads the variable that `result` returns later, where nothing proves it right.
    told = ["ReadVariableOp"] * (keras.__version__.startswith("3.10.") and not ON_JAX)
    assert_same_answer(lambda: dense(metrics=[Worst()]), regression(), 3, told=told)


class Usual(keras.Model):
    """The custom step of Keras's guides. With compiled metrics, its logs are nested."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            p = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=p)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, p]))
        return {metric.name: metric.result() for metric in self.metrics}


@pytest.mark.in_full
@pytest.mark.parametrize("loss", ["mse", COUPLINGS["sum"], COUPLINGS["root"], pairs])
@pytest.mark.tensorflow
def test_compute_loss_and_nested_logs_in_a_custom_step(loss):
    def build():
        penalised = layers.Dense(3, kernel_regularizer="l2")
        return dense(penalised, cls=Usual, loss=loss, metrics=["mae", metrics.R2Score()])

    assert_same_answer(build, regression((7, 8, 5)), 3)


@pytest.mark.in_full
@pytest.mark.parametrize("reduce", [ops.sum, lambda x: x], ids=["by the layer", "by Keras"])
@pytest.mark.parametrize("step_reduction", ["auto", "sum"])
def test_a_summed_added_loss(reduce, step_reduction):
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(reduce(ops.square(x) / 50))
            return x

    def build():
        return dense(Penalty(), layers.Dense(3, activity_regularizer="l2"))

    assert_same_answer(build, regression(), 3, control={"step_reduction": step_reduction})
