"""The ways in which large models are made to fit: LoRA, int8 and rematerialisation."""

import numpy as np
import pytest

from driving import assert_same_answer, drive, keras, regression

layers = keras.layers


def tower(middle=()):
    inputs = x = keras.Input((4,))
    for layer in (layers.Dense(8, "tanh"), *middle, layers.EinsumDense("ab,bc->ac", 8, "tanh")):
        x = layer(x)
    return keras.Model(inputs, layers.Dense(2)(x))


def compiled(model):
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse")
    return model


def with_lora(model):
    for layer in model.layers[1:-1]:
        layer.enable_lora(2)
    return model


def quantised(model):
    for layer in model.layers[1:-1]:
        layer.quantize("int8")
    return model


def rematerialised(mode):
    with keras.RematScope(mode=mode):
        return tower([layers.LayerNormalization()])


class Recomputing(layers.Dense):
    def call(self, x):
        return keras.remat(super().call)(x)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: with_lora(tower()), id="lora"),
        pytest.param(
            lambda: with_lora(quantised(tower())),
            id="int8",
            marks=pytest.mark.guarantee("same answer"),
        ),
        pytest.param(
            lambda: tower([Recomputing(5, "tanh")]),
            id="remat",
            marks=pytest.mark.guarantee("same answer"),
        ),
        pytest.param(lambda: rematerialised("activations"), id="remat of activations"),
        # On TensorFlow, fit() cannot trace this mode either.
        pytest.param(lambda: rematerialised("full"), id="remat of layers", marks=pytest.mark.jax),
    ],
)
def test_it_trains_as_on_one_device(build):
    model, _ = assert_same_answer(lambda: compiled(build()), regression((7, 7, 7)), 3)
    lora = [weight for weight in model.trainable_weights if "lora_kernel_b" in weight.path]
    assert all(np.any(weight.numpy()) for weight in lora)


def test_an_int8_model_predicts_as_on_one_device():
    model, ((x, _),) = quantised(tower()), regression([7])
    outcome = drive("predict", model, [x], devices=3)
    assert (outcome["messages"], len(outcome["devices"])) == ([], 3)
    np.testing.assert_allclose(outcome["value"], model.predict(x, verbose=0), atol=1e-5)
