"""Small fits of arrays with a checkpoint."""

from driving import drive, keras, regression

((X, Y),) = regression((24,))
SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


def run(model, folder, arrays=(X, Y), resume="auto", data=None, control=(), **arguments):
    data = {"kind": "arrays", "value": list(arrays), "batch_size": 8, **(data or {})}
    arguments = {"devices": 1, "seed": 1, "checkpoint": folder and str(folder), **arguments}
    return drive("fit", model, [], {"resume": resume, **dict(control)}, data=data, **arguments)


def trained(*args, **kwargs):
    outcome = run(*args, **kwargs)
    assert "error" not in outcome, outcome["error"]
    return outcome


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def at_epoch_end(epoch, act):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda e, _: e == epoch and act())


def fail():
    raise RuntimeError("power cut")
