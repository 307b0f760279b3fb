"""Questions about a traced graph."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private

LOOPS = {"While", "StatelessWhile"}
CHOICES = {"If", "StatelessIf", "Case", "StatelessCase"}

_RAW_RANDOM = re.compile(
    r"Random(Uniform|UniformInt|StandardNormal|Shuffle|Gamma|PoissonV2|Crop)|Multinomial"
    r"|(Parameterized)?TruncatedNormal|RngReadAndSkip|SampleDistortedBoundingBox(V2)?"
)
_STATELESS_RANDOM = re.compile(
    r"Stateless(Random(?!Get)\w+|\w*TruncatedNormal\w*|Multinomial|Shuffle|Sample\w+)"
)
_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# Any other operation that takes a variable or a table is taken to change it.
_READS = re.compile(
    r"ReadVariableOp|ResourceGather(Nd)?|VariableShape|VarIsInitializedOp|IdentityN?"
    r"|DisableCopyOnRead|LookupTable(Find|Size|Export)V2|OptionalFromValue"
)
# TensorFlow calls these stateful, but their results follow from their inputs.
_REPEATABLE = re.compile(r"CheckNumerics\w*|CudnnRNN\w*|Print|StatelessRandomGet\w+")
# Nor do these remember anything between calls. What a call or a loop runs is judged by itself.
_FORGETFUL = re.compile(
    r"StatefulPartitionedCall|While|If|Case|Collective\w+V2|Assert|PrintV2|CheckNumerics\w*"
    r"|StatelessRandomGet\w+"
)


def nodes(graph_def: Any) -> Iterable[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def python_calls(graph_def: Any) -> list[str]:
    return [node.name for node in nodes(graph_def) if node.op in _PYTHON]


def raw_random_ops(op_types: Iterable[str]) -> list[str]:
    """The random operations that keep their state outside any variable."""
    return sorted(op for op in op_types if _RAW_RANDOM.fullmatch(op))


def is_random(op_type: str) -> bool:
    return bool(_RAW_RANDOM.fullmatch(op_type) or _STATELESS_RANDOM.fullmatch(op_type))


def has_hidden_state(op: Any) -> bool:
    """Whether an operation may give other results for the same inputs and variables."""
    if not op.op_def.is_stateful or _REPEATABLE.fullmatch(op.type):
        return False
    return all(tensor.dtype != tf.resource for tensor in (*op.inputs, *op.outputs))


def may_remember(op_type: str) -> bool:
    """Whether such an operation may keep state of its own, as a raw random one keeps its stream."""
    definition = private.definition_of_operation(op_type)
    if definition is None:
        return True
    if not definition.is_stateful or _FORGETFUL.fullmatch(op_type):
        return False
    return all(arg.type != tf.resource.as_datatype_enum for arg in definition.input_arg)


def writes(op: Any, handle: Any) -> bool:
    """Whether an operation may change the variable or table of a handle that it takes."""
    if op.type in LOOPS | CHOICES or op.type.endswith("PartitionedCall"):
        index = next(i for i, tensor in enumerate(op.inputs) if tensor is handle)
        return index not in private.read_only_inputs(op)
    return not _READS.fullmatch(op.type)
