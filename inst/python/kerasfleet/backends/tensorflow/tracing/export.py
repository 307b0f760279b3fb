"""Turns a trace into a step that a process without R or Keras can run.

A step crosses as a graph and a list of what it captures, not as a SavedModel.
That needs no files, which a killed session would leave behind, and a running
trainer can be given further steps that share the variables it has.

The step's inputs are the fields of `Group`, the batch's arrays, and then its captures.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Role
from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.graph.naming import rename_by_position
from kerasfleet.backends.tensorflow.tracing.trace import Trace
from kerasfleet.backends.tensorflow.variables import first_copy, whole
from kerasfleet.batches.batch import Signature
from kerasfleet.program.kept import Kept
from kerasfleet.program.state import State
from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.wire.protocol import Constant, Kind, Step, Table, TensorType, Variable


def export(
    trace: Trace,
    number: int,
    kind: Kind,
    signature: Signature,
    state: State,
    statistics: set[str],
    exports: Kept[set[int]],
) -> Step:
    """`statistics` are the keys of the moving statistics that each replica keeps for itself.

    `exports` has, for the code of earlier steps, the places of the inputs that it only reads.
    """
    graph_def = _functions_of(trace.function)
    if calls := queries.python_calls(graph_def):
        raise ModelError(
            f"The model calls R or Python through py_function() or numpy_function() (at "
            f"`{calls[0]}`), and the trainer cannot call back into the session.",
            "Write that part with op_*() functions, or move it into the generator.",
        )
    graph = trace.function.graph
    entry = rename_by_position(graph_def.library)[trace.function.name.decode()]
    code = graph_def.SerializeToString(deterministic=True)
    if (read_only := exports.find((code, entry))) is None:
        read_only = exports.add((code, entry), _read_only_inputs(trace.function), len(code))
        exports.trim()
    variables = [*state.declared_variables().values(), *map(whole, graph.variables)]
    by_handle = {id(first_copy(variable).handle): variable for variable in variables}
    captures: list[Variable | Table | Constant] = []
    writes = set()
    splitting = trace.replicas.splitting if trace.replicas else None
    gathered = splitting.plan.gathered_variables() if splitting else set()
    for index, (outside, _) in enumerate(graph.captures, len(graph.inputs) - len(graph.captures)):
        variable = by_handle.get(id(outside))
        if variable is None:
            is_table = outside.dtype == tf.resource
            captures.append(_table(outside, graph_def) if is_table else _constant(outside))
            continue
        key = state.add(variable)
        if index not in read_only:
            writes.add(key)
        summed = state.roles[key] is Role.SUMMED
        type_ = TensorType(variable.dtype.name, tuple(variable.shape))
        per_row = (summed and id(variable) not in gathered) or key in statistics
        captures.append(Variable(key, type_, state.roles[key], per_row))
    op_types = frozenset(node.op for node in queries.nodes(graph_def))
    if any(op.startswith(("LookupTableInsert", "LookupTableRemove")) for op in op_types):
        raise ModelError(
            "The step changes a lookup table, and such changes cannot be kept.",
            "Fill the table before the fit, as adapt() does.",
        )
    return Step(
        number,
        kind,
        code,
        signature.types,
        tuple(captures),
        frozenset(writes),
        splitting.combiner.collectives.plan if splitting else "",
        entry=entry,
        raw_random=tuple(queries.raw_random_ops(op_types)),
        outputs=tuple(map(_type_of, graph.outputs)),
    )


def _type_of(tensor: Any) -> TensorType:
    shape = (None, None) if tensor.shape.rank is None else tuple(tensor.shape)
    return TensorType(tensor.dtype.name, shape)


def _functions_of(function: Any) -> Any:
    """A graph whose library has `function`, and all that it needs."""
    graph_def = tf.compat.v1.GraphDef(library=function.graph.as_graph_def().library)
    graph_def.library.function.append(function.function_def)
    return graph_def


def _read_only_inputs(function: Any) -> set[int]:
    """TensorFlow works these out for a call of `function`."""
    with private.outside_any_scope():
        wrapper = tf.function(lambda *inputs: function(*inputs), autograph=False)
        graph = wrapper.get_concrete_function(*function.structured_input_signature[0]).graph
    call = next(op for op in graph.get_operations() if op.type.endswith("PartitionedCall"))
    return private.read_only_inputs(call)


def _constant(tensor: Any) -> Constant:
    return Constant(np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None))


def _table(handle: Any, graph_def: Any) -> Table:
    """A table's contents. Its handle does not tell its types, but the lookups do."""
    types = {
        (tf.as_dtype(node.attr["Tin"].type), tf.as_dtype(node.attr["Tout"].type))
        for node in queries.nodes(graph_def)
        if node.op == "LookupTableFindV2"
    }
    for keys, values in types:
        with contextlib.suppress(tf.errors.OpError):
            # With the wrong types a lookup raises an error, whereas an export aborts.
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([0], keys), default_value=tf.zeros((), values)
            )
            parts = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            return Table(*(part.numpy() for part in parts))
    raise ModelError(
        "The step uses a resource that is neither a variable nor a lookup table, such as an "
        "iterator or a summary writer, and that cannot be sent to the trainer.",
        "Move that code into the generator or a callback.",
    )
