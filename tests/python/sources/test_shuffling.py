"""The trainer picks the shuffled rows of a large array. The oracle is fit() in the same order."""

import keras
import numpy as np
import pytest

from driving import assert_same_weights, fit, kill_trainer, twins
from kerasfleet.system import posix

ROWS, SEED, WEIGHTS = 1100, 3, {0: 1.0, 1: 3.0}


def build():
    inputs = [keras.Input((10, 100)), keras.Input((800,))]
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(inputs[0]), inputs[1]])
    model = keras.Model(inputs, keras.layers.Dense(1000, "softmax")(joined))
    model.compile(keras.optimizers.SGD(0.01), "categorical_crossentropy")
    return model


@pytest.mark.parametrize(
    ("batch_size", "has_room"),
    [pytest.param(3, True, marks=pytest.mark.in_full), (50, False), (50, True)],
    ids=["short", "full", "long"],
)
def test_large_and_small_arrays_keep_their_rows_together(batch_size, has_room, monkeypatch):
    if not has_room:
        monkeypatch.setattr(posix, "free_bytes", lambda _: 0)
    rng = np.random.default_rng(1)
    # As R has them: a large array of integers, a smaller one of doubles, and large targets.
    x = [rng.integers(-1, 2, (ROWS, 10, 100), "i4"), rng.normal(size=(ROWS, 800))]
    y = np.eye(1000)[rng.integers(0, 3, ROWS)]
    value = [list(map(np.asfortranarray, x)), np.asfortranarray(y)]
    data = {"kind": "arrays", "value": value, "batch_size": batch_size, "shuffle": True}
    killer = keras.callbacks.LambdaCallback(on_epoch_begin=lambda i, _: i and kill_trainer())

    model, reference = twins(build)
    settings = {"epochs": 2, "seed": SEED, "control": {"isolation": "process"}}
    outcome = fit(model, [], data={**data, "class_weight": WEIGHTS}, callbacks=[killer], **settings)
    assert len(outcome["incidents"]) == 1

    for epoch in range(2):
        order = np.random.default_rng([SEED, epoch]).permutation(ROWS)
        shuffled = [part[order] for part in x], y[order]
        reference.fit(*shuffled, batch_size, class_weight=WEIGHTS, shuffle=False, verbose=0)
    assert_same_weights(model, reference)
