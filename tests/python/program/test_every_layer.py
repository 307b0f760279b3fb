"""Each of Keras's layers gives one device's answer, on all replicas unless it mixes rows."""

import random

import numpy as np
import pytest

from built_in_layers import NAMES, applied, input_of, rows_for
from driving import assert_same_weights, dense, fit, keras, one_device, regression, twins

layers, ops = keras.layers, keras.ops

# On TensorFlow, Keras equalises by the histogram of the whole batch, which the two augmenters
# include. With an open number of rows, it makes all elastic distortions from the first image.
MIX_ROWS = {"AugMix", "CutMix", "Equalization", "MixUp", "RandAugment", "RandomElasticTransform"}
MIX_ROWS |= {"Mosaic"} & set(NAMES)  # from Keras 3.16 on
ROW_WISE = [name for name in NAMES if name not in MIX_ROWS]

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),  # of lost masks and gradients
    pytest.mark.skipif(
        keras.__version__.startswith("3.10."),
        reason="There, a layer misreports its shape, and RandAugment differs with each trace.",
    ),
]


def model_of(names):
    """Each layer has an input of its own, and a weight before it if it takes floats."""
    inputs, parts = [], []
    for name in names:
        shape, dtype = input_of(name)
        inputs.append(keras.Input(shape, dtype=dtype))
        has_gradient = dtype == "float32" and "Hue" not in name and "Saturation" not in name
        x = Scale()(inputs[-1]) if has_gradient else layers.Identity()(inputs[-1])
        flat = layers.Flatten()(ops.cast(applied(name, x), "float32"))
        parts.append(ops.tanh(layers.Dense(1, kernel_initializer="uniform")(flat)))
    model = keras.Model(inputs, layers.Concatenate()([*parts, parts[0]]))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


class Scale(layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight((), "ones")

    def call(self, x):
        return x * self.factor


def batches_for(names):
    rng = np.random.default_rng(5)
    return [
        (tuple(rows_for(name, n, rng) for name in names), rng.normal(size=(n, len(names) + 1)))
        for n in (7, 2, 5)
    ]


def trained(names):
    model, reference = twins(lambda: model_of(names))
    batches = batches_for(names)
    outcome = fit(model, batches, 3)
    expected = one_device(reference, batches)
    assert_same_weights(model, reference, 1e-4)
    assert outcome["logs"][0]["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    return outcome


@pytest.mark.in_full
@pytest.mark.timeout(900)
def test_layers_that_treat_rows_alone_use_every_replica():
    assert len(ROW_WISE) > 100
    for start in range(0, len(ROW_WISE), 25):
        outcome = trained(ROW_WISE[start : start + 25])
        assert (outcome["messages"], len(outcome["devices"])) == ([], 3)


@pytest.mark.in_full
@pytest.mark.parametrize("name", sorted(MIX_ROWS - {"AugMix"}))
def test_a_layer_that_mixes_rows_runs_on_one_device(name):
    outcome = trained([name])
    (message,) = outcome["messages"]
    assert name.lower() in message.replace("_", "")
    assert len(outcome["devices"]) == 1


def test_a_layer_that_mixes_rows_is_traced_only_once_more_than_on_one_device():
    calls = []

    def centred(x):
        calls.append(x)
        return x - ops.mean(x, 0)

    def traces(devices):
        model = dense(layers.Lambda(centred, (6,)))
        calls.clear()
        assert len(fit(model, regression((8, 8)), devices)["devices"]) == 1
        return len(calls)

    assert traces(3) == traces(1) + 1


@pytest.mark.in_full
@pytest.mark.parametrize(("chosen", "devices"), [("equalization", 1), ("random_shear", 3)])
def test_aug_mix_mixes_rows_only_where_it_equalises(chosen, devices, monkeypatch):
    # Before Keras 3.16, it chooses as it is traced. From then on, a step may take any branch.
    monkeypatch.setattr(random, "choice", lambda _: chosen)
    chooses_early = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
    assert len(trained(["AugMix"])["devices"]) == (devices if chooses_early else 1)
