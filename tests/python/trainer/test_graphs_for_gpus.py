"""What can be seen without a GPU of the graphs that one would run."""

import contextlib
import time

import numpy as np
import pytest
import tf_keras
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from driving import assert_same_answer, dense, fit, keras, regression, tf
from kerasfleet.backends.choose import backend_of
from kerasfleet.backends.tensorflow.running.dataset import run_dataset
from kerasfleet.backends.tensorflow.running.library import Adaptation, adapted_functions
from kerasfleet.backends.tensorflow.running.step import ReplicatedStep
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.matching import split_parts
from kerasfleet.feed.runs import RunQueue
from kerasfleet.feed.store import Blocks, Feed
from kerasfleet.program.backend import Target
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.wire.protocol import Kind, RunStep, TensorType

layers = keras.layers
IMAGES, LABELS = np.ones((4, 4, 4, 3), "f4"), np.arange(4) % 3
FUSED = {"SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"}


def on_gpus(model, batch, seeded=False, deterministic=False, **more):
    """The functions that a trainer with two GPUs would load."""
    target = Target(True, True, seeded, seeded, "auto", True, **more)
    program = Program(model, backend_of(model), target, None, Notices())
    parts = split_parts(batch, any_length=False)
    conformed = Conformer(program.layout(Kind.TRAIN), False).conform(parts)
    step = program.trace_for(Kind.TRAIN, conformed).step
    return adapted_functions(step, Adaptation("nccl", str, seeded or deterministic), "_new")


def nodes_of(functions):
    return [node for function in functions for node in function.node_def]


def classifier(loss):
    middle = [layers.Conv2D(3, 1), layers.RandomContrast(0.1), layers.Resizing(8, 8, "nearest")]
    middle += [layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))), layers.Flatten()]
    model = keras.Sequential([keras.Input((4, 4, 3)), *middle, layers.Dense(3, "softmax")])
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "seeded", [True, False], ids=["remedy from the start", "remedy in mid-run"]
)
def test_nothing_that_refuses_determinism_is_left_on_a_gpu(sparse, seeded):
    model = classifier("sparse_" * sparse + "categorical_crossentropy")
    batch = IMAGES, LABELS if sparse else np.eye(3, dtype="f4")[LABELS]
    nodes = nodes_of(on_gpus(model, batch, seeded, deterministic=True))
    on_host = {node.op for node in nodes if "CPU" in node.device}
    fused = FUSED & {node.op for node in nodes}
    assert len(fused) == (not seeded)
    assert on_host == {"ResizeNearestNeighborGrad", *fused}
    assert not any(node.op == "Pad" for node in nodes)  # The loss has gathered no rows.


def test_keras_2_keeps_its_way_to_cudnn_and_its_answer():
    def build():
        model = tf_keras.Sequential([tf_keras.layers.LSTM(2, input_shape=(4, 1))])
        model.compile("sgd", "mse")
        return model

    batches = [(x[..., None], y) for x, y in regression((5, 4))]
    functions = {f.signature.name: f for f in on_gpus(build(), batches[0])}
    called = {n.attr["f"].func.name for n in nodes_of(functions.values()) if "f" in n.attr}
    marked = [f for f in functions.values() if "api_implements" in f.attr]
    for_gpu = [f for f in marked if f.attr["api_preferred_device"].s == b"GPU"]
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= {node.op for node in nodes_of(for_gpu)}
    assert called & {f.signature.name for f in marked}
    pairs = [f.attr[key].s.decode() for f in marked for key in f.attr if "function_name" in key]
    assert pairs
    assert set(pairs) <= set(functions)

    model, reference = build(), build()
    reference.set_weights(model.get_weights())
    assert fit(model, batches)["warnings"] == []
    for batch in batches:
        reference.train_on_batch(*batch)
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("cell", [layers.LSTM, layers.GRU])
def test_a_masked_recurrent_layer_of_cudnn_is_proven(cell):
    embedding = layers.Embedding(3, 2, mask_zero=True)
    model = keras.Sequential([keras.Input((5,)), embedding, layers.Bidirectional(cell(1))])
    model.compile("sgd", "mse")
    batch = np.ones((4, 5), "f4"), np.ones((4, 2), "f4")
    nodes = nodes_of(on_gpus(model, batch, ask_machine=print))  # The GPUs are on another machine.
    assert {"CudnnRNNV3", "CollectiveReduceV2"} <= {node.op for node in nodes}


def test_collectives_and_padding_have_types_that_a_gpu_takes():
    embedding = layers.Embedding(3, 2, dtype="bfloat16")
    model = keras.Sequential([keras.Input(()), embedding, layers.Dense(2, dtype="bfloat16")])
    model.compile("sgd", "mse")
    nodes = nodes_of(on_gpus(model, (LABELS, np.ones((4, 2), "f4"))))

    def types(prefix):
        return {tf.as_dtype(n.attr["T"].type).name for n in nodes if n.op.startswith(prefix)}

    assert types("Collective") == {"float32", "float64", "int64"}
    assert "int64" not in types("Pad")


def test_bfloat16_trains():
    assert_same_answer(lambda: dense(dtype="bfloat16"), regression((6, 6)), 2, tolerance=3e-2)


def test_no_replicas_rows_pass_through_another_replicas_device(monkeypatch):
    partitions, run = [], ReplicatedStep.start

    def recording(self, first):
        context.enable_run_metadata()
        with tf.device("CPU:1"):  # TensorFlow would prefer this device if it were a GPU.
            started = run(self, first)
        partitions.extend(context.export_run_metadata().function_graphs[-1].partition_graphs)
        context.disable_run_metadata()
        return started

    monkeypatch.setattr(ReplicatedStep, "start", recording)
    fit(dense(), regression([6]), ["CPU:1", "CPU:2"])
    nodes = [node for partition in partitions for node in partition.node]
    sent = {
        (node.attr["send_device"].s.decode()[-5:], node.attr["recv_device"].s.decode()[-5:])
        for node in nodes
        if node.op in ("_Send", "_HostSend")
    }
    assert {pair for pair in sent if "CPU:0" not in pair} == set()
    assert {("CPU:0", "CPU:1"), ("CPU:0", "CPU:2")} <= sent
    cutting = [n for n in nodes if n.op == "StridedSlice" and n.attr["T"].type == tf.float32]
    assert {node.device[-5:] for node in cutting} == {"CPU:0"}


def test_determinism_leaves_the_prefetching_on():
    with contextlib.ExitStack() as stack:
        feed = stack.enter_context(contextlib.closing(Feed()))
        batch_queue = RunQueue(Blocks(feed.fds))
        stack.callback(batch_queue.close)
        config.enable_op_determinism()
        stack.callback(config.disable_op_determinism)
        for _ in range(2):
            batch_queue.put(RunStep(0, feed.put([np.ones(2, "f4")], ["float32"]), 2, (2,)))
        runs = iter(run_dataset(batch_queue, [TensorType("float32", (None,))], 1))
        next(runs)
        deadline = time.monotonic() + 30
        while not batch_queue.empty():
            assert time.monotonic() < deadline
            time.sleep(0.01)
