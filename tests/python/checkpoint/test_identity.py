"""What makes a script another fit than its checkpoint's, and what does not."""

import json
import random
import zipfile

import numpy as np
import pytest

from built_in_layers import NAMES, applied, input_of
from checkpointed import SGD, Adam, X, Y, at_epoch_end, contents, fail, run, trained
from driving import ON_JAX, dense, keras
from kerasfleet.backends.choose import backend_of
from kerasfleet.checkpoint.identity import settings_differences
from kerasfleet.program.backend import Target
from kerasfleet.program.program import Program
from kerasfleet.program.reports import reporting_parts, settings_of
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.resuming import first_weights

layers = keras.layers


@pytest.fixture
def unseeded(monkeypatch):
    """As in a session in which set_random_seed() has not been called."""
    monkeypatch.setitem(keras.utils.set_random_seed.__globals__, "get_random_seed", lambda: None)
    random.seed()


def refusal(*args, **kwargs):
    error = run(*args, **kwargs)["error"]
    assert error["kind"] == "checkpoint", error
    return error["message"]


def test_each_reported_setting_counts_and_is_named(tmp_path):
    def model(rate=0.1, seed=None, momentum=0.9, **more):
        middle = layers.Dropout(rate, seed=seed), layers.Dense(3, **more)
        return dense(*middle, optimizer=SGD(0.05, momentum))

    trained(model(), tmp_path)
    for other, text in [
        (model(rate=0.5), "`rate` of layer 2 (Dropout) was 0.1, and is now 0.5"),
        (model(seed=3), "`seed` of layer 2 (Dropout) was NULL"),
        (model(momentum=0.5), "`momentum` of the optimizer was 0.9"),
        (model(kernel_regularizer="l2"), "`kernel_regularizer` of layer 3 (Dense) was NULL"),
        (model(activity_regularizer="l1"), "and is now L1"),
    ]:
        assert text in refusal(other, tmp_path, epochs=2)
    assert "`seed` is now 2" in refusal(model(), tmp_path, seed=2)
    assert "`shuffle` was FALSE" in refusal(model(), tmp_path, data={"shuffle": True})
    assert trained(model(name="other"), tmp_path, seed=None, epochs=2)["steps"] == 3


def test_a_setting_that_keras_adds_or_a_callback_changes_is_the_same_fit(tmp_path, monkeypatch):
    model = dense(layers.Dropout(0.1))
    annealing = at_epoch_end(0, lambda: setattr(model.layers[2], "rate", 0.4))
    trained(model, tmp_path, callbacks=[annealing])
    assert trained(model, tmp_path, epochs=2)["steps"] == 3
    config = layers.Dropout.get_config
    monkeypatch.setattr(layers.Dropout, "get_config", lambda self: {**config(self), "new": 1})
    assert trained(dense(layers.Dropout(0.1)), tmp_path, epochs=3)["steps"] == 3


def test_a_layer_that_is_made_as_the_model_is_built_counts_too(tmp_path):
    def model(rate):
        class Late(keras.Model):
            def build(self, shape):
                self.noise, self.top = layers.Dropout(rate), layers.Dense(2)

            def call(self, x):
                return self.top(self.noise(x))

        late = Late()
        late.compile("sgd", "mse")
        return late

    trained(model(0.1), tmp_path)
    assert "(Dropout) was 0.1" in refusal(model(0.2), tmp_path)
    assert trained(model(0.1), tmp_path, epochs=2)["steps"] == 3


def test_no_built_in_layer_of_an_unseeded_script_differs_from_run_to_run(unseeded):
    def described():
        names = [n for n in NAMES if not (ON_JAX and input_of(n)[1] != "float32")]
        inputs = [keras.Input(input_of(name)[0], dtype=input_of(name)[1]) for name in names]
        model = keras.Model(inputs, list(map(applied, names, inputs)))
        model.compile("adam", "mse")
        target = Target(False, False, False, False, "auto", True)
        program = Program(model, backend_of(model), target, None, Notices())
        judged = list(first_weights.judged_weights(program))
        assert len(judged) > 80
        for label, weight, initializer in judged:
            value = first_weights.value_of(weight, program)
            assert not first_weights.was_set(value, initializer, program), label
            moved = value + np.float32(1e-3) * (np.arange(value.size) % 2 == 0).reshape(value.shape)
            assert value.size == 1 or first_weights.was_set(moved, initializer, program), label
        parts = reporting_parts(model, program.dialect)
        settings = {label: settings_of(part, program.dialect) for label, part in parts.items()}
        return json.loads(json.dumps(settings))

    assert settings_differences(described(), described()) == []


def test_a_second_phase_goes_by_the_weights_of_the_first(tmp_path, unseeded):
    def phases(first_epochs):
        model = dense()
        trained(model, tmp_path / "first", epochs=first_epochs)
        model.compile(Adam(0.01), "mse")
        return run(model, tmp_path / "second")

    assert [phases(1).get("steps") for _ in range(2)] == [3, 0]
    assert "began from other weights: `kernel` of layer 1" in phases(2)["error"]["message"]


def test_pretrained_weights_count_and_a_random_top_does_not(tmp_path, unseeded):
    def model(value):
        made = dense()
        if value is not None:
            made.layers[1].kernel.assign(np.full((4, 6), value))
        return made

    trained(model(0.1), tmp_path)
    for other in (0.2, None):
        assert "other weights" in refusal(model(other), tmp_path, epochs=2)
    same = model(0.1)
    assert [trained(same, tmp_path, epochs=epochs)["steps"] for epochs in (2, 3)] == [3, 3]
    loaded = model(None)
    loaded.set_weights(same.get_weights())
    assert trained(loaded, tmp_path, epochs=4)["steps"] == 3
    same.layers[1].kernel.assign(np.full((4, 6), 0.3))
    assert "other weights" in refusal(same, tmp_path, epochs=5)


def test_an_unseeded_script_that_warms_up_without_a_checkpoint_resumes(tmp_path, unseeded):
    def warmed_up(epochs):
        model = dense()
        model.fit(X, Y, epochs=epochs, verbose=0)
        return model

    trained(warmed_up(1), tmp_path)
    assert trained(warmed_up(1), tmp_path, epochs=2)["steps"] == 3
    assert "other weights" in refusal(warmed_up(2), tmp_path, epochs=3)


def test_with_no_step_left_another_rate_size_or_fewer_epochs_is_another_fit(tmp_path):
    trained(dense(), tmp_path, epochs=2)
    assert "rate was 0.05" in refusal(dense(optimizer=SGD(0.1, 0.9)), tmp_path, epochs=2)
    assert "`batch_size` was 8" in refusal(dense(), tmp_path, epochs=2, data={"batch_size": 4})
    assert "`epochs` is 1" in refusal(dense(), tmp_path, epochs=1)


def test_a_script_that_trains_in_stages_can_be_run_again(tmp_path):
    def script():
        model = dense()
        steps = [trained(model, tmp_path, epochs=1)["steps"]]
        model.optimizer.learning_rate.assign(0.01)
        steps.append(trained(model, tmp_path, epochs=3, data={"batch_size": 12})["steps"])
        return steps, model.get_weights()

    (steps, weights), (again, same_weights) = script(), script()
    assert (steps, again) == ([3, 4], [0, 0])
    np.testing.assert_equal(same_weights, weights)


def test_weights_that_are_not_finite_leave_the_last_finite_checkpoint(tmp_path):
    model = dense()
    spoiling = at_epoch_end(1, lambda: model.layers[1].bias.assign(np.full(6, np.inf)))
    control = {"on_nan": "continue"}
    (warning,) = trained(model, tmp_path, epochs=5, callbacks=[spoiling], control=control)[
        "warnings"
    ]
    assert "no longer finite" in warning
    again = dense(optimizer=SGD(0.01, 0.9))
    assert trained(again, tmp_path, epochs=5)["steps"] == 9
    assert all(np.isfinite(weight).all() for weight in again.get_weights())


def rewrite_manifest(folder, change):
    *older, path = sorted(folder.iterdir())
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as file:
        for name, content in {**members, "manifest.json": json.dumps(manifest)}.items():
            file.writestr(name, content)
    for each in older:
        each.unlink()


def naming_a_method(manifest):
    manifest["rebuilds"][0]["hook"] = "wipe"


def naming_a_module(manifest):
    compiled = json.loads(manifest["rebuilds"][0]["compiled"])
    compiled["loss"] = {"module": "this", "class_name": "function", "config": "s"}
    manifest["rebuilds"][0]["compiled"] = json.dumps(compiled)


def replacing_a_method(manifest):
    manifest["callbacks"]["Recompiling-1"] = {"on_epoch_end": None, "wipe": 1}


@pytest.mark.parametrize("change", [naming_a_method, naming_a_module, None, replacing_a_method])
def test_a_checkpoint_chooses_no_code(change, tmp_path, capfd):
    calls = []

    class Recompiling(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            calls.append(epoch)
            if len(calls) == 1:  # So a resumed fit has to compile from the stored settings.
                self.model.compile(Adam(0.01), keras.losses.Huber(), metrics=["mae"])
                self.model.make_train_function(force=True)

        def wipe(self, *_):
            calls.append("wiped")

    run(dense(), tmp_path, epochs=3, callbacks=[Recompiling(), at_epoch_end(1, fail)])
    rewrite_manifest(tmp_path, change or (lambda _: None))
    before, model = contents(tmp_path), dense()
    outcome = run(model, tmp_path, epochs=3, callbacks=[Recompiling()])
    if change in (naming_a_method, naming_a_module):
        assert (outcome["error"]["kind"], contents(tmp_path)) == ("checkpoint", before)
    else:
        assert (outcome["status"], calls[-1], type(model.loss)) == (
            "completed",
            2,
            keras.losses.Huber,
        )
    assert "wiped" not in calls
    assert "Zen of Python" not in capfd.readouterr().out
