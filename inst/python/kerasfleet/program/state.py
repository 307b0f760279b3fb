"""The session's side of a program's state: its variables, each under a key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from kerasfleet.arrays.values import Array, Copies, Role, merge, same
from kerasfleet.program.dialects import Keras3


class Variables(Protocol):
    """How a backend's variables are read and written in the session."""

    def storage(self, variable: Any) -> Any:
        """What the other methods take for a variable of Keras."""

    def is_summed(self, storage: Any) -> bool:
        """Whether this is the state of a metric, of which each replica holds a part."""

    def read(self, storage: Any) -> Array: ...

    def write(self, storage: Any, value: Array) -> None: ...

    def view(self, storage: Any, written: Array) -> Array:
        """The value that was just `written`, in the variable's own memory if that is the host's.

        A large model is then not held twice. Like one from `read`, the array never changes.
        """


def updates_so_far(model: Any) -> int:
    """The optimizer's count. It is a variable or, where gradients are accumulated, a tensor."""
    count = getattr(getattr(model, "optimizer", None), "iterations", 0)
    return int(count.numpy() if hasattr(count, "numpy") else count)


class State:
    """A key such as "model/3" goes by position, since Keras's names differ between sessions."""

    def __init__(self, model: Any, dialect: Keras3, access: Variables) -> None:
        self._access = access
        self._model = model
        self._dialect = dialect
        self._variables: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self.roles: dict[str, Role] = {}
        self.known: dict[str, Array] = {}  # each variable's value when last read or written
        self.first_values: dict[str, Copies] | None = (
            None  # if set, it gets each variable's first value
        )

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
            f"{group}/{i}": self._access.storage(variable)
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
            self.roles[key] = Role.SUMMED if self._access.is_summed(variable) else Role.SHARED
        return self._keys[id(variable)]

    def key_of(self, keras_variable: Any) -> str:
        return self.add(self._access.storage(keras_variable))

    def read(self, keys: Iterable[str]) -> dict[str, Copies]:
        values = {key: self._access.read(self._variables[key]) for key in keys}
        self.known.update(values)
        if self.first_values is not None:
            for key, value in values.items():
                self.first_values.setdefault(key, (value,))
        return {key: (value,) for key, value in values.items()}

    def write(self, values: Mapping[str, Copies]) -> None:
        for key, copies in values.items():
            value = merge(copies, self.roles[key])
            self._access.write(self._variables[key], value)
            self.known[key] = self._access.view(self._variables[key], value)

    def read_after_reset(self, reset: Callable[[], object], only_sums: bool) -> dict[str, Copies]:
        """Calls a function that resets metrics, and reads each variable that it has changed.

        A sum is always read, since its parts on the replicas may differ from zero even if it does
        not. What the optimizer updates is large, and is not looked at. With `only_sums`, `reset`
        is known to change nothing else.
        """
        summed = [key for key, role in self.roles.items() if role is Role.SUMMED]
        before = {
            key: self._access.read(variable)
            for key, variable in self._variables.items()
            if not (only_sums or key in summed or _is_trained(key, variable))
        }
        reset()
        now = {key: self._access.read(self._variables[key]) for key in before}
        return self.read([*summed, *(key for key in now if not same(now[key], before[key]))])

    def changes(self, only_scalars: bool = False) -> dict[str, Copies]:
        """What others, such as callbacks, have changed since the last read or write."""
        changed: dict[str, Copies] = {}
        for key, before in self.known.items():
            if only_scalars and before.ndim:
                continue
            value = self._access.read(self._variables[key])
            if not same(value, before):
                self.known[key] = value
                changed[key] = (value,)
        return changed


def _is_trained(key: str, variable: Any) -> bool:
    return key.startswith("optimizer/") or (key.startswith("model/") and bool(variable.trainable))
