"""Which array of a batch goes to which part of the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kerasfleet.batches.batch import Port, Ports, Structure
from kerasfleet.batches.leaves import as_array, is_nested, kind_of
from kerasfleet.errors import BatchError
from kerasfleet.values import Array

PARTS = ("x", "y", "sample_weight")


@dataclass(frozen=True)
class Leaf:
    """One array: `part` indexes PARTS, and `label` is how R would refer to it."""

    array: Array
    part: int
    label: str
    port: Port | None


def _items(value: Any) -> list[tuple[str, Any]] | None:
    """A list's names, which may be empty, and values. None if it is no list."""
    if kind_of(value) == "list":
        return list(zip(value["names"], value["values"], strict=True))
    if not is_nested(value):
        return None
    return list(value.items()) if isinstance(value, dict) else [("", item) for item in value]


def _place(items: list[tuple[str, Any]], names: list[str]) -> list[Any]:
    """Values in the order of `names`. Those without one of them fill the gaps."""
    placed: dict[int, Any] = {}
    rest = []
    for name, value in items:
        if name not in names:
            rest.append(value)
        elif names.index(name) in placed:
            raise BatchError(f"The name `{name}` comes twice.")
        else:
            placed[names.index(name)] = value
    gaps = (i for i in range(len(items) + len(names)) if i not in placed)
    placed.update(zip(gaps, rest, strict=False))
    return [placed.get(i) for i in range(max(placed, default=-1) + 1)]


def split_parts(raw: Any, any_length: bool) -> list[Any]:
    """x, y and sample_weight of a list that a generator returned."""
    items = _items(raw)
    if items is None:
        came = raw.get("what", f"a {raw['.kind']}") if kind_of(raw) else "an array"
        raise BatchError(
            f"It must be a list, not {came.replace('a frame', 'a data frame')}.",
            "Return `list(x, y)` or `list(x, y, sample_weight)`.",
        )
    parts = _place([(name.lower(), value) for name, value in items], list(PARTS))
    while parts and parts[-1] is None:
        parts.pop()
    if not parts or parts[0] is None:
        raise BatchError("It has no `x`.", "Return `list(x, y)`.")
    if len(parts) > len(PARTS) and not any_length:
        raise BatchError(
            f"It has {len(parts)} parts, but only `x`, `y` and `sample_weight` are expected.",
            "Put several inputs in a list of their own: `list(list(x1, x2), y)`.",
        )
    return parts


class Matcher:
    """Gathers the leaves of one batch."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []

    def free(self, value: Any, part: int, label: str) -> Structure:
        """Takes a part as it comes."""
        items = _items(value)
        if value is None:
            return None
        if items is None:
            return self._leaf(value, part, label, None)
        if isinstance(value, dict) and kind_of(value) is None:
            return {name: self.free(item, part, f"{label}${name}") for name, item in items}
        return [self.free(item, part, f"{label}[[{i}]]") for i, (_, item) in enumerate(items, 1)]

    def declared(self, value: Any, part: int, ports: Ports) -> Structure:
        """Takes a part by name, else by position, as the model declares it."""
        label, names = PARTS[part], [port.name for port in ports.ports]
        items = self._columns(value, label, names) if kind_of(value) == "frame" else _items(value)
        if value is None or not names:
            return self.free(value, part, label)
        if items is None and (len(names) == 1 or part > 0):
            if len(names) > 1:  # One target or weight for all outputs: Keras's to judge.
                return self.free(value, part, label)
            leaf = self._leaf(value, part, label, ports.ports[0])
            return {names[0]: leaf} if ports.named and part < 2 else leaf

        items = items or [("", value)]
        noun = "output" if part else "input"
        for name, _ in items:
            if name and name not in names:
                raise BatchError(
                    f"`{label}` has an element `{name}`, but the model has no such {noun}.",
                    f"Its {noun}s are: {', '.join(names)}.",
                )
        values = _place(items, names)
        values += [None] * (len(names) - len(values))
        if len(values) > len(names) or (part == 0 and any(v is None for v in values)):
            raise BatchError(
                f"`{label}` has {sum(v is not None for v in values)} array(s), "
                f"but the model has {len(names)} {noun}(s): {', '.join(names)}."
            )
        leaves: list[Structure] = [
            None if item is None else self._leaf(item, part, f"{label}${port.name}", port)
            for item, port in zip(values, ports.ports, strict=True)
        ]
        if ports.named:
            return dict(zip(names, leaves, strict=True))
        return leaves[0] if len(leaves) == 1 else leaves

    @staticmethod
    def _columns(frame: Any, label: str, names: list[str]) -> list[tuple[str, Any]] | None:
        """A data frame's columns for the named ports, or None if it is one matrix."""
        columns = frame["columns"]
        missing = [name for name in names if name not in columns]
        if not missing:
            return [(name, columns[name]) for name in names]
        if len(names) > 1:
            raise BatchError(
                f"`{label}` has no column `{missing[0]}`.",
                f"The model needs the columns: {', '.join(names)}.",
            )
        return None

    def _leaf(self, value: Any, part: int, label: str, port: Port | None) -> int:
        if _items(value) is not None:
            raise BatchError(f"`{label}` must be an array, not a list.")
        text_wanted = part == 0 and port is not None and port.type.dtype == "string"
        self.leaves.append(Leaf(as_array(value, label, text_wanted), part, label, port))
        return len(self.leaves) - 1
