"""How a trainer is started on GPUs, which are only pretended, and what the session keeps."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from defaults import SETTINGS
from driving import assert_same_weights, dense, drive, fit, one_device, regression, twins
from kerasfleet.backends.choose import backend_of
from kerasfleet.backends.tensorflow.op_libraries import loaded_op_libraries
from kerasfleet.backends.tensorflow.running.devices import claim_devices, local_names
from kerasfleet.batches.batch import Signature
from kerasfleet.cluster.membership import Cluster
from kerasfleet.hosts import placement
from kerasfleet.program.backend import Target
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.supervisor.remedies import Remedy, apply
from kerasfleet.system.nvidia import Gpu
from kerasfleet.wire.protocol import Kind, Start, TensorType

GPUS = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(3)]
CLUSTER = Cluster(1, 2, "a", ("a", 1), "job", frozenset("a"), neighbours=(1, 2), crowd=2)


@pytest.fixture
def place(monkeypatch):
    def run(gpus, cluster=None, exclusive=False, parts=None):
        monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: parts)
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: GPUS[:gpus])
        monkeypatch.setattr(placement, "query_gpus", lambda _: [Gpu(9, 10, exclusive)] * gpus)
        session = backend_of(keras.Sequential()).devices()
        return placement.place_near(
            session, SETTINGS, mock.Mock(), Notices(), cluster, bool(cluster)
        ).start

    return run


@pytest.mark.parametrize(("remedies", "own"), [((), [2, 1]), ([Remedy.ONE_DEVICE], [2])])
def test_a_child_sees_only_its_own_gpus(remedies, own, monkeypatch):
    seen, growing = [], []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: GPUS)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpus, _: seen.extend(gpus))
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda g, _: growing.append(g))
    start, _ = apply(remedies, Start(("GPU:2", "GPU:1")), {})
    claim_devices(start)
    assert seen == growing == [GPUS[i] for i in own]
    assert local_names(start) == ("GPU:0", "GPU:1")[: len(own)]
    assert local_names(replace(start, in_session=True)) == start.devices


def test_a_child_without_its_gpu_names_the_variable(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: GPUS[:1])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
    outcome = drive("fit", dense(), regression(), {"isolation": "process"}, env=env)
    assert [incident["remedy"] for incident in outcome["incidents"]] == ["none"]
    hints = " ".join(outcome["error"]["hints"])
    assert 'CUDA_VISIBLE_DEVICES is "-1"' in hints
    assert "labels" not in hints


def test_workers_that_share_a_card_use_the_ring(place):
    assert [(s.devices, s.nccl) for s in (place(1, CLUSTER), place(2, CLUSTER))] == [
        (("GPU:0",), False),
        (("GPU:1",), True),
    ]


def test_a_card_that_the_session_has_divided_is_divided_alike_and_uses_the_ring(place, monkeypatch):
    parts, divided = [tf.config.LogicalDeviceConfiguration(512)] * 3, []
    start = place(1, parts=parts)
    assert (start.devices, start.nccl) == (("GPU:0",) * 3, False)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: GPUS)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *_: None)
    monkeypatch.setattr(tf.config, "set_logical_device_configuration", lambda *a: divided.append(a))
    claim_devices(start)
    assert divided == [(GPUS[0], parts)]


def test_exclusive_mode_is_refused_in_a_cluster(place):
    with pytest.raises(ArgumentError, match="exclusive-process mode"):
        place(2, CLUSTER, exclusive=True)


def test_the_sessions_settings_are_passed_on(place):
    assert (place(0).tf32, place(0).deterministic) == (True, False)
    config.enable_tensor_float_32_execution(False)
    config.enable_op_determinism()
    try:
        assert (place(0).tf32, place(0).deterministic) == (False, True)
    finally:
        config.enable_tensor_float_32_execution(True)
        config.disable_op_determinism()


# An operation that does nothing, through TensorFlow's C interface, which compiles at once.
CUSTOM_OP = """
void *TF_NewStatus(void), *TF_NewOpDefinitionBuilder(const char *);
void TF_OpDefinitionBuilderSetIsStateful(void *, _Bool), TF_RegisterOpDefinition(void *, void *);
void *TF_NewKernelBuilder(const char *, const char *, void *, void *, void *);
void TF_RegisterKernelBuilder(const char *, void *, void *);
static void compute(void *kernel, void *context) {}
__attribute__((constructor)) static void init(void) {
  void *op = TF_NewOpDefinitionBuilder("FleetIdle"), *status = TF_NewStatus();
  TF_OpDefinitionBuilderSetIsStateful(op, 1);
  TF_RegisterOpDefinition(op, status);
  void *kernel = TF_NewKernelBuilder("FleetIdle", "CPU", 0, compute, 0);
  TF_RegisterKernelBuilder("FleetIdle", kernel, status);
}
"""


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="Only Linux lists its libraries")
def test_a_custom_op_reaches_the_trainer(tmp_path):
    assert loaded_op_libraries() == ()
    path = str(tmp_path.resolve() / "idle.so")
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", *tf.sysconfig.get_link_flags()]
    subprocess.run(command, input=CUSTOM_OP, text=True, check=True, timeout=60)
    library = tf.load_op_library(path)
    assert loaded_op_libraries() == (path,)

    class Idle(keras.layers.Layer):
        def call(self, x):
            with tf.control_dependencies([library.fleet_idle()]):
                return tf.identity(x)

    assert fit(dense(Idle()), regression(), 1, control={"isolation": "process"})["steps"] == 5


@pytest.mark.parametrize("seed", [1, None])
def test_a_thread_applies_a_remedy_or_says_that_it_cannot(seed, monkeypatch):
    states = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: states.append(config.is_op_determinism_enabled())
    )
    monkeypatch.setattr(context, "global_seed", lambda: seed)
    control = {"remedies": ["deterministic", "no_p2p"]}
    said = " ".join(fit(dense(), regression(), 1, control=control, callbacks=[note])["messages"])
    assert states == [seed is not None]
    assert ("set_random_seed()" in said) == (seed is None)
    assert "NCCL_P2P_DISABLE" in said
    assert not config.is_op_determinism_enabled()


def test_slots_wait_on_the_host_until_a_plain_fit_needs_them(tmp_path):
    def build():
        with tf.device("CPU:1"):
            scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
            return dense(optimizer=scaled, jit_compile=True)

    def slot_devices():
        return {v.handle.device[-5:] for v in model.optimizer.variables if v.ndim}

    model, reference = twins(build)
    batches = regression((4, 4))
    fit(model, batches, 1)
    model.save(tmp_path / "model.keras")
    assert slot_devices() == {"CPU:0"}
    with tf.device("CPU:1"):
        one_device(model, batches)
        one_device(reference, batches * 2)
    assert slot_devices() == {"CPU:1"}
    assert "apply" not in vars(model.optimizer)
    assert_same_weights(model, reference)


def test_a_seed_leaves_a_gpu_its_speed_and_says_so(monkeypatch):
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: GPUS[:1])
    session, notices = backend_of(model := dense()).devices(), Notices()
    start = placement.place_near(session, replace(SETTINGS, seed=1), mock.Mock(), notices).start
    assert (start.devices, start.deterministic) == (("GPU:0",), False)
    target = Target(False, True, False, True, "auto", True)
    signature = Signature([0, 1], tuple(TensorType("float32", (None, n)) for n in (4, 2)))
    Program(model, backend_of(model), target, 1, notices).trace_signature(Kind.TRAIN, signature)
    assert ["last digits" in notice.text for notice in iter(notices.take, None)] == [True]
