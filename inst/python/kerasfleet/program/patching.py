"""Replacing attributes for as long as a trace lasts."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute, out of sight of the tracking that Keras does in `__setattr__`."""
    kind: Any = type if isinstance(owner, type) else object
    kind = type(owner) if isinstance(owner, ModuleType) else kind
    before = vars(owner).get(name, _ABSENT)
    kind.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            kind.__delattr__(owner, name)
        else:
            kind.__setattr__(owner, name, before)


def hooked(
    owner: Any, name: str, hook: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Sends this thread's calls of a method to `hook(original, self, ...)`."""
    original = getattr(owner, name)
    thread = threading.get_ident()
    unbound = original if isinstance(owner, type) else _taking_self(original)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return hook(unbound, *(args if isinstance(owner, type) else (owner, *args)), **kwargs)

    return replaced(owner, name, tf.autograph.experimental.do_not_convert(method))


@contextlib.contextmanager
def hooked_on_instances(base: type, hooks: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """As `hooked`, for methods that are called on any instance of `base`, whoever defines them.

    That covers objects that are made meanwhile, and those that wrap their own methods, as
    Keras 2's metrics do. Calls through `super()` are left alone.
    """
    lookup: Any = base.__getattribute__
    thread = threading.get_ident()
    in_force = dict(hooks)

    def attribute(self: Any, name: str) -> Any:
        original = lookup(self, name)
        if name not in in_force or threading.get_ident() != thread:
            return original

        def method(*args: Any, **kwargs: Any) -> Any:
            if name not in in_force:  # It has been kept beyond the trace.
                return original(*args, **kwargs)
            return in_force[name](_taking_self(original), self, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(method)

    try:
        with replaced(base, "__getattribute__", attribute):
            yield
    finally:
        in_force.clear()


def _taking_self(bound: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: bound(*args, **kwargs)


def definers(base: type, name: str) -> set[type]:
    """`base`, and each of its subclasses that has a method `name` of its own."""
    found, unseen = {base}, [base]
    while unseen:
        subclasses: list[type] = unseen.pop().__subclasses__()
        unseen += subclasses
        found.update(subclass for subclass in subclasses if name in vars(subclass))
    return found


class Depth:
    """A context that says whether code is running inside it."""

    def __init__(self) -> None:
        self._depth = 0

    def __bool__(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
