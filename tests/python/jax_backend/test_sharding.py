"""`shard = TRUE`, and what the trainer's process does on JAX."""

import sys
from collections import Counter

import pytest

from driving import (
    MOST_DEVICES,
    assert_same_answer,
    assert_same_weights,
    dense,
    drive,
    fit,
    keras,
    kill_trainer,
    one_device,
    regression,
    twins,
)
from kerasfleet.backends.jax.running.state import DeviceState
from kerasfleet.hosts import near

layers = keras.layers
needs_four = pytest.mark.skipif(MOST_DEVICES < 4, reason="needs four devices")


def large():
    """The last kernel has no axis that divides by three or four."""
    middle = layers.Dense(256), layers.Dropout(0.2), layers.Dense(301), layers.Dense(127)
    return dense(*middle, optimizer=keras.optimizers.SGD(0.01, 0.9))


def at_batch(number, act):
    return keras.callbacks.LambdaCallback(on_train_batch_begin=lambda b, _: b == number and act())


def trainer_with(code, monkeypatch):
    """Has the real trainer run `code` first."""
    script, *arguments = near.script_command("run_trainer.py")[2:]
    prelude = (
        f"import os, runpy, sys; sys.argv.pop(0); sys.path.insert(0, os.path.dirname({script!r}))"
    )
    whole = f"{prelude}\n{code}\nrunpy.run_path({script!r}, run_name='__main__')"
    command = [sys.executable, "-B", "-c", whole, script, *arguments]
    monkeypatch.setattr(near, "script_command", lambda _: command)


@needs_four
def test_each_of_four_devices_holds_at_most_30_percent_and_the_answer_is_the_same(monkeypatch):
    held, clear = Counter(), DeviceState.clear

    def measuring(self):
        for array in self._arrays.values():
            held.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
        clear(self)

    monkeypatch.setattr(DeviceState, "clear", measuring)
    model, _ = assert_same_answer(large, regression((9, 8)), 4, control={"shard": True})
    state = sum(v.value.nbytes for v in (*model.weights, *model.optimizer.variables))
    assert len(held) == 4
    assert max(held.values()) <= 0.3 * state


def test_a_checkpoint_resumes_on_other_devices_sharded_or_not(tmp_path):
    model, reference = twins(large)
    ((x, y),) = regression([16])
    data = {"kind": "arrays", "value": [x, y], "batch_size": 8}
    for epochs, (devices, shard) in enumerate([(3, True), (1, False), (4, True)], 1):
        model = next(twins(large))
        arguments = {"data": data, "epochs": epochs, "checkpoint": str(tmp_path)}
        assert fit(model, [], devices, control={"shard": shard}, **arguments)["steps"] == 2
    reference.fit(x, y, 8, 3, shuffle=False, verbose=0)
    assert_same_weights(model, reference)


OUT_OF_MEMORY = """
import jax
from kerasfleet.backends.jax.running.step import ShardedStep
run, calls = ShardedStep.start, []
def running(self, first):
    calls.append(1)
    is_whole = all(its.sharding.is_fully_replicated for its in self._program.placements.values())
    if len(calls) == 3 and is_whole:
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
    return run(self, first)
ShardedStep.start = running
"""


@pytest.mark.skipif(MOST_DEVICES < 2, reason="needs two devices")
def test_a_lack_of_memory_restarts_with_shards_and_loses_nothing(monkeypatch):
    trainer_with(OUT_OF_MEMORY, monkeypatch)
    model, reference = twins(large)
    batches, control = regression((8, 7, 8, 7)), {"isolation": "process"}
    outcome = fit(model, batches, 2, control=control)
    one_device(reference, batches)
    assert [(i["kind"], i["remedy"]) for i in outcome["incidents"]] == [("out of memory", "shard")]
    assert "shard = TRUE" in outcome["messages"][0]
    assert_same_weights(model, reference)
    assert (
        "smaller batch" in drive("fit", large(), batches, control, devices=1)["error"]["hints"][-2]
    )


TELLING = """
import jax.monitoring
def note(event, **_):
    assert not any(sys.modules.get(name) for name in ("keras", "tensorflow"))
    if event.endswith(("cache_hits", "cache_misses")):
        with open({!r}, "a") as file:
            print(event.rpartition("_")[2], file=file)
jax.monitoring.register_event_listener(note)
"""


def test_a_restart_compiles_nothing_and_no_trainer_imports_keras(tmp_path, monkeypatch):
    trainer_with(TELLING.format(str(tmp_path / "events")), monkeypatch)
    arguments = {"callbacks": [at_batch(2, kill_trainer)], "temporary_folder": str(tmp_path)}
    outcome = fit(dense(), regression([8] * 4), 2, control={"isolation": "process"}, **arguments)
    assert len(outcome["incidents"]) == 1
    assert (tmp_path / "events").read_text().split() == ["misses", "hits"]
    assert [path.name for path in tmp_path.iterdir()] == ["events"]


@pytest.mark.skipif(MOST_DEVICES < 3, reason="needs three devices")
def test_a_restart_on_fewer_devices_keeps_the_answer():
    def build():
        return dense(layers.BatchNormalization(), layers.Dropout(0.5))

    model, reference = twins(build)
    deaths = ["F Unexpected Event status: 1"] * 2
    log = near.Child.log
    batches, callbacks = regression([7] * 5), [at_batch(n, kill_trainer) for n in (1, 3)]
    control = {"isolation": "process", "remedies": ["deterministic"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(near.Child, "log", lambda *a: log(*a) + deaths.pop())
        outcome = fit(model, batches, 3, control=control, callbacks=callbacks)
    one_device(reference, batches)
    assert len(outcome["devices"]) == 1
    assert_same_weights(model, reference)
