"""Digests a step, and runs it in the session, for `resuming/probing.py`."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import fields

import tensorflow as tf

from kerasfleet.arrays.values import Array
from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.graph.collectives import Group
from kerasfleet.backends.tensorflow.running.library import Adaptation, Library
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.program.backend import Inputs
from kerasfleet.wire.protocol import Constant, Start, Step, Table


def digest(step: Step) -> str:
    graph = tf.compat.v1.GraphDef.FromString(step.code)
    for node in queries.nodes(graph):
        node.device = ""
        if node.op == "Assert":  # Its message names the layer, which Keras numbers anew.
            del node.input[1:]
        for name in ("seed", "seed2"):  # An unseeded script draws these.
            if name in node.attr:
                del node.attr[name]
    _empty_unread_constants(graph)
    found = hashlib.sha256(graph.SerializeToString(deterministic=True))
    for each in step.captures:
        if isinstance(each, Table):  # A table has no order.
            pairs = zip(each.keys.tolist(), each.values.tolist(), strict=True)
            found.update(repr(sorted(pairs)).encode())
        elif isinstance(each, Constant):
            is_text = each.value.dtype == object
            found.update(repr(each.value.tolist()).encode() if is_text else each.value.tobytes())
        else:
            found.update(repr(each.type).encode())
    return found.hexdigest()


def _empty_unread_constants(graph: tf.compat.v1.GraphDef) -> None:
    for function in graph.library.function:
        sources = [source for node in function.node_def for source in node.input]
        read = {source.partition(":")[0] for source in (*sources, *function.ret.values())}
        for node in function.node_def:
            if node.op == "Const" and node.name not in read:
                node.attr.clear()


def run_on_host(step: Step, inputs: Inputs) -> dict[str, Array]:
    values, batch = inputs
    adaptation = Adaptation("ring", redirect=lambda _: f"file://{os.devnull}")
    with private.outside_any_scope(), contextlib.closing(Library(step, adaptation)) as library:
        host = Strategy(Start(("CPU:0",), in_session=True))
        captures = [host.capture(each)[0] for each in step.captures]
        host.assign({key: (value,) for key, value in values.items()})
        arrays = [tf.constant(array, t.dtype) for array, t in zip(batch, step.batch, strict=True)]
        library.call([tf.constant(0)] * len(fields(Group)) + arrays + captures)
        return {key: value for key, (value,) in host.read(step.writes).items()}
