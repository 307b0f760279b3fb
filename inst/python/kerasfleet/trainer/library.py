"""Registers a step's functions with TensorFlow's runtime."""

from __future__ import annotations

import itertools
import zlib
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from kerasfleet.protocol import Step
from kerasfleet.trainer.printing import Printing

_suffixes = itertools.count()


def _is_unseeded(node: Any) -> bool:
    return all(name in node.attr and node.attr[name].i == 0 for name in ("seed", "seed2"))


class Library:
    """Each function gets a new name: a trainer on a thread shares the session's runtime.

    A `seed` goes to the random operations that have none, which op determinism would refuse.
    """

    def __init__(self, step: Step, communication: str, printing: Printing, seed: int = 0) -> None:
        functions = tf.compat.v1.GraphDef.FromString(step.graph).library.function
        suffix = f"_kerasfleet{next(_suffixes)}"
        self._names = {f.signature.name: f.signature.name + suffix for f in functions}
        self._entry = self._names[step.entry]
        for function in functions:
            if function.signature.name == step.entry:
                self.output_types = [tf.as_dtype(arg.type) for arg in function.signature.output_arg]
            function.signature.name += suffix
            for node in function.node_def:
                self._adapt(node, communication)
                if node.op == "PrintV2":
                    stream = node.attr["output_stream"]
                    stream.s = printing.redirect(stream.s.decode() or "stderr").encode()
                if seed and _is_unseeded(node):
                    node.attr["seed"].i, node.attr["seed2"].i = seed, zlib.crc32(node.name.encode())
            context.context().add_function_def(function)

    def call(self, inputs: list[Any]) -> list[Any]:
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=inputs, Tout=self.output_types, f=self._entry
        )
        return list(outputs) if self.output_types else []

    def close(self) -> None:
        for name in self._names.values():
            context.context().remove_function(name)

    def _adapt(self, node: Any, communication: str) -> None:
        node.device = ""  # The session's devices are not the trainer's.
        if node.op in self._names:
            node.op = self._names[node.op]
        for name, attribute in node.attr.items():
            if name == "communication_hint":
                attribute.s = communication.encode()
            elif attribute.HasField("func"):
                attribute.func.name = self._names.get(attribute.func.name, attribute.func.name)
            elif attribute.HasField("list"):
                for function in attribute.list.func:
                    function.name = self._names.get(function.name, function.name)
