"""TensorFlow's variables in the session. A mirrored one has a copy for each device of a scope."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Array
from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.host_views import assign, can_be_viewed, value_of
from kerasfleet.program.dialects import Keras3


def whole(variable: Any) -> Any:
    """The mirrored variable that a copy belongs to, or else the variable itself."""
    container = private.container_of(variable)
    return variable if container is None else container


def first_copy(variable: Any) -> Any:
    mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return variable.values[0] if mirrored else variable


def is_summed(variable: Any) -> bool:
    """Whether this is the state of a metric, of which each replica holds a part."""
    return bool(variable.aggregation == tf.VariableAggregation.SUM and not variable.trainable)


def captured_variables(graph: Any) -> dict[Any, Any]:
    """The variables that a graph in the making uses, by the `ref()` of its input for each."""
    variables = map(whole, private.watched_variables(graph))
    by_handle = {id(first_copy(variable).handle): variable for variable in variables}
    outer = graph.outer_graph
    inherited = captured_variables(outer) if outer.building_function else {}
    found = {
        inside.ref(): by_handle.get(id(outside), inherited.get(outside.ref()))
        for outside, inside in graph.captures
        if outside.dtype == tf.resource
    }
    return {handle: variable for handle, variable in found.items() if variable is not None}


class SessionVariables:
    is_summed = staticmethod(is_summed)

    def __init__(self, dialect: Keras3) -> None:
        self.storage = dialect.storage

    def read(self, storage: Any) -> Array:
        return value_of(storage)

    def view(self, storage: Any, written: Array) -> Array:
        return value_of(storage) if can_be_viewed(storage) else written

    def write(self, storage: Any, value: Array) -> None:
        # Copy by copy, since a mirrored variable would divide a sum among them.
        mirrored = isinstance(storage, tf.distribute.DistributedValues)
        on_read = storage.synchronization == tf.VariableSynchronization.ON_READ
        for i, copy in enumerate(storage.values if mirrored else [storage]):
            rest = i > 0 and on_read and is_summed(storage)
            assign(copy, np.zeros_like(value) if rest else value, borrows=not mirrored)
