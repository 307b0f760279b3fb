"""`jit_compile` on one replica."""

from driving import (
    assert_same_answer,
    assert_same_weights,
    dense,
    drive,
    fit,
    keras,
    regression,
    tf,
    twins,
)
from kerasfleet.wire.protocol import Xla

layers = keras.layers


def uncompilable():
    def call(x):
        return x + 0 * tf.strings.to_number(tf.as_string(tf.stop_gradient(x)))

    return layers.Lambda(call, output_shape=(6,))


def test_true_gives_the_answer_of_fit():
    def build():
        return dense(layers.BatchNormalization(), layers.Dropout(0.3, seed=1), jit_compile=True)

    assert_same_answer(build, regression((8, 7, 8, 5)), 1)


def test_true_really_compiles():
    error = drive("fit", dense(uncompilable(), jit_compile=True), regression(), devices=1)["error"]
    assert "XLA" in str(error["hints"])


def test_auto_runs_without_xla_what_it_cannot_compile(monkeypatch):
    model, reference = twins(lambda: dense(uncompilable(), jit_compile=False))
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: True)  # as on a GPU
    model.compile(model.optimizer, "mse")
    assert model.jit_compile
    fit(model, regression(), 1)
    for batch in regression():
        reference.train_on_batch(*batch)
    assert_same_weights(model, reference)


def test_auto_gives_way_to_determinism_on_a_gpu():
    assert [xla.under(deterministic_on_gpu=True) for xla in Xla] == [Xla.OFF, Xla.OFF, Xla.ON]


def test_several_replicas_say_once_that_they_do_without(monkeypatch):
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: False)
    validation = {"kind": "iterator", "value": iter(regression())}
    outcome = fit(dense(jit_compile=True), regression(), 2, validation=validation)
    assert sum("jit_compile" in text for text in outcome["messages"]) == 1
