"""A callback that freezes, unfreezes or recompiles has the effect that it has under fit()."""

import pytest

from driving import as_dataset, assert_same_weights, dense, drive, keras, regression, twins

BATCHES = regression((7, 8, 5))


def unfreeze(model):
    model.layers[1].trainable = True
    model.compile(keras.optimizers.Adam(0.01), "mae", metrics=["mse"])
    model.make_train_function(force=True)


def freeze(model):
    model.layers[2].trainable = False
    model.make_train_function(force=True)


def partly_frozen():
    model = dense(keras.layers.Dense(3))
    model.layers[1].trainable = False
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse")
    return model


def at_second_epoch(change, model):
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda e, _: e == 1 and change(model))


def ours(model, change, epochs, **arguments):
    data = {"kind": "dataset", "value": as_dataset(BATCHES)}
    callbacks = [at_second_epoch(change, model)]
    outcome = drive(
        "fit", model, [], data=data, devices=2, epochs=epochs, callbacks=callbacks, **arguments
    )
    assert outcome["status"] == "completed", outcome["error"]
    return [logs["loss"] for logs in outcome["logs"]]


@pytest.mark.in_full
@pytest.mark.parametrize("change", [unfreeze, freeze])
@pytest.mark.parametrize("resumed", [False, True])
def test_the_change_takes_effect(change, resumed, tmp_path):
    model, reference = twins(partly_frozen)
    if resumed:
        ours(model, change, 2, checkpoint=str(tmp_path))
        model = partly_frozen()
    losses = ours(model, change, 3, checkpoint=str(tmp_path))
    callbacks = [at_second_epoch(change, reference)]
    history = reference.fit(as_dataset(BATCHES), epochs=3, callbacks=callbacks, shuffle=False)
    assert losses == pytest.approx(history.history["loss"], abs=1e-5)
    assert_same_weights(model, reference)
