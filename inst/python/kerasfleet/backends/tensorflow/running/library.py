"""Adapts a step's functions to this trainer, and registers them with TensorFlow's runtime."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.running import determinism
from kerasfleet.protocol import Step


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
        function.signature.name += suffix
        _rename(function.attr, names)
        for node in function.node_def:
            node.op = names.get(node.op, node.op)
            _rename(node.attr, names)
            _adapt(node, adaptation)
    return functions


def _rename(attributes: Any, names: Mapping[str, str]) -> None:
    for key, attribute in attributes.items():
        if key in ("forward_function_name", "backward_function_name"):
            attribute.s = names.get(attribute.s.decode(), attribute.s.decode()).encode()
        for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            function.name = names.get(function.name, function.name)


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
        for function in adapted_functions(step, adaptation, suffix):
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
