"""What callbacks remember: each plain attribute that has changed since `on_train_begin`.

The others are settings, or follow from them, and stay as the script now has them.
"""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.program import keras_private
from kerasfleet.program.layout import is_of_keras
from kerasfleet.resuming import plain

Private = tuple[Callable[[], Mapping[str, Any]], Callable[[Mapping[str, Any]], None]]
"""R functions that get and set the plain members of a callback's `private` environment."""

_PRIVATE = "private$"  # comes before the name of such a member


class CallbackStates:
    """Make it once `on_train_begin` has run. `privates` go by the `id()` of their callbacks.

    `variables` gives those that the callbacks set outside themselves.
    """

    def __init__(
        self,
        callbacks: Sequence[Any],
        model: Any,
        privates: Mapping[int, Private],
        variables: Private | None,
    ) -> None:
        self._states = {
            key: _State(callback, model, privates.get(id(callback)))
            for key, callback in _keyed(callbacks)
        }
        if variables is not None:
            self._states["variables"] = _State(SimpleNamespace(), model, variables)

    def read(self) -> tuple[dict[str, dict[str, Any]], dict[str, list[Array]]]:
        """For each callback, its attributes as JSON, and the arrays that these refer to."""
        arrays: dict[str, list[Array]] = {key: [] for key in self._states}
        attributes = {
            key: {name: plain.to_json(value, arrays[key]) for name, value in state.changes()}
            for key, state in self._states.items()
        }
        return attributes, {key: its for key, its in arrays.items() if its}

    def write(
        self, attributes: Mapping[str, Mapping[str, Any]], arrays: Mapping[str, list[Array]]
    ) -> None:
        """Whatever else has changed since `on_train_begin` is taken back."""
        for key, state in self._states.items():
            stored, its = attributes.get(key, {}), arrays.get(key, [])
            state.write({name: plain.from_json(value, its) for name, value in stored.items()})


def _keyed(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """A key finds the same callback in another run of the script."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = (_built_in_class(callback) or type(callback)).__name__
        seen[name] += 1
        yield f"{name}-{seen[name]}", callback


def _built_in_class(callback: Any) -> Any:
    bases = (cls for cls in type(callback).__mro__ if is_of_keras(cls))
    return next((cls for cls in bases if cls.__name__ != "Callback"), None)


class _State:
    def __init__(self, callback: Any, model: Any, private: Private | None) -> None:
        self._callback = callback
        self._model = model
        self._private = private
        self._built_in = _built_in_class(callback)
        settings = inspect.signature(self._built_in).parameters if self._built_in else ()
        self._left_out = {"params", *settings, *keras_private.TRANSIENT_STATE}
        self._first = self._plain_values()
        self._restored: set[str] = set()

    def changes(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._plain_values().items():
            was_there = name in self._first and name not in self._restored
            if not (was_there and plain.are_equal(self._first[name], value)):
                yield name, value

    def write(self, stored: dict[str, Any]) -> None:
        callback = self._callback
        if getattr(callback, "monitor_op", True) is None and stored.get("best") is not None:
            # The callback would do this at its next epoch, and reset `best` then.
            keras_private.choose_monitor_direction(callback)
        taken_back = {name: self._first[name] for name, _ in self.changes() if name in self._first}
        for name, _ in list(self.changes()):
            if name not in self._first:
                vars(callback).pop(name, None)
        values = {**plain.frozen_copy(taken_back), **stored}
        self._restored = set(stored)
        if self._private is not None:
            members = {
                n.removeprefix(_PRIVATE): v for n, v in values.items() if n.startswith(_PRIVATE)
            }
            self._private[1](members)
        for name, value in values.items():
            if self._is_own_variable(now := vars(callback).get(name)):
                now.assign(value)
            elif self._may_set(name, value):
                vars(callback)[name] = value

    def _may_set(self, name: str, value: Any) -> bool:
        """A checkpoint replaces no code or other object, and tells Keras of no file to write."""
        if name.startswith(_PRIVATE) or name in self._left_out:
            return False
        if callable(getattr(self._callback, name, None)):
            return False
        if is_of_keras(type(self._callback)) and isinstance(value, str):
            return False
        try:
            plain.frozen_copy(vars(self._callback).get(name), copies_arrays=False)
        except plain.NotPlainError:
            return False
        return True

    def _plain_values(self) -> dict[str, Any]:
        found = {n: v for n, v in vars(self._callback).items() if n not in self._left_out}
        if self._private is not None:
            found |= {
                _PRIVATE + name: value for name, value in dict(self._private[0]() or {}).items()
            }
        # Keras's own callbacks replace an array, such as the best weights, and never change it.
        copies_arrays, values = not is_of_keras(type(self._callback)), {}
        for name, value in found.items():
            with contextlib.suppress(plain.NotPlainError):
                value = np.array(value.numpy()) if self._is_own_variable(value) else value
                values[name] = plain.frozen_copy(value, copies_arrays)
        return values

    def _is_own_variable(self, value: Any) -> bool:
        """Whether `value` is a variable, and belongs to neither the model nor its optimizer."""
        if not (hasattr(value, "assign") and hasattr(value, "numpy")):
            return False
        of_optimizer = self._model.optimizer.variables
        others = [
            *self._model.weights,
            *(of_optimizer() if callable(of_optimizer) else of_optimizer),
        ]
        return all(value is not other for other in others)
