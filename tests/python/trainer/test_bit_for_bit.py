"""With a seed, a fit that is broken and mended is an unbroken one, to the bit."""

import numpy as np
import pytest

from driving import KIND, assert_same_weights, drive, keras, kill_trainer, twins

layers = keras.layers
RNG = np.random.default_rng(1)
DATA = RNG.normal(size=(45, 6, 6, 1)).astype("f4"), RNG.integers(0, 3, 45)


def classifier(jit_compile):
    middle = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.MaxPooling2D()]
    middle += [layers.UpSampling2D(), layers.Flatten(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((6, 6, 1)), *middle, layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=jit_compile)
    return model


def train(model, devices, epochs, **arguments):
    value = [{".kind": "python", "value": part} for part in DATA]
    data = {"kind": "arrays", "value": value, "batch_size": 8, "shuffle": True}
    arguments |= {"data": data, "devices": devices, "epochs": epochs, "seed": 1}
    control = {"isolation": "process", "remedies": ["deterministic"] * (KIND == "GPU")}
    outcome = drive("fit", model, [], control, **arguments)
    assert outcome["status"] == "completed", outcome["error"]
    return outcome


@pytest.mark.guarantee("work is kept")
@pytest.mark.parametrize(
    ("devices", "jit_compile"), [(2, False), pytest.param(1, True, marks=pytest.mark.in_full)]
)
def test_a_seeded_softmax_fit_through_a_crash_and_a_resume(devices, jit_compile, tmp_path):
    def crash(epoch, _):
        if epoch == 1:
            kill_trainer()

    model, unbroken = twins(lambda: classifier(jit_compile))
    expected = train(unbroken, devices, 3)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    assert len(train(model, devices, 2, callbacks=callbacks, checkpoint=str(tmp_path))["incidents"])
    model = classifier(jit_compile)
    assert train(model, devices, 3, checkpoint=str(tmp_path))["logs"] == expected["logs"]
    assert_same_weights(model, unbroken, tolerance=0)
