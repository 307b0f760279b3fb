"""Replacing attributes of other libraries' objects, for as long as a block lasts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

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
