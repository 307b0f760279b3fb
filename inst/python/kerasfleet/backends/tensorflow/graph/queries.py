"""Questions about a traced graph."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from kerasfleet.backends.tensorflow import private

_RANDOM = re.compile(
    r"Random(Uniform|UniformInt|StandardNormal|Shuffle|Gamma|PoissonV2|Crop)|Multinomial"
    r"|(Parameterized)?TruncatedNormal|RngReadAndSkip|SampleDistortedBoundingBox(V2)?"
)
_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_WRITE = re.compile(
    r"Assign\w*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign)\w*"
)
_CALLS = {"If", "While", "Case", "StatefulPartitionedCall"}
_ADDITIONS = {"AddV2", "Add", "AddN", "BiasAdd", "Sub"}


def nodes(graph_def: Any) -> Iterable[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def python_calls(graph_def: Any) -> list[str]:
    return [node.name for node in nodes(graph_def) if node.op in _PYTHON]


def raw_random_ops(op_types: Iterable[str]) -> list[str]:
    """Those that keep their state outside any variable, or draw alike on every replica."""
    return sorted(op for op in op_types if _RANDOM.fullmatch(op))


def source_of(tensor: Any) -> Any:
    """The operation that makes a tensor, past the bundling that a custom gradient adds."""
    while tensor.op.type == "IdentityN":
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor.op


def ancestors(tensors: Iterable[Any]) -> set[Any]:
    """The operations from whose results these tensors are computed, with their own."""
    found = {tensor.op for tensor in tensors}
    unseen = list(found)
    while unseen:
        new = {tensor.op for tensor in unseen.pop().inputs} - found
        found |= new
        unseen += new
    return found


class Locality:
    """Which values of a graph can differ between replicas, given the inputs that do."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._local: dict[Any, bool] = {tensor.op: True for tensor in inputs}

    def assume_shared(self, op: Any) -> None:
        self._local[op] = False

    def is_local(self, op: Any) -> bool:
        stack = [op]  # Graphs are deeper than Python's stack.
        while stack:
            current = stack[-1]
            if current in self._local:
                stack.pop()
            elif current.type.startswith("Collective") or _RANDOM.fullmatch(current.type):
                self._local[current] = not current.type.startswith("Collective")
            else:
                sources = [source_of(tensor) for tensor in current.inputs]
                local = any(self._local.get(source) for source in sources)
                unknown = next((s for s in sources if s not in self._local), None)
                if local or unknown is None:
                    self._local[current] = local
                else:
                    stack.append(unknown)
        return self._local[op]

    def local_writes(self, handle: Any) -> list[Any]:
        """The operations that write such values into a variable."""
        return [op for op in handle.consumers() if writes(op, handle) and self.is_local(op)]


def writes(op: Any, handle: Any) -> bool:
    if op.type in _CALLS:
        index = next(i for i, tensor in enumerate(op.inputs) if tensor is handle)
        return index not in private.read_only_inputs(op)
    return _WRITE.fullmatch(op.type) is not None


def accumulates(write: Any) -> bool:
    """Whether a write adds to its variable, as far as can be seen."""
    if write.type != "AssignVariableOp":
        return True
    source = write.inputs[1].op
    while source.type in ("Cast", "Identity", "Reshape"):
        source = source.inputs[0].op
    return source.type in _ADDITIONS
