"""A trainer keeps a bounded number of compiled shapes, and the result does not show it."""

import keras
import numpy as np
import pytest

from driving import assert_same_answer
from kerasfleet.backends.jax.running import compiled
from kerasfleet.supervisor.watchdog import Watchdog
from kerasfleet.system import posix


def pooling():
    layers = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((None, 2)), *layers])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("limit", ["count", "mappings"])
def test_shapes_that_were_dropped_are_compiled_again(limit, monkeypatch):
    free, made, forgotten = [], [], []
    get, restarted = compiled.CompiledSteps.get, Watchdog.restarted

    def counting(self, key, lower):
        result = get(self, key, lambda: made.append(key) or lower())
        free.append(posix.free_mappings())
        return result

    monkeypatch.setattr(compiled.CompiledSteps, "get", counting)
    monkeypatch.setattr(Watchdog, "restarted", lambda self: forgotten.append(restarted(self)))
    if limit == "count":
        monkeypatch.setattr(compiled, "_MOST_KEPT", 3)
    else:
        monkeypatch.setattr(compiled, "_SPARE_MAPPINGS", 2 * posix.free_mappings())
    rng = np.random.default_rng(1)
    batches = [
        (rng.normal(size=(2, n, 2)).astype("f4"), np.ones((2, 1), "f4")) for n in range(1, 8)
    ]
    assert_same_answer(pooling, batches * 2, devices=2)
    assert len(made) == 14
    assert len(forgotten) > 4  # The watchdog allows for each of those compilations.
    assert free[0] - free[-1] < 150  # Each shape that is kept takes some 30.
