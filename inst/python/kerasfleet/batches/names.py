"""Matches the names of columns, and the levels of factors, to those that a model was fitted on.

Keras goes by position, and so misreads reordered columns, or a factor that lacks a level.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.batch import Layout
from kerasfleet.r_protocol.errors import BatchError


@dataclass
class Names:
    """The names that came first at each *place* in a batch, such as "x" or "y[[2]]"."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    levels: dict[str, list[str]] = field(default_factory=dict)

    def copy(self) -> Names:
        return Names(dict(self.columns), dict(self.levels))

    def update(self, other: Names) -> None:
        self.columns.update(other.columns)
        self.levels.update(other.levels)


class Naming:
    """For the batches of one source. A `label` is how R would refer to an array of a batch.

    `fitted` are the model's names. The training data `teaches` it those that it lacks, while any
    other source keeps such names to itself. `inform` takes the label and the text of a message.
    `by_position` takes the label and "columns" or "levels", for names where the model has none.
    """

    def __init__(
        self,
        layout: Layout,
        fitted: Names | None = None,
        teaches: bool = False,
        inform: Callable[[str, str], None] = lambda *_: None,
        by_position: Callable[[str, str], None] = lambda *_: None,
    ) -> None:
        self._by_position = by_position
        self.fitted = fitted or Names()
        self._own = self.fitted if teaches else Names()
        self._inform = inform
        # Keras numbers the names of inputs and outputs anew in each session.
        self._positions = {
            f"{part}${name}": f"{part}[[{i}]]"
            for part, ports in (("x", layout.inputs), ("y", layout.outputs))
            for i, name in enumerate(ports.names, 1)
        }

    def known_columns(self, label: str) -> list[str] | None:
        place = self._place(label)
        return self.fitted.columns.get(place) or self._own.columns.get(place)

    def known_levels(self, label: str) -> list[str] | None:
        place = self._place(label)
        return self.fitted.levels.get(place) or self._own.levels.get(place)

    def pick_columns(self, names: Sequence[str], label: str) -> list[int] | None:
        """The positions of the columns that the model is to get. None takes all as they are."""
        known = self.known_columns(label)
        if known is None and all(names) and len(set(names)) == len(names):
            self._own.columns[self._place(label)] = list(names)
            if len(names) > 1:
                self._by_position(label, "columns")
        is_single_target = len(names) == 1 == len(known or ()) and not label.startswith("x")
        if known is None or known == names or is_single_target:
            return None
        positions = _positions_of(known, names)
        if missing := [name for name in known if name not in positions]:
            twice = missing[0] in names
            raise BatchError(
                f"`{label}` has {'more than one' if twice else 'no'} column `{missing[0]}`.",
                f"The model was first given the columns {_listed(known)}.",
                "To take the columns by position, remove their names: `unname(as.matrix(x))`.",
            )
        picked = [positions[name] for name in known]
        if picked != sorted(picked):
            self._inform(
                label,
                f"The columns of `{label}` are put in the order in which the model was first "
                f"given them: {_listed(known)}. fit() would take them by position.",
            )
        return None if picked == list(range(len(names))) else picked

    def recode(self, codes: Array, levels: Sequence[str], label: str) -> Array:
        """A factor's `codes`, which count from 0 and may be NaN, for the model's levels."""
        known = self.known_levels(label)
        if known is None:
            self._own.levels[self._place(label)] = list(levels)
            self._by_position(label, "levels")
        if known is None or known == levels:
            return codes
        recoded = self._coded(codes, levels, known, label)
        if not np.array_equal(recoded, codes, equal_nan=True):
            self._inform(
                f"levels of {label}",
                f"The levels of `{label}` are numbered as they were when the model was first "
                f"given them: {_listed(known)}. fit() would number them anew.",
            )
        return recoded

    def encode(self, text: Array, label: str) -> Array:
        """Numbers text as the factor that was first at its place. Other text is left as it is."""
        if (known := self.known_levels(label)) is None:
            return text
        levels, codes = np.unique(text, return_inverse=True)
        decoded = [level.decode(errors="replace") for level in levels]
        return self._coded(codes.reshape(text.shape).astype(np.int32), decoded, known, label)

    @staticmethod
    def _coded(codes: Array, levels: Sequence[str], known: list[str], label: str) -> Array:
        numbers = {level: number for number, level in enumerate(known)}
        table = np.array([numbers.get(level, -1) for level in levels], np.int32)
        present = codes == codes
        result = codes.copy()
        result[present] = table[codes[present].astype(int)]
        if (new := codes[result < 0]).size:
            raise BatchError(
                f'`{label}` has the new level "{levels[int(new[0])]}".',
                f"The model was first given the levels {_listed(known)}.",
                "Leave out those rows, or fit a new model on a factor that has all the levels.",
                f"To number the levels yourself, give `as.integer({label}) - 1L`.",
            )
        return result

    def _place(self, label: str) -> str:
        """One array, and a list of that array alone, are at the same place."""
        return re.sub(r"^(\w+)\[\[1]]", r"\1", self._positions.get(label, label))


def _positions_of(wanted: Sequence[str], names: Sequence[str]) -> Mapping[str, int]:
    """Where each wanted name is, if it comes once. Letter case counts only where it must."""
    positions: dict[str, int] = {}
    for fold in (str.casefold, str):
        counts, wanted_counts = Counter(map(fold, names)), Counter(map(fold, wanted))
        found = {fold(name): i for i, name in enumerate(names)}
        positions |= {
            name: found[fold(name)]
            for name in wanted
            if counts[fold(name)] == 1 == wanted_counts[fold(name)]
        }
    return positions


def _listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
