"""What is asked of JAX for GPUs. There are none, so Keras and the driver are made to say so."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from jax import export

from defaults import SETTINGS
from driving import assert_same_answer, keras
from kerasfleet.backends.choose import backend_of
from kerasfleet.backends.jax import private
from kerasfleet.backends.jax.running import devices
from kerasfleet.backends.jax.running.replicas import Replicas
from kerasfleet.batches.batch import Signature
from kerasfleet.cluster.membership import Cluster
from kerasfleet.hosts import placement
from kerasfleet.launcher.launcher import Launcher, Route
from kerasfleet.program.backend import Target
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import ArgumentError, TrainerError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.system.nvidia import Gpu
from kerasfleet.wire.protocol import Kind, Start, TensorType

layers = keras.layers
ONE_GPU = Target(False, True, False, False, "auto", True)


def model_of(shape, layer, dtype="float32"):
    inputs = keras.Input(shape, dtype=dtype)
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(layer(inputs))))
    model.compile("sgd", "mse")
    return model


def traced(model, rows=4, **target):
    """The training step for one GPU, or as `target` says, and the texts of its messages."""
    x = TensorType(model.input.dtype, (rows, *model.input.shape[1:]))
    program = Program(model, backend_of(model), replace(ONE_GPU, **target), None, said := Notices())
    signature = Signature([0, 1], (x, TensorType("float32", (rows, 1))))
    step = program.trace_signature(Kind.TRAIN, signature).step
    return step, [notice.text for notice in iter(said.take, None)]


def test_a_seed_says_that_determinism_must_be_asked_for():
    model = model_of((4,), layers.Dense(3))
    assert ["last digits" in text for text in traced(model, seeded=True)[1]] == [True]
    assert traced(model, seeded=True, deterministic=True)[1] == traced(model)[1] == []


@pytest.mark.parametrize("remedy", [False, True])
def test_the_options_that_the_compiler_gets(remedy, monkeypatch):
    mesh = devices.claim_devices(Start(("CPU:0",), in_session=True))
    monkeypatch.setattr(sys.modules[Replicas.__module__], "claim_devices", lambda _: mesh)
    lowered = mock.Mock()
    Replicas(Start(("GPU:0",), deterministic=remedy))._compile(lowered)
    options = [{"xla_gpu_deterministic_ops": True}] * remedy
    lowered.compile.assert_called_once_with(*options)


@pytest.fixture
def with_cudnn(monkeypatch):
    """Keras then picks cuDNN's kernels. A custom call of that name stands for each."""
    attention = jax.nn.dot_product_attention

    def marked(x):
        call = jax.ffi.ffi_call("cudnn_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return x + call(jax.lax.stop_gradient(x))

    def flash(query, *args, implementation=None, **kwargs):
        return attention(marked(query) if implementation == "cudnn" else query, *args, **kwargs)

    def lstm(x, h, c, *_, hidden_size, num_layers, bidirectional, **__):
        return jax.numpy.zeros((*x.shape[:2], hidden_size * len(h))) + marked(x).sum(), h, c

    for name, module in list(sys.modules.items()):
        if name.startswith("keras.") and "_can_use_flash_attention" in vars(module):
            monkeypatch.setattr(module, "_can_use_flash_attention", lambda *_, **__: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", flash)
    monkeypatch.setitem(sys.modules, "jax.experimental.rnn", mock.Mock(lstm=lstm))


def attending(x):
    return layers.MultiHeadAttention(2, 8)(x, x)


def has_cudnn(step):
    return "cudnn_kernel" in export.deserialize(bytearray(step.code)).mlir_module()


@pytest.mark.parametrize(
    "make",
    [lambda: attending, lambda: layers.LSTM(3), lambda: layers.Bidirectional(layers.LSTM(3))],
)
def test_cudnn_is_used_on_one_gpu_alone(make, with_cudnn):
    model = model_of((5, 4), make())
    targets = [{}, {"several_replicas": True}, {"gpu": False}]
    assert [has_cudnn(traced(model, **target)[0]) for target in targets] == [True, False, False]


FAR_CUDNN = """
import jax._src.cudnn.fused_attention_stablehlo as attention, jaxlib.gpu_rnn as rnn
rnn.compute_rnn_workspace_reserve_space_sizes = lambda inputs, units, *_: (1, 1000 * inputs + units)
attention.check_cudnn_version = lambda: 91200
attention.check_compute_capability = lambda least: float(least) <= 9
attention.is_cuda_compute_capability_equal = lambda its: its == "9.0"
"""


@pytest.mark.parametrize("has_cudnn", [True, False])
def test_a_far_gpu_gets_the_kernels_of_its_own_cudnn(has_cudnn, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAR_CUDNN * has_cudnn)
    command = ("env", f"PYTHONPATH={tmp_path}", sys.executable)
    with contextlib.closing(Launcher(Route(command, "jax", 60, 60, os.environ, "", False))) as far:
        for _ in far.connect(Notices()):
            pass
        attention = layers.MultiHeadAttention(2, 8, dtype="mixed_bfloat16")
        model = model_of((6, 4), lambda x: layers.LSTM(3)(attention(x, x)))
        step = traced(model, ask_machine=far.ask)[0]
    text = export.deserialize(bytearray(step.code)).mlir_module()
    has_lstm = has_cudnn and private.can_export_lstm_without_cuda()
    assert ["cudnn_rnn" in text, "tensor<4003xf32>" in text] == [has_lstm] * 2
    assert has_lstm or jax.__version_info__ < (0, 12) or not has_cudnn
    assert ("__cudnn$fmha" in text) == has_cudnn
    assert "CustomSPMDPartitioning" not in text  # That would hold an address in this process.


def test_long_sequences_are_told_how_to_keep_flash_attention(with_cudnn):
    model = model_of((4096, 4), attending)
    assert traced(model, 1, several_replicas=True)[1] == []
    (text,) = traced(model, 16, several_replicas=True)[1]
    assert "2.0 GB" in text
    step, said = traced(model, 16, several_replicas=True, flash_attention=True)
    assert (has_cudnn(step), said) == (True, [])


def test_cpus_of_a_machine_with_a_gpu_give_one_devices_answer(request, monkeypatch):
    rng = np.random.default_rng(1)
    batches = [(rng.normal(size=(6, 5, 4)).astype("f4"), np.ones((6, 1), "f4"))]
    fit = keras.Model.fit

    def without_cudnn(*args, **kwargs):
        monkeypatch.undo()
        return fit(*args, **kwargs)

    request.getfixturevalue("with_cudnn")
    monkeypatch.setattr(keras.Model, "fit", without_cudnn)
    assert_same_answer(lambda: model_of((5, 4), lambda x: layers.LSTM(3)(attending(x))), batches, 2)


def test_a_gpu_that_cannot_be_started_keeps_its_cause(monkeypatch):
    error = RuntimeError("Unable to initialize backend 'cuda': CUDA_ERROR_DEVICE_UNAVAILABLE")
    monkeypatch.setattr(jax, "local_devices", mock.Mock(side_effect=error))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    with pytest.raises(RuntimeError, match="DEVICE_UNAVAILABLE"):
        devices.claim_devices(Start(("GPU:0",)))


def test_preallocation_takes_what_is_free_on_the_fullest_card(monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(devices, "cards_of", lambda *_: [Gpu(90, 100, False), Gpu(50, 100, False)])
    devices._configure(Start(("GPU:0", "GPU:1"), preallocate=True), "GPU", [0, 1])
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
    assert float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == pytest.approx(0.46)


@pytest.mark.parametrize(
    ("own", "fraction"),
    [
        ({}, "1.00"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, "0.5"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, None),
    ],
)
def test_a_trainer_may_grow_to_the_whole_card_unless_its_machine_says_otherwise(
    own, fraction, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **own})
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    devices._configure(Start(("GPU:0",)), "GPU", [0])
    assert os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") == fraction


def placed(gpus=0, **cluster):
    session = backend_of(keras.Sequential()).devices()
    session = replace(session, gpus=tuple(f"GPU:{i}" for i in range(gpus)))
    joined = Cluster(0, 2, "a", ("a", 1), "job", frozenset("a"), **cluster) if cluster else None
    placement.place_near(session, SETTINGS, mock.Mock(), said := Notices(), joined, bool(joined))
    return [notice.text for notice in iter(said.take, None)]


def test_tasks_that_share_a_card_are_refused_and_unbound_ones_advised():
    for cluster in ({"neighbours": (0, 2)}, {"binding": "single:2"}):
        with pytest.raises(ArgumentError, match="share a GPU"):
            placed(1, crowd=2, **cluster)
    assert placed(1, crowd=2, binding="closest") == []
    (text,) = placed(2, crowd=2, neighbours=(0, 2))
    assert "--ntasks-per-node=1" in text


def test_a_tpu_is_not_passed_over_in_silence(monkeypatch):
    assert placed() == []
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert ["TPU" in text for text in placed()] == [True]


def test_amd_gpus_are_named(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    card = mock.Mock(**{"client.platform_version": "PJRT C API\nrocm 70000"})
    monkeypatch.setattr(jax, "devices", lambda *_: [card])
    assert ["ROCm" in text for text in placed()] == [True]


def test_a_trainer_on_a_thread_keeps_nccl_to_the_loopback_address():
    session = backend_of(keras.Sequential()).devices()
    session = replace(session, gpus=("GPU:0",), present=lambda: ["GPU:0"])
    settings = replace(SETTINGS, control=replace(SETTINGS.control, isolation="session"), env={})
    host = placement.place_near(session, settings, mock.Mock(), Notices()).host
    with host._meanwhile():
        assert subprocess.getoutput("echo $NCCL_SOCKET_IFNAME") == "lo"
    assert subprocess.getoutput("echo $NCCL_SOCKET_IFNAME") == ""


def test_a_cluster_on_an_old_jax_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 6, 2))
    with pytest.raises(TrainerError, match=r"JAX 0\.8\.2"):
        backend_of(keras.Sequential()).secured(Start(()), b"", "a", "")
