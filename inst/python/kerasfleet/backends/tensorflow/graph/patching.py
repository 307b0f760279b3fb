"""Sends calls of methods to hooks, for as long as a trace lasts."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from kerasfleet.system.patching import replaced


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

    plain = tf.autograph.experimental.do_not_convert(method)
    plain.is_kerasfleet_hook = True
    return replaced(owner, name, plain)


def is_hooked(owner: Any, name: str) -> bool:
    return hasattr(getattr(owner, name), "is_kerasfleet_hook")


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
