"""A single weight of more than 2 GiB, which no 32-bit size can describe. See `make test-large`."""

import gc

import keras
import numpy as np
import pytest

from driving import fit, kill_trainer

SIDE = 23_200
RNG = np.random.default_rng(1)
X, Y = (RNG.normal(size=(8, SIDE)).astype("f4") for _ in range(2))


def build():
    gc.collect()  # The model before this one.
    layer = keras.layers.Dense(SIDE, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((SIDE,)), layer])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def train(epochs, folder, callbacks=()):
    model = build()
    value = [{".kind": "python", "value": part} for part in (X, Y)]
    data = {"kind": "arrays", "value": value, "batch_size": 4, "shuffle": False}
    settings = {"checkpoint": str(folder), "control": {"isolation": "process"}}
    outcome = fit(model, [], 1, data=data, epochs=epochs, callbacks=list(callbacks), **settings)
    return outcome, model.get_weights()[0]


@pytest.mark.large
@pytest.mark.timeout(1200)
def test_it_trains_restarts_and_resumes_to_the_answer_of_fit(tmp_path):
    killer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch and kill_trainer()
    )
    first = train(2, tmp_path, [killer])[0]
    assert (first["steps"], len(first["incidents"])) == (4, 1)

    resumed, kernel = train(3, tmp_path)
    assert resumed["steps"] == 2
    assert kernel.nbytes > 2**31

    reference = build()
    history = reference.fit(X, Y, batch_size=4, epochs=3, shuffle=False, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] / 2
    assert [logs["loss"] for logs in resumed["logs"]] == pytest.approx(history["loss"], rel=1e-4)
    expected = reference.get_weights()[0]
    for ours, theirs in zip(np.array_split(kernel, 50), np.array_split(expected, 50), strict=True):
        assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()
