"""Which array of a batch goes to which part of the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kerasfleet.arrays.values import Array
from kerasfleet.batches.batch import Port, Ports, Structure
from kerasfleet.batches.from_r import ArrayReader
from kerasfleet.batches.leaves import is_nested, kind_of
from kerasfleet.batches.origins import origin_of
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.r_protocol.errors import BatchError

PARTS = ("x", "y", "sample_weight")


@dataclass(frozen=True)
class Leaf:
    """One array: `part` indexes PARTS, and `label` is how R would refer to it."""

    array: Array | SparseRows
    part: int
    label: str
    port: Port | None
    origin: str


@dataclass(frozen=True)
class Parts:
    """x, y and sample_weight. A `bare` x reaches the step outside any list.

    `unused` labels what else the batch had.
    """

    values: list[Any]
    bare: bool = False
    unused: tuple[str, ...] = ()


def _items(value: Any) -> list[tuple[str, Any]] | None:
    """A list's names, which may be empty, and values. None if it is no list."""
    if kind_of(value) == "list":
        return list(zip(value["names"], value["values"], strict=True))
    if not is_nested(value):
        return None
    return list(value.items()) if isinstance(value, dict) else [("", item) for item in value]


def _place(items: list[tuple[str, Any]], names: list[str]) -> list[Any]:
    """Values in the order of `names`. Values whose names are not among them fill the gaps."""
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


def split_parts(raw: Any, any_length: bool) -> Parts:
    """x, y and sample_weight of a list that a generator returned."""
    if type(raw) is list and 0 < len(raw) <= len(PARTS) and all(its is not None for its in raw):
        return Parts(raw)  # The usual batch has no names to match.
    items = _items(raw)
    if items is None:
        is_array = kind_of(raw) in (None, "python")
        came = "an array" if is_array else raw.get("what", f"a {raw['.kind']}")
        raise BatchError(
            f"It must be a list, not {came.replace('a frame', 'a data frame')}.",
            "Return `list(x, y)` or `list(x, y, sample_weight)`.",
        )
    unused: list[str] = []
    for i in reversed(range(len(items))):
        name, value = items[i]
        if len(items) > len(PARTS) and not any_length and name and name.lower() not in PARTS:
            del items[i]
            unused[:0] = [name] if value is not None else []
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
    return Parts(parts, unused=tuple(unused))


class Matcher:
    """Gathers the leaves of one batch, and the labels of what it passes over.

    With `keeps_names`, a fully named list stays one, for the user's code to read. So does
    a data frame that goes to no declared input. `frames` then has the indices of its columns,
    if they could be one matrix instead.
    """

    def __init__(self, reader: ArrayReader, keeps_names: bool) -> None:
        self.frames: list[tuple[int, ...]] = []
        self._reader = reader
        self.leaves: list[Leaf] = []
        self.unused: list[str] = []
        self._keeps_names = keeps_names

    def free(self, value: Any, part: int, label: str) -> Structure:
        """Takes a part as it comes."""
        items = _items(value)
        if value is None:
            return None
        if kind_of(value) == "frame" and self._keeps_names:
            return self._by_columns(value, part, label)
        if items is None:
            return self._leaf(value, part, label, None)
        if isinstance(value, dict) and kind_of(value) is None:
            return {name: self.free(item, part, f"{label}${name}") for name, item in items}
        return [self.free(item, part, f"{label}[[{i}]]") for i, (_, item) in enumerate(items, 1)]

    def declared(self, value: Any, part: int, ports: Ports) -> Structure:
        """Takes a part by name, else by position, as the model declares it."""
        label, names = PARTS[part], ports.names
        if value is None or not names:
            return self.free(value, part, label)
        items = self._columns(value, part, ports) if kind_of(value) == "frame" else _items(value)
        if items is None and (len(names) == 1 or part > 0):
            if len(names) > 1:  # Keras decides whether one target or weight can serve all outputs.
                return self.free(value, part, label)
            leaf = self._leaf(value, part, label, ports.ports[0])
            return {names[0]: leaf} if ports.named and part < 2 else leaf

        is_list, items = items is not None, items or [("", value)]
        given = [name for name, _ in items if name]
        if self._keeps_names and is_list and not given and len(items) == len(names) == 1:
            return [self._leaf(items[0][1], part, label, ports.ports[0])]
        if self._keeps_names and len(set(given)) == len(items):
            if part > 0 or set(names) <= set(given):
                return self._with_names(items, part, ports)
        elif self._keeps_names and part > 0 and len(items) > len(names):
            return self.free(value, part, label)
        if not given and part > 0 and 1 < len(names) >= len(items):
            items = self._paired(items, ports)
            if part == 1:  # `y` stays a list, so that Keras pairs it with losses and metrics.
                return list(self._with_names(items, part, ports).values())
        return self._in_order(self._known(items, part, ports), part, ports)

    def _by_columns(self, frame: Any, part: int, label: str) -> Structure:
        columns, first = self._reader.columns(frame, label), len(self.leaves)
        structure = {
            name: self.free(column, part, f"{label}${name}") for name, column in columns.items()
        }
        leaves = self.leaves[first:]
        is_numeric = all(leaf.array.dtype != object for leaf in leaves)
        is_plain = all(kind_of(column) not in ("factor", "frame") for column in columns.values())
        if (
            is_numeric
            and is_plain
            and list(structure.values()) == [*range(first, len(self.leaves))]
        ):
            self.frames.append(tuple(range(first, len(self.leaves))))
        return structure

    @staticmethod
    def _paired(items: list[tuple[str, Any]], ports: Ports) -> list[tuple[str, Any]]:
        """Unnamed targets or weights, each with the name of the output that Keras gives it to."""
        skips = ports.short_lists_skip and len(items) == len(ports.needed)
        names = ports.needed if skips else ports.names
        return [(name, item) for name, (_, item) in zip(names, items, strict=False)]

    def _with_names(
        self, items: list[tuple[str, Any]], part: int, ports: Ports
    ) -> dict[str, Structure]:
        by_name = {port.name: port for port in ports.ports}
        return {
            name: self._leaf(item, part, f"{PARTS[part]}${name}", by_name[name])
            if name in by_name and item is not None
            else self.free(item, part, f"{PARTS[part]}${name}")
            for name, item in items
        }

    def _known(
        self, items: list[tuple[str, Any]], part: int, ports: Ports
    ) -> list[tuple[str, Any]]:
        """Drops the items with other names. If an item is missing, such a name may be a typo."""
        label, names = PARTS[part], ports.names
        extra = [name for name, _ in items if name and name not in names]
        known = [(name, item) for name, item in items if name not in extra]
        if not extra:
            return known
        values = dict(zip(names, _place(known, names), strict=False))
        if not known or any(values.get(name) is None for name in ports.needed):
            noun = "output" if part else "input"
            raise BatchError(
                f"`{label}` has an element `{extra[0]}`, but the model has no such {noun}.",
                f"Its {noun}s are: {', '.join(names)}.",
            )
        self.unused += [f"{label}${name}" for name in extra]
        return known

    def _in_order(self, items: list[tuple[str, Any]], part: int, ports: Ports) -> Structure:
        label, names = PARTS[part], ports.names
        values = _place(items, names)
        values += [None] * (len(names) - len(values))
        absent = {name for name, value in zip(names, values, strict=False) if value is None}
        if len(values) > len(names) or (part == 0 and absent - ports.optional):
            raise BatchError(
                f"`{label}` has {sum(v is not None for v in values)} array(s), but the model "
                f"has {len(names)} {'output' if part else 'input'}(s): {', '.join(names)}."
            )
        leaves: list[Structure] = [
            None if item is None else self._leaf(item, part, f"{label}${port.name}", port)
            for item, port in zip(values, ports.ports, strict=True)
        ]
        if ports.named:
            return dict(zip(names, leaves, strict=True))
        return leaves[0] if len(leaves) == 1 else leaves

    def _columns(self, frame: Any, part: int, ports: Ports) -> list[tuple[str, Any]] | None:
        """A data frame's columns for the named ports, or None if it is one matrix."""
        columns, label, names = frame["columns"], PARTS[part], ports.names
        missing = [name for name in (names if part else ports.needed) if name not in columns]
        if not missing:
            self.unused += [f"{label}${name}" for name in columns if name not in names]
            return [(name, column) for name, column in columns.items() if name in names]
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
        array = self._reader.array(value, label, text_wanted)
        self.leaves.append(Leaf(array, part, label, port, origin_of(value)))
        return len(self.leaves) - 1
