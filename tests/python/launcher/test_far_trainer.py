"""A real trainer behind a launcher, against a local one."""

import contextlib
import importlib
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from driving import KIND, ON_JAX, assert_same_weights, dense, drive, fit, keras, regression, twins
from kerasfleet.hosts.fleet import Fleet
from kerasfleet.launcher.expectations import Expectations
from kerasfleet.launcher.machine import Machine
from kerasfleet.launcher.trainer import FarTrainer
from kerasfleet.wire.channel import Pickled
from kerasfleet.wire.protocol import Load

LINK = Path(__file__).parents[2] / "testthat" / "fixtures" / "slow_link.py"


def far(milliseconds=2, megabits=1000, **control):
    launcher = [sys.executable, str(LINK), str(milliseconds), str(megabits), sys.executable]
    return {"isolation": "auto", "launcher": launcher, **control}


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return tmp_path_factory.mktemp("link") / "record"


@pytest.fixture(scope="module")
def warm(record):
    """The arguments with which calls share one link."""
    with contextlib.closing(Fleet()) as fleet:
        yield {"fleet": fleet, "env": {**os.environ, "LINK_RECORD": str(record)}}


def wide(units=8):
    model = keras.Sequential(
        [keras.Input((256,)), keras.layers.Dense(units), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model


def arrays(rows=4000, **data):
    x = np.asfortranarray(np.random.default_rng(1).normal(size=(rows, 256)))
    return {"kind": "arrays", "value": [x, x[:, :1].copy()], "batch_size": 50, **data}


@pytest.mark.guarantee("same answer")
@pytest.mark.parametrize("shuffle", [True, False])
def test_arrays_cross_once_and_give_the_local_result(warm, record, shuffle):
    model, reference = twins(wide)
    arguments = {"epochs": 4, "seed": 1, "validation_split": 0.25}

    def train(model, **more):
        validation = {"kind": "split", "batch_size": 50}
        return fit(
            model, [], data=arrays(shuffle=shuffle), validation=validation, **arguments, **more
        )

    before = record.stat().st_size if record.exists() else 0
    assert train(model, control=far(), **warm)["logs"] == train(reference)["logs"]
    assert_same_weights(model, reference, tolerance=0)
    assert 1 < (record.stat().st_size - before) / (4000 * 256 * 4) < 1.3


def test_a_bad_step_is_found_there(warm):
    batches = regression((6,) * 12)
    batches[6][0][2, 1] = np.inf
    model, reference = twins(dense)
    outcome = fit(model, batches, control=far(on_nan="skip"), **warm)
    fit(reference, batches[:6] + batches[7:])
    assert [incident["step"] for incident in outcome["incidents"]] == [7]
    assert_same_weights(model, reference, tolerance=0)


@pytest.mark.jax
def test_weights_are_divided_there_and_a_large_snapshot_comes_whole(warm):
    model, reference = twins(lambda: wide(4096))
    fit(model, [], data=arrays(200), control=far(shard=True), epochs=2, **warm)
    fit(reference, [], data=arrays(200), control={"shard": True}, epochs=2)
    assert_same_weights(model, reference, tolerance=0)


def far_trainer():
    """The last of the line of processes from this one: the link, the relay and the trainer."""
    pid = os.getpid()
    while children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        named = [c for c in children if b"reap_" not in Path(f"/proc/{c}/cmdline").read_bytes()]
        pid = int(named[-1])
    return pid


@pytest.mark.in_full
@pytest.mark.jax
def test_a_slow_transfer_is_no_stall_but_a_frozen_trainer_is():
    def freeze(epoch, _):
        if epoch == 0:
            os.kill(far_trainer(), signal.SIGSTOP)

    model, reference = twins(wide)
    data = {"rows": 1200, "batch_size": 300}
    control, callbacks = (
        far(20, 2, step_timeout=0.3),
        [keras.callbacks.LambdaCallback(on_epoch_end=freeze)],
    )
    outcome = fit(model, [], 1, data=arrays(**data), control=control, callbacks=callbacks, epochs=2)
    fit(reference, [], 1, data=arrays(**data), epochs=2)
    assert [(each["step"], each["kind"]) for each in outcome["incidents"]] == [(5, "stall")]
    assert_same_weights(model, reference)
    assert outcome["timing"]["link"] > 2
    assert sum("The link has held" in text for text in outcome["messages"]) == 1


@pytest.mark.jax
def test_an_outage_is_outlasted(tmp_path):
    """The launcher fails twice after its first run."""
    runs = tmp_path / "runs"
    script = f'echo >> {runs}; case $(wc -l < {runs}) in 2|3) exit 255;; esac; exec "$@"'
    control = {
        "isolation": "auto",
        "worker_timeout": np.inf,
        "startup_timeout": np.inf,
        "launcher": ["sh", "-c", script, "sh", sys.executable],
        "max_restarts": 1,
    }

    def cut(epoch, _):
        stat = Path(f"/proc/{far_trainer()}/stat").read_text()
        os.kill(int(stat.rpartition(")")[2].split()[1]), signal.SIGKILL) if epoch == 0 else None

    model, reference = twins(wide)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=cut)]
    outcome = fit(model, [], 1, data=arrays(200), control=control, callbacks=callbacks, epochs=2)
    fit(reference, [], 1, data=arrays(200), epochs=2)
    assert_same_weights(model, reference, tolerance=0)
    assert len((tmp_path / "runs").read_text()) == 4
    assert sum("Trying again" in text for text in outcome["messages"]) == 1


@pytest.mark.on_both
@pytest.mark.skipif(KIND == "GPU", reason="The trainer would find its GPUs.")
def test_the_devices_are_the_far_machines_and_steps_are_traced_for_them(monkeypatch):
    """The survey is made to report two GPUs, which the trainer then fails to find."""
    survey, loaded = Machine.from_survey, []
    monkeypatch.setattr(Machine, "from_survey", lambda *given: replace(survey(*given), gpus=2))
    ask = Expectations.ask
    monkeypatch.setattr(Expectations, "ask", lambda *given: loaded.append(given[1]) or ask(*given))
    with contextlib.closing(Fleet()) as fleet:
        outcome = drive("fit", dense(), regression(), far(), fleet=fleet)
        refused = drive("fit", dense(), regression(), far(), fleet=fleet, devices=["GPU:2"])
    assert outcome["devices"] == ["GPU:0", "GPU:1"]
    assert "did not find its GPUs" in outcome["error"]["message"]
    assert "but the launcher, on" in refused["error"]["message"]
    if ON_JAX:
        from jax import export

        step = next(command.step for command in loaded if isinstance(command, Load))
        assert export.deserialize(bytearray(step.code)).platforms == ("cuda",)


@pytest.mark.skipif(KIND == "GPU", reason="The backend would use the card.")
def test_a_card_that_the_backend_cannot_use_is_refused_unless_the_cpu_is_named(tmp_path):
    (driver := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9000, 9000, Default\n")
    driver.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with contextlib.closing(Fleet()) as fleet:
        *refused, named = (
            drive("fit", dense(), regression(), far(), fleet=fleet, env=env, devices=devices)
            for devices in (None, 2, ["CPU:0"])
        )
    assert all("has 1 GPU(s), but its" in each["error"]["message"] for each in refused)
    assert named["status"] == "completed"


@pytest.mark.guarantee("never hangs")
def test_a_command_that_the_trainer_cannot_read_is_an_error_and_no_stall(monkeypatch):
    class Unreadable:
        def __reduce__(self):
            return importlib.import_module, ("not_on_that_machine",)

    def spoilt(trainer, command):
        return [
            Unreadable() if isinstance(command, Load) else each for each in sent(trainer, command)
        ]

    sent = FarTrainer.messages_for
    monkeypatch.setattr(FarTrainer, "messages_for", spoilt)
    outcome = drive("fit", dense(), regression(), far(startup_timeout=60), devices=1)
    assert [incident["kind"] for incident in outcome["incidents"]] == ["error"]
    assert "not_on_that_machine" in str(outcome["error"])


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", ml_dtypes.bfloat16])
def test_arrays_go_in_a_form_that_any_numpy_reads(dtype):
    large = np.arange(300 * 400).reshape(300, 400).astype(dtype)
    text = np.array([[b"a", b""]], object)
    values = [large, large.T, large[::2, 1:], large[:2, :3], large[:0], large[1, 1], text, text[:0]]
    values += [np.array(large[1, 1]), np.zeros_like(large)]
    frames = Pickled(is_portable=True).encode(values)
    assert b"numpy._core" not in bytes(frames[0])
    for value, read in zip(values, Pickled().decode(frames), strict=True):
        assert type(read) is type(value)
        np.testing.assert_array_equal(read, value, strict=True)


@pytest.mark.tensorflow
def test_predictions_that_have_more_rows_than_the_batch_come_back(warm):
    flat = keras.layers.Lambda(lambda x: keras.ops.reshape(x, (-1, 4)))
    model = keras.Sequential([keras.Input((4096,)), flat])
    x = np.ones((1024, 4096), "f4")
    outcome = drive("predict", model, [(x,)], far(), devices=1, **warm)
    np.testing.assert_array_equal(outcome["value"], x.reshape(-1, 4))
