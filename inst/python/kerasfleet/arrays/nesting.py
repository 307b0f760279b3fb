"""Nested lists and dictionaries, as Keras has them for inputs, outputs and losses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping)


def leaves(value: Any) -> list[Any]:
    """All that is no list or dictionary. A dictionary's come in the order of its sorted keys."""
    if not is_nested(value):
        return [value]
    items = [value[key] for key in sorted(value)] if isinstance(value, Mapping) else value
    return [leaf for item in items for leaf in leaves(item)]
