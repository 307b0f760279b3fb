"""Adapts a step's functions to this trainer, and registers them with TensorFlow's runtime."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph.naming import rename_functions
from kerasfleet.backends.tensorflow.graph.queries import may_remember
from kerasfleet.backends.tensorflow.running import determinism
from kerasfleet.wire.protocol import Step


@dataclass(frozen=True)
class Adaptation:
    """`redirect` says where an operation prints. `seed` is for random operations that lack one."""

    communication: str
    redirect: Callable[[str], str]
    deterministic_on_gpu: bool = False
    seed: int = 0


def adapted_functions(step: Step, adaptation: Adaptation, suffix: str) -> list[Any]:
    """Each gets a new name, since a trainer on a thread shares the session's runtime."""
    functions = list(tf.compat.v1.GraphDef.FromString(step.code).library.function)
    names = {f.signature.name: f.signature.name + suffix for f in functions}
    for function in functions:
        rename_functions(function, names)
        for node in function.node_def:
            _adapt(node, adaptation)
    return functions


def _adapt(node: Any, adaptation: Adaptation) -> None:
    # The session's devices are not the trainer's.
    on_host = adaptation.deterministic_on_gpu and determinism.refuses_on_gpu(node)
    node.device = "/device:CPU:0" if on_host else ""
    if "communication_hint" in node.attr:
        node.attr["communication_hint"].s = adaptation.communication.encode()
    if node.op == "PrintV2":
        stream = node.attr["output_stream"]
        stream.s = adaptation.redirect(stream.s.decode() or "stderr").encode()
    if adaptation.seed:
        determinism.seed_if_unseeded(node, adaptation.seed)


class Library:
    def __init__(self, step: Step, adaptation: Adaptation) -> None:
        suffix = f"_kerasfleet{uuid.uuid4().hex}"
        self._entry = step.entry + suffix
        self._names = []
        functions = adapted_functions(step, adaptation, suffix)
        op_types = {node.op for function in functions for node in function.node_def}
        self.has_hidden_state = any(map(may_remember, op_types))
        for function in functions:
            if function.signature.name == self._entry:
                self.output_types = [tf.as_dtype(arg.type) for arg in function.signature.output_arg]
            self._names.append(function.signature.name)
            private.add_function(function)

    def call(self, inputs: list[Any]) -> list[Any]:
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=inputs, Tout=self.output_types, f=self._entry
        )
        return list(outputs) if self.output_types else []

    def close(self) -> None:
        for name in self._names:
            private.remove_function(name)
