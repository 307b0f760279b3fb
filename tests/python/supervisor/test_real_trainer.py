"""What the real trainer does with remedies, and which host it gets."""

import contextlib
import signal
import socket
from unittest import mock

import keras
import psutil
import pytest
import tensorflow as tf

from defaults import SETTINGS
from driving import (
    assert_same_answer,
    assert_same_weights,
    dense,
    fit,
    patched_trainer,
    regression,
    twins,
)
from kerasfleet.backends.choose import backend_of
from kerasfleet.hosts import near, placement
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.system.nvidia import Gpu
from kerasfleet.wire.channel import SocketChannel

# The real trainer, which first writes down the state that it finds itself in.
TELLING = """
import os
sys.modules["keras"] = None
from tensorflow.python.framework.config import is_op_determinism_enabled
from kerasfleet.backends.tensorflow.running.replicas import Replicas
original = Replicas.__init__
def init(self, start):
    original(self, start)
    state = os.environ.get("NCCL_P2P_DISABLE"), start.nccl, is_op_determinism_enabled()
    assert os.environ["NCCL_DEBUG"]
    with open(path, "w") as file:
        print(len(self._strategy.devices), *state, file=file)
Replicas.__init__ = init
"""


@pytest.mark.in_full
@pytest.mark.parametrize(
    ("remedies", "state"),
    [
        (["no_p2p", "deterministic"], "2 1 True True"),
        (["no_nccl", "one_device"], "1 None False False"),
    ],
)
def test_each_remedy_reaches_the_trainer(remedies, state, tmp_path, monkeypatch):
    code = f"path = {str(tmp_path / 'state')!r}{TELLING}"
    monkeypatch.setattr(near, "script_command", patched_trainer(code))
    control = {"isolation": "process", "remedies": remedies}
    assert_same_answer(dense, regression(), 2, control=control)
    assert (tmp_path / "state").read_text().strip() == state


def test_determinism_allows_raw_random_ops_and_keeps_replicas_apart():
    class Noise(keras.layers.Layer):
        def call(self, x):
            return x * tf.round(tf.random.uniform(tf.shape(x)))

    tf.random.set_seed(None)
    model = keras.Sequential([keras.Input((64,)), Noise()])
    model.add(keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros"))
    model.compile(keras.optimizers.SGD(2.0), "mae")
    batch = tf.ones((2, 64)).numpy(), tf.ones((2, 1)).numpy()
    fit(model, [batch], 2, control={"isolation": "process", "remedies": ["deterministic"]})
    assert set(model.get_weights()[0].ravel()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        (Gpu(900, 1000, False), None),
        (Gpu(50, 1000, False), "reserved"),
        (Gpu(900, 1000, True), "exclusive"),
    ],
)
def test_auto_takes_a_thread_only_if_a_child_could_not_use_the_gpus(card, reason, monkeypatch):
    gpus = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: gpus)
    monkeypatch.setattr(placement, "query_gpus", lambda _: [card])
    notices = Notices()
    session = backend_of(keras.Sequential()).devices()
    host = placement.place_near(session, SETTINGS, mock.Mock(), notices).host
    assert type(host) is (near.ThreadHost if reason else near.ProcessHost)
    assert [reason in notice.text for notice in iter(notices.take, None)] == [True] * bool(reason)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.in_full)]
)
def test_a_snapshot_that_is_cut_off_changes_no_bit(number, monkeypatch):
    def build():
        return dense(*(keras.layers.Dense(1000) for _ in range(2)), keras.layers.Dropout(0.5))

    read, victims = SocketChannel._read, []

    def read_then_strike(channel):
        # Once the header of a large message is in, the rest of it never comes.
        if not victims and channel.socket.fileno() != -1 and _has_large_message(channel):
            victims.extend(psutil.Process().children())
            victims[-1].send_signal(number)
        read(channel)

    model, reference = twins(build)
    control = {"isolation": "process", "step_timeout": 2}
    fit(reference, regression(), seed=1, control=control)
    monkeypatch.setattr(SocketChannel, "_read", read_then_strike)
    assert len(fit(model, regression(), seed=1, control=control)["incidents"]) == 1
    assert_same_weights(model, reference, tolerance=0)


def _has_large_message(channel):
    with contextlib.suppress(BlockingIOError):
        waiting = len(channel.socket.recv(1 << 15, socket.MSG_PEEK))
        return waiting == 1 << 15
    return False
