"""Which of a checkpoint's variables a model can take. It does no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kerasfleet.arrays.values import Array, Copies, Role, merge

GROUPS = {
    "model": "the weights",
    "optimizer": "the optimizer's state",
    "metric": "the running metrics",
    "other": "the seeds and other variables of the step",
}


def keys_in(group: str, keys: Iterable[str]) -> list[str]:
    return sorted((key for key in keys if _group(key) == group), key=_number)


def mismatch(group: str, stored: Mapping[str, Copies], ours: Mapping[str, Array]) -> str | None:
    return first_difference(
        [_describe(key, stored[key][0]) for key in keys_in(group, stored)],
        [_describe(key, ours[key]) for key in keys_in(group, ours)],
    )


def first_difference(stored: Sequence[str], ours: Sequence[str]) -> str | None:
    for there, here in zip([*stored, "nothing"], [*ours, "nothing"], strict=False):
        if here != there:
            return f"it has {there} where this one has {here}"
    return None


def with_rate(
    stored: Mapping[str, Copies], old_key: str | None, new_key: str | None, rate: Copies
) -> dict[str, Copies]:
    """Puts in another learning rate. A schedule has no variable, so the later keys may move."""
    variables = {}
    for group in GROUPS:
        values = [stored[key] for key in keys_in(group, stored) if key != old_key]
        if new_key is not None and _group(new_key) == group:
            values.insert(_number(new_key), rate)
        variables.update({f"{group}/{i}": value for i, value in enumerate(values)})
    return variables


def from_other_backend(
    stored: Mapping[str, Copies], ours: Mapping[str, Array], roles: Mapping[str, Role]
) -> dict[str, Copies]:
    """The backends have other types for whole numbers, and each lists the seeds in its own way.

    A seed draws other noise on each anyway, so the model keeps its own unless all seeds fit.
    """
    shapes = (
        [np.shape(stored[key][0]) for key in keys_in("other", stored)],
        [ours[key].shape for key in keys_in("other", ours)],
    )
    variables = dict(stored)
    if shapes[0] != shapes[1]:
        variables = {key: its for key, its in stored.items() if _group(key) != "other"}
        variables |= {key: (ours[key],) for key in keys_in("other", ours)}
    for key in variables.keys() & ours.keys():
        value = merge(variables[key], roles[key])
        are_whole = {value.dtype.kind, ours[key].dtype.kind} <= set("iu")
        variables[key] = (value.astype(ours[key].dtype) if are_whole else value,)
    return variables


def _group(key: str) -> str:
    return key.partition("/")[0]


def _number(key: str) -> int:
    return int(key.partition("/")[2])


def _describe(key: str, value: Array) -> str:
    return f"variable {key} of type {value.dtype.name} and shape {value.shape}"
