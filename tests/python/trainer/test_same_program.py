"""In a fleet, a program is exported and compiled once, and the results are a cold call's."""

import contextlib
import gc
import weakref
from unittest import mock

import numpy as np
import pytest

from driving import ON_JAX, dense, drive, keras, kill_trainer, patched_trainer, regression, tf
from kerasfleet.hosts import near
from kerasfleet.hosts.fleet import Fleet
from kerasfleet.program import kept

layers = keras.layers
BATCHES = regression((8, 8, 8))

if ON_JAX:
    from kerasfleet.backends.jax import tracer as exporting

    EXPORT = "_Export"  # Each model is exported, but only a new program's export is sent.
    COMPILE = "jax.running.replicas import Replicas as owner", "_compile"
else:
    from kerasfleet.backends.tensorflow.tracing import export as exporting

    EXPORT = "_read_only_inputs"
    # This is traced once for each function that TensorFlow then has to optimise or compile.
    COMPILE = "tensorflow.running.library import Library as owner", "call"

COUNTING = """
from kerasfleet.backends.{0}
def counting(*args, original=owner.{1}):
    with open({path!r}, "a") as file:
        file.write(".")
    return original(*args)
owner.{1} = counting
"""


class Warm:
    """A fleet whose exports and compilations are counted."""

    def __init__(self, folder, trainers_code=""):
        self.fleet = Fleet()
        self._file = folder / "compilations"
        self._command = patched_trainer(
            COUNTING.format(*COMPILE, path=str(self._file)) + trainers_code
        )

    def run(self, model, **arguments):
        """Returns the results, and whether the call has exported and has compiled anything."""
        self._file.write_text("")
        with (
            mock.patch.object(near, "script_command", self._command),
            mock.patch.object(exporting, EXPORT, wraps=getattr(exporting, EXPORT)) as export,
        ):
            results = results_of(model, {"isolation": "process"}, fleet=self.fleet, **arguments)
        return results, (export.called, bool(self._file.read_text()))

    def close(self):
        self.fleet.close()


BOTH, NEITHER = (True, True), (False, False)


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    with contextlib.closing(Warm(tmp_path_factory.mktemp("warm"))) as made:
        yield made


def results_of(model, control=None, job="fit", batches=BATCHES, devices=1, **arguments):
    """By default from a cold call. Arrays are given as their bytes."""
    if job == "predict":
        batches = [batch[:1] for batch in batches]
    outcome = drive(job, model, batches, control, devices=devices, **arguments)
    assert outcome["status"] == "completed", outcome["error"]
    arrays = [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]
    value = np.asarray(outcome["value"]).tobytes() if job == "predict" else outcome.get("value")
    return [array.tobytes() for array in arrays], outcome.get("logs"), value


def usual(seed, rate=0.01, dropout=0.3, penalty=0.01, decay=0.01, **compiling):
    keras.utils.set_random_seed(seed)
    middle = layers.Dense(3, "relu", kernel_regularizer=keras.regularizers.L2(penalty))
    optimizer = keras.optimizers.AdamW(rate, weight_decay=decay)
    noisy = layers.BatchNormalization(), layers.Dropout(dropout)
    return dense(middle, *noisy, optimizer=optimizer, **compiling)


def with_table(value):
    """The step captures an array that a printed trace would abridge. One element has `value`."""
    table = np.zeros((2000, 6), "f4")
    table[1000, 3] = value
    table = keras.ops.convert_to_tensor(table)
    keras.utils.set_random_seed(1)
    return dense(layers.Lambda(lambda x: x + keras.ops.sum(table, 0), output_shape=(6,)))


@pytest.mark.guarantee("same answer")
def test_another_seed_and_rate_need_no_export_and_no_compilation(warm):
    assert warm.run(usual(1))[1] == BOTH
    assert warm.run(usual(2, rate=0.1)) == (results_of(usual(2, rate=0.1)), NEITHER)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda v: usual(1, dropout=v), id="dropout", marks=pytest.mark.in_full),
        pytest.param(lambda v: usual(1, penalty=v), id="penalty", marks=pytest.mark.in_full),
        pytest.param(lambda v: usual(1, decay=v), id="decay", marks=pytest.mark.in_full),
        pytest.param(with_table, id="one element", marks=pytest.mark.guarantee("same answer")),
    ],
)
def test_models_that_differ_in_one_constant_share_nothing(build, warm):
    first, _ = warm.run(build(0.125))
    second, (exported, compiled) = warm.run(build(0.5))
    assert compiled
    assert exported or (build is with_table and not ON_JAX)  # It then travels beside the graph.
    assert first != second == results_of(build(0.5))
    assert warm.run(build(0.125)) == (first, NEITHER)


@pytest.mark.in_full
@pytest.mark.parametrize("job", ["evaluate", "predict"])
def test_other_steps_are_shared_too_and_take_each_models_own_weights(job, warm):
    first, _ = warm.run(usual(1), job=job)
    second, work = warm.run(usual(2), job=job)
    assert work == NEITHER
    assert first[2] != second[2]
    assert second == results_of(usual(2), job=job)


@pytest.mark.in_full
def test_several_replicas_and_batches_of_several_sizes(warm):
    given = {"devices": 2, "batches": regression((8, 8, 5, 1))}
    warm.run(usual(1), **given)
    assert warm.run(usual(2), **given) == (results_of(usual(2), **given), NEITHER)


@pytest.mark.in_full
def test_a_trainer_that_is_killed_within_a_fit_compiles_the_kept_export(warm):
    warm.run(usual(1))
    kill = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, _: i == 1 and kill_trainer())
    cold = results_of(usual(2))
    assert warm.run(usual(2), callbacks=[kill]) == (cold, (False, True))
    assert warm.run(usual(2)) == (cold, NEITHER)


@pytest.mark.in_full
def test_nothing_that_is_kept_holds_a_model(warm):
    warm.run(model := usual(1, dropout=0.7))
    weight = weakref.ref(model.weights[0])
    del model
    warm.run(usual(1))  # The backend itself remembers its latest trace.
    gc.collect()
    assert weight() is None


@pytest.mark.in_full
def test_a_step_that_has_been_dropped_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "_MOST_STEPS", 1)
    in_trainer = "from kerasfleet.program import kept; kept._MOST_STEPS = 1"
    with contextlib.closing(Warm(tmp_path, in_trainer)) as small:
        small.run(dense())
        small.run(dense(loss="mae"))
        assert small.run(dense(loss="mae"))[1] == NEITHER
        assert small.run(dense())[1] == BOTH
        small.close()
        assert small.run(dense())[1] == BOTH


def test_the_most_recently_used_values_that_fit_are_kept(monkeypatch):
    monkeypatch.setattr(kept, "_MOST_STEPS", 2)
    monkeypatch.setattr(kept, "_MOST_BYTES", 10)
    values = kept.Kept()
    for name, size in {"used": 4, "old": 1, "new": 4, "large": 11}.items():
        values.add(name, name, size)
    assert values.find("used") == "used"
    assert values.trim() == ["large", "old"]
    values.add("newest", "newest", 6)
    assert values.trim() == ["new"]
    assert values.find("new") is None


@pytest.mark.in_full
@pytest.mark.tensorflow
def test_a_raw_random_stream_starts_anew_for_each_model(warm):
    def build():
        keras.utils.set_random_seed(1)
        return dense(layers.Lambda(lambda x: x + tf.random.normal([6], seed=1), output_shape=(6,)))

    first, _ = warm.run(build())
    assert warm.run(build()) == (first, (False, True))


@pytest.mark.tensorflow
@pytest.mark.in_full
def test_what_xla_has_compiled_is_kept(warm):
    warm.run(usual(1, jit_compile=True))
    cold = results_of(usual(2, jit_compile=True))
    assert warm.run(usual(2, jit_compile=True)) == (cold, NEITHER)


@pytest.mark.in_full
def test_neither_names_nor_inner_functions_tell_two_programs_apart(warm):
    def build(seed, names):
        keras.utils.set_random_seed(seed)
        first, second = (layers.Dense(6, "silu", name=name) for name in names)
        return dense(first, second, layers.Reshape((3, 2)), layers.GRU(2))

    warm.run(build(1, "ab"))
    assert warm.run(build(2, "ba")) == (results_of(build(2, "ab")), NEITHER)
