"""Runs parts of a traced step in the session: split over two replicas, and unsplit.

The three copies of the step are one graph, in a runtime of their own on the CPU, with
scratch variables. Plain operations stand in for the collectives, and constants for noise.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.protocol import Constant, Table, Variable
from kerasfleet.values import Array

_COPIES = ("first", "second", "unsplit")
_FILLABLE = re.compile(
    r"(Stateless)?(Random(Uniform|UniformInt|Normal|StandardNormal)|TruncatedNormal)(V2)?"
    r"|StatelessRandom(Gamma|Binomial|Poisson)\w*"
)
_OTHER_NOISE = re.compile(r"Random(Shuffle|Gamma|Poisson\w*)|\w*Multinomial|StatelessShuffle")
_NOISE = 0.97  # Dropout keeps every value at this draw, so nothing is hidden from the check.

Captured = Variable | Table | Constant


class NoisyError(Exception):
    """The results depend on noise that no constant can stand in for."""


def simulate(
    graph: Any,
    captures: Sequence[Captured],
    values: Mapping[str, Array],
    batch: Sequence[Array],
    tensors: Sequence[Any],
    summary: Callable[[Any], Any],
    split: bool,
    seconds: float,
) -> list[list[Array]]:
    """The `summary` of each of `tensors` on the unsplit batch and, if `split`, on each replica.

    `values` has those of the variables. Raises TensorFlow's errors.
    """
    copies = _COPIES[-1:] + (_COPIES[:2] if split else ())
    wanted = tf.nest.flatten(tensors, expand_composites=True)
    merged, inputs = _copies_of(graph, wanted, copies)
    rows, cut = len(batch[0]), (len(batch[0]) + 1) // 2
    parts = {"first": slice(cut), "second": slice(cut, None), "unsplit": slice(None)}
    with tf.Graph().as_default(), tf.device("CPU:0"):
        feed: dict[Any, Array] = {}
        setup: list[Any] = []
        mapping = {}
        for tensor, captured in zip(graph.internal_captures, captures, strict=True):
            if tensor.op.name in inputs:
                scratch = _scratch(captured, values, feed, setup)
                mapping.update({f"{copy}/{tensor.name}": scratch for copy in copies})
        for copy in copies:
            own = [array[parts[copy]] for array in batch]
            group = len(own[0]), rows, copy == "second", 1 if copy == "unsplit" else 2, 0
            for tensor, value in zip(graph.inputs, (*map(int, group), *own), strict=False):
                if tensor.op.name in inputs:
                    name = f"{copy}/{tensor.name}"
                    mapping[name] = tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
                    feed[mapping[name]] = np.asarray(value)
        fetches = []
        names = [f"{copy}/{tensor.name}" for copy in copies for tensor in wanted]
        found = tf.import_graph_def(merged, mapping, names)
        for start in range(0, len(found), len(wanted)):
            flat = found[start : start + len(wanted)]
            packed = tf.nest.pack_sequence_as(tensors, flat, expand_composites=True)
            fetches.append(list(map(summary, packed)))
        config = tf.compat.v1.ConfigProto(
            device_count={"GPU": 0}, operation_timeout_in_ms=int(1000 * seconds)
        )
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.compat.v1.Session(config=config) as session:
            session.run(setup, feed)
            return list(session.run(fetches, feed))


def _scratch(
    captured: Captured, values: Mapping[str, Array], feed: dict[Any, Array], setup: list[Any]
) -> Any:
    def fed(array: Array) -> Any:
        dtype = tf.string if array.dtype == object else array.dtype
        feed[tensor := tf.compat.v1.placeholder(dtype, array.shape)] = array
        return tensor

    if isinstance(captured, Constant):
        return fed(captured.value)
    if isinstance(captured, Table):
        keys, entries = fed(captured.keys), fed(captured.values)
        table = tf.raw_ops.MutableHashTableV2(key_dtype=keys.dtype, value_dtype=entries.dtype)
        setup.append(tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=entries))
        return table
    value = fed(values[captured.key])
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=captured.key)
    setup.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
    return handle


def _copies_of(graph: Any, wanted: Sequence[Any], copies: Sequence[str]) -> tuple[Any, set[str]]:
    """A graph with a copy of all that `wanted` is computed from, and the inputs that it needs."""
    original = graph.as_graph_def()
    needed = {op.name for op in queries.ancestors(wanted)}
    merged = tf.compat.v1.GraphDef(versions=original.versions, library=original.library)
    for node in original.node:
        for copy in copies if node.name in needed else ():
            new = merged.node.add()
            new.CopyFrom(node)
            new.name, new.device = f"{copy}/{node.name}", ""
            new.attr.pop(private.COLOCATION, None)
            sources = [name for name in node.input if not name.startswith("^")]
            new.input[:] = [f"{copy}/{name}" for name in sources]
            if node.op.startswith("Collective"):
                peers = [copy] if copy == "unsplit" else _COPIES[:2]
                _without_collective(new, [f"{peer}/{sources[0]}" for peer in peers], merged.node)
    _without_noise(merged.node, "")
    for function in merged.library.function:
        _without_noise(function.node_def, ":output:0")
    return merged, needed & {tensor.op.name for tensor in graph.inputs}


def _without_collective(node: Any, parts: list[str], nodes: Any) -> None:
    dtype = node.attr["T"].type
    if len(parts) == 1:
        _become(node, "Identity", parts, T=dtype)
    elif node.op == "CollectiveGatherV2":
        axis = _add_constant(nodes, f"{node.name}/axis", 0, tf.int32)
        _become(node, "ConcatV2", [*parts, axis], T=dtype)
        node.attr["N"].i = len(parts)
    else:
        _become(node, "Maximum" if node.attr["merge_op"].s == b"Max" else "AddV2", parts, T=dtype)


def _without_noise(nodes: Any, output: str) -> None:
    """`output` is what follows a constant's name where another node takes it."""
    for node in list(nodes):
        node.device = ""
        sources = [name for name in node.input if not name.startswith("^")]
        if node.op == "PrintV2":
            _become(node, "NoOp", [])
        elif _OTHER_NOISE.fullmatch(node.op):
            raise NoisyError
        elif _FILLABLE.fullmatch(node.op):
            types = {name: attribute.type for name, attribute in node.attr.items()}
            dtype = types.get("dtype") or types["Tout"]
            shape_type = next(types[n] for n in ("Tshape", "shape_dtype", "S", "T") if n in types)
            if "UniformInt" in node.op:
                value = sources[-2]  # its least value
            else:
                noise = _NOISE if tf.as_dtype(dtype).is_floating else 1
                value = _add_constant(nodes, f"{node.name}/noise", noise, dtype) + output
            _become(node, "Fill", [sources[0], value], T=dtype, index_type=shape_type)


def _become(node: Any, op: str, inputs: Sequence[str], **types: int) -> None:
    node.op = op
    node.input[:] = inputs
    node.ClearField("attr")
    for name, dtype in types.items():
        node.attr[name].type = dtype


def _add_constant(nodes: Any, name: str, value: float, dtype: Any) -> str:
    node = nodes.add(name=name, op="Const")
    node.attr["dtype"].type = tf.as_dtype(dtype).as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    return name
