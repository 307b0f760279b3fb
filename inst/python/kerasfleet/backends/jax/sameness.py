"""Tells whether two traces are the same program, without lowering either.

A trace's printed form would not do, since it leaves out constants and parts of parameters. So
this reads every equation. A trace with anything in it that cannot be compared has no key.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

# These also hold the Python functions for their derivatives. No derivative is taken of a finished
# trace, and its export has only the parameter `call_jaxpr`.
_WITH_OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")


class _IncomparableError(Exception):
    pass


def key_of(trace: Any) -> Hashable | None:
    """Equal for two results of `jit(...).trace(...)` only if their exports compute the same."""
    if len(trace.jaxpr.in_avals) != trace.in_tree.num_leaves:
        return None  # Some of its constants are passed as arguments, whose values do not show.
    reader = _Reader()
    try:
        program = reader.read(trace.jaxpr)
    except _IncomparableError:
        return None
    text = repr((program, trace.in_tree, jax.tree.structure(trace.out_info), jax.config.values))
    return hashlib.sha256(text.encode()).digest(), tuple(reader.objects)


class _Reader:
    """Turns a trace into nested lists of text and numbers, whose `repr` loses nothing.

    An object that only JAX can compare, such as a type, becomes its place among the `objects`.
    """

    def __init__(self) -> None:
        self.objects: dict[Hashable, int] = {}
        self._functions: dict[int, int] = {}  # the place of each that has been read, by `id()`

    def read(self, value: Any) -> object:
        if value is None or type(value) in (bool, int, str, bytes):
            return value
        if isinstance(value, tuple | list) and not isinstance(value, jax.sharding.PartitionSpec):
            return [type(value).__name__, *map(self.read, value)]
        if isinstance(value, core.ClosedJaxpr):
            return ["closed", self.read(value.jaxpr), *map(_array, value.consts)]
        if isinstance(value, core.Jaxpr):
            return self._function(value)
        if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
            return _array(value)
        if isinstance(value, Mapping):
            return ["mapping", *map(self.read, value.items())]
        if dataclasses.is_dataclass(value) and _is_of_jax(type(value)):
            parts = (getattr(value, field.name) for field in dataclasses.fields(value))
            return ["record", self._place(type(value)), *map(self.read, parts)]
        if not _compares_by_value(value):
            raise _IncomparableError
        return ["object", self._place(value)]

    def _place(self, value: Any) -> int:
        try:
            return self.objects.setdefault((type(value), value), len(self.objects))
        except TypeError:
            raise _IncomparableError from None

    def _function(self, jaxpr: Any) -> object:
        if id(jaxpr) in self._functions:
            return ["again", self._functions[id(jaxpr)]]
        self._functions[id(jaxpr)] = len(self._functions)
        numbers: dict[Any, int] = {}

        def defined(variables: Any) -> list[int]:
            for variable in variables:
                numbers.setdefault(variable, len(numbers))
            return [self._place(variable.aval) for variable in variables]

        def used(atoms: Any) -> list[object]:
            return [
                [self._place(a.aval), _array(a.val)] if isinstance(a, core.Literal) else numbers[a]
                for a in atoms
            ]

        head = defined(jaxpr.constvars), defined(jaxpr.invars)
        body = [(self._operation(e), used(e.invars), defined(e.outvars)) for e in jaxpr.eqns]
        return ["function", head, body, used(jaxpr.outvars)]

    def _operation(self, equation: Any) -> object:
        primitive, parameters = equation.primitive, equation.params
        if primitive not in _own_primitives() or equation.effects:
            raise _IncomparableError
        if primitive.name in _WITH_OWN_DERIVATIVE and "call_jaxpr" in parameters:
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        named = [(name, self.read(parameters[name])) for name in sorted(parameters)]
        return self._place(primitive), self._place(equation.ctx), named


def _array(value: Any) -> object:
    """Goes by the bits, so that 0.0 and -0.0 differ, and a NaN equals itself."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return ["key", str(value.dtype), _array(jax.random.key_data(value))]
    try:
        array = np.asarray(value)
    except Exception:
        raise _IncomparableError from None
    if array.dtype.hasobject:
        raise _IncomparableError
    bits = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return [array.dtype.name, array.shape, hashlib.sha256(bits.data).digest()]


def _compares_by_value(value: Any) -> bool:
    """Whether an object's equality covers all that it means. That of a user's function cannot."""
    if isinstance(value, np.dtype | enum.Enum | jax.sharding.Mesh):
        return True
    if isinstance(value, core.Primitive):
        return value in _own_primitives()
    if callable(value):  # Only what one of JAX's modules defines at its top level.
        module = sys.modules.get(value.__module__) if _is_of_jax(value) else None
        return getattr(module, getattr(value, "__name__", ""), None) is value
    has_state = getattr(value, "__dict__", None) or getattr(value, "__slots__", None)
    has_equality = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    return _is_of_jax(type(value)) and (has_equality or not has_state)


def _is_of_jax(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in ("jax", "jaxlib")


@functools.cache
def _own_primitives() -> frozenset[Any]:
    """Any other is lowered by the user's code, which may read what the trace does not show."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    values = (value for module in modules for value in vars(module).values())
    return frozenset(value for value in values if issubclass(type(value), core.Primitive))
