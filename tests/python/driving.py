"""Drives runs as R does, in a session with several devices: CPUs, or GPUs for `make test-gpu`."""

import atexit
import math
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

ON_JAX = os.environ.get("KERAS_BACKEND") == "jax"
KIND = os.environ.get("KERASFLEET_TEST_DEVICES", "CPU")


def make_jax_devices():
    """Returns the most that a test can have. JAX cannot divide a card."""
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
    # Compiling takes most of a small fit's time, and many tests have the same model.
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if KIND == "CPU":
        jax.config.update("jax_platforms", "cpu")
        return 4
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_default_matmul_precision", "highest")  # The default rounds to 1e-3.
    return len(jax.devices("gpu"))


def make_tensorflow_devices():
    """With fewer than three cards, each is divided."""
    config, split = tf.config, tf.config.LogicalDeviceConfiguration
    config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], [split()] * 3)
    if KIND == "CPU":
        config.set_visible_devices([], "GPU")
        return
    cards = config.list_physical_devices("GPU")
    assert cards, "TensorFlow sees no GPU."
    config.experimental.enable_tensor_float_32_execution(False)  # It rounds to 1e-3.
    for card in cards:
        if len(cards) < 3:
            config.set_logical_device_configuration(card, [split(512)] * math.ceil(3 / len(cards)))
        else:
            config.experimental.set_memory_growth(card, True)


if ON_JAX:
    tf, MOST_DEVICES = None, make_jax_devices()
else:
    import tensorflow as tf

    make_tensorflow_devices()
    MOST_DEVICES = math.inf

import keras  # noqa: E402

from defaults import CONTROL  # noqa: E402
from kerasfleet.bridge.api import Run  # noqa: E402
from kerasfleet.hosts import near  # noqa: E402

ROWS = (7, 8, 1, 5, 6)


def drive(job, model, batches, control=None, **arguments):
    """The outcome, with the texts of "warnings", of "messages" and of what was "printed"."""
    arguments = {
        "data": {"kind": "iterator", "value": iter(batches)},
        "control": {**CONTROL, "isolation": "session", "step_timeout": 60, **(control or {})},
        "env": dict(os.environ),
        **arguments,
    }
    if isinstance(arguments.get("devices"), int):
        arguments["devices"] = min(arguments["devices"], MOST_DEVICES)
    run, deadline = Run(job, model, arguments), time.monotonic() + 400
    said = {"warning": [], "message": [], "print": []}
    while (request := run.advance())["what"] != "done":
        assert time.monotonic() < deadline
        if request["what"] == "call":
            run.call()
        elif request["what"] in said:
            said[request["what"]].append(request["text"])
    texts = dict(zip(("warnings", "messages", "printed"), said.values(), strict=True))
    return {**run.outcome(), **texts}


def fit(model, batches, devices=2, **arguments):
    outcome = drive("fit", model, batches, devices=devices, **arguments)
    if "error" in outcome:
        raise AssertionError(outcome["error"]) from outcome["error"]["parent"]
    return outcome


def regression(rows=ROWS, weighted=False):
    rng = np.random.default_rng(1)
    batches = []
    for n in rows:
        x, y = rng.normal(size=(n, 4)).astype("f4"), rng.normal(size=(n, 2)).astype("f4")
        batches.append((x, y, rng.uniform(0.1, 2, n).astype("f4")) if weighted else (x, y))
    return batches


def dense(*middle, cls=keras.Model, dtype=None, **compiling):
    inputs = keras.Input((4,))
    x = keras.layers.Dense(6, "tanh", dtype=dtype)(inputs)
    for layer in middle:
        x = layer(x)
    model = cls(inputs, keras.layers.Dense(2, dtype=dtype)(x))
    model.compile(**{"optimizer": keras.optimizers.SGD(0.05, 0.9), "loss": "mse", **compiling})
    return model


def twins(build):
    for _ in range(2):
        keras.utils.set_random_seed(1)
        yield build()


def as_dataset(batches):
    def spec(*arrays):
        sizes = zip(*(array.shape[1:] for array in arrays), strict=True)
        shape = (each[0] if len(set(each)) == 1 else None for each in sizes)
        return tf.TensorSpec((None, *shape), tf.constant(arrays[0]).dtype)

    specs = tf.nest.map_structure(spec, *batches)
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(batches)))


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def kill_trainer():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGKILL)


def patched_trainer(code):
    """Stands in for `near.script_command`. The real trainer runs `code` first."""
    *python, script, session = near.script_command("run_trainer.py")
    start = f"import runpy, sys; sys.path.insert(0, {os.path.dirname(script)!r})"
    run = f"runpy.run_path({script!r}, run_name='__main__')"
    return lambda _: [*python, "-c", f"{start}\n{code}\n{run}", session]


def one_device(model, batches, **arguments):
    """Trains with plain fit(), and returns the last epoch's logs."""
    data = Batches(batches) if ON_JAX else as_dataset(batches)
    history = model.fit(data, shuffle=False, verbose=0, **arguments).history
    return {name: values[-1] for name, values in history.items()}


def assert_same_weights(model, reference, tolerance=1e-5):
    ours = [*model.weights, *model.optimizer.variables]
    theirs = [*reference.weights, *reference.optimizer.variables]
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), tolerance, tolerance, err_msg=a.path)


def assert_same_answer(build, batches, devices, tolerance=1e-5, told=(), **arguments):
    """On all `devices`, unless one message is to have `told` why on one, in these words."""
    model, reference = twins(build)
    outcome = fit(model, batches, devices, **arguments)
    expected = one_device(reference, batches)
    assert outcome["warnings"] == [], outcome["warnings"]
    assert outcome["steps"] == len(batches)
    fallbacks = [text for text in outcome["messages"] if "runs on one device" in text]
    assert len(fallbacks) == bool(told), fallbacks
    assert all(words in fallbacks[0] for words in told), fallbacks
    assert not told or len(outcome["devices"]) == 1
    assert_same_weights(model, reference, tolerance)
    (logs,) = outcome["logs"]
    assert list(logs) == list(expected), (list(logs), list(expected))
    for name, value in expected.items():
        np.testing.assert_allclose(logs[name], value, tolerance, tolerance, err_msg=name)
    return model, reference
