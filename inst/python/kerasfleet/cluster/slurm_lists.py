"""Reads the short forms in which Slurm lists nodes and their tasks. No I/O."""

from __future__ import annotations

import itertools
import re


def expand_nodes(text: str) -> list[str]:
    """From "a[08-10],b", the names a08, a09, a10 and b."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        pieces = re.split(r"\[([^\]]*)\]", item)  # Every second piece was in brackets.
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        names += map("".join, itertools.product(*choices))
    return names


def expand_counts(text: str) -> list[int]:
    """From "2(x3),1", the counts 2, 2, 2 and 1."""
    counts = []
    for item in text.split(","):
        count, _, times = item.removesuffix(")").partition("(x")
        counts += [int(count)] * int(times or 1)
    return counts


def _numbers(text: str) -> list[str]:
    numbers = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers
