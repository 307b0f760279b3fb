"""The session's side of a program's state: its variables, under keys that last."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.program.dialects import Keras3, private
from kerasfleet.values import Array, Copies, Role, merge, same


def whole(variable: Any) -> Any:
    """The mirrored variable that a copy belongs to, or else the variable itself."""
    container = getattr(variable.handle, "_distributed_container", None)
    return container() if container else variable


def first_copy(variable: Any) -> Any:
    mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return variable.values[0] if mirrored else variable


def is_summed(variable: Any) -> bool:
    """Whether this is the state of a metric, of which each replica holds a part."""
    return bool(variable.aggregation == tf.VariableAggregation.SUM and not variable.trainable)


def captured_variables(graph: Any) -> dict[Any, Any]:
    """The variables that a graph in the making uses, by the `ref()` of its input for each."""
    variables = map(whole, private(graph, "_watched_variables"))
    by_handle = {id(first_copy(variable).handle): variable for variable in variables}
    outer = graph.outer_graph
    inherited = captured_variables(outer) if outer.building_function else {}
    found = {
        inside.ref(): by_handle.get(id(outside), inherited.get(outside.ref()))
        for outside, inside in graph.captures
        if outside.dtype == tf.resource
    }
    return {handle: variable for handle, variable in found.items() if variable is not None}


class State:
    """Keys go by position, since Keras numbers its names anew in each session."""

    def __init__(self, model: Any, dialect: Keras3) -> None:
        self._model = model
        self._dialect = dialect
        self._variables: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self.roles: dict[str, Role] = {}
        self.known: dict[str, Array] = {}  # each variable's value when last read or written

    def clear(self) -> None:
        for table in (self._variables, self._keys, self.roles, self.known):
            table.clear()

    def declared_variables(self) -> dict[str, Any]:
        model, optimizer = self._model, getattr(self._model, "optimizer", None)
        groups = {
            "model": model.weights,
            "optimizer": self._dialect.optimizer_variables(optimizer) if optimizer else [],
            "metric": [variable for metric in model.metrics for variable in metric.variables],
        }
        return {
            f"{group}/{i}": self._dialect.storage(variable)
            for group, variables in groups.items()
            for i, variable in enumerate(variables)
        }

    def add(self, variable: Any, key: str | None = None) -> str:
        """Registers a variable if it is new, and returns its key."""
        if id(variable) not in self._keys:
            if key is None or key in self._variables:
                key = f"other/{sum(k.startswith('other/') for k in self._variables)}"
            self._keys[id(variable)] = key
            self._variables[key] = variable
            self.roles[key] = Role.SUMMED if is_summed(variable) else Role.SHARED
        return self._keys[id(variable)]

    def key_of(self, keras_variable: Any) -> str:
        return self.add(self._dialect.storage(keras_variable))

    def with_role(self, role: Role) -> list[str]:
        return [key for key, its in self.roles.items() if its is role]

    def read(self, keys: Iterable[str]) -> dict[str, Copies]:
        values = {key: np.asarray(self._variables[key].numpy()) for key in keys}
        self.known.update(values)
        return {key: (value,) for key, value in values.items()}

    def write(self, values: Mapping[str, Copies]) -> None:
        for key, copies in values.items():
            value = merge(copies, self.roles[key])
            variable = self._variables[key]
            # Copy by copy, since a mirrored variable would divide a sum among them.
            mirrored = isinstance(variable, tf.distribute.DistributedValues)
            on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
            for i, copy in enumerate(variable.values if mirrored else [variable]):
                rest = i > 0 and on_read and self.roles[key] is Role.SUMMED
                copy.assign(np.zeros_like(value) if rest else value, read_value=False)
            self.known[key] = value

    def changes(self) -> dict[str, Copies]:
        """What others, such as callbacks, have changed since the last read or write."""
        changed = {}
        for key, before in self.known.items():
            value = np.asarray(self._variables[key].numpy())
            if not same(value, before):
                self.known[key] = value
                changed[key] = (value,)
        return dict(changed)
