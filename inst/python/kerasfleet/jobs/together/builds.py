"""Traces the model from each call of the user's `build`, and finds those that can share packs."""

from __future__ import annotations

import hashlib
import inspect
import json
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, same
from kerasfleet.batches.batch import Batch
from kerasfleet.batches.labels import first_bad_label
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.jobs.together.member import Plan, Values, batch_sizes
from kerasfleet.program.backend import Traced
from kerasfleet.program.describing import is_keras_object, parts_of
from kerasfleet.program.kept import identify
from kerasfleet.program.layout import is_of_keras
from kerasfleet.program.onlookers import has_plain_metrics
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import ArgumentError, BatchError, ModelError
from kerasfleet.wire.protocol import Kind

USE_MAP = "Call fit_distributed() in fleet_map() instead."
_MOST_VALUES = 1 << 28  # of one array of the data, which each device holds whole


def digest_of(*parts: object) -> str:
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            found.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        else:
            found.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return found.hexdigest()[:32]


class Tables:
    """The arrays of the data, in the types that the steps take. Equal ones are kept once."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}

    def of(self, data: Batch, dtypes: Sequence[str]) -> Values:
        tables = {}
        for place, (array, dtype) in enumerate(zip(data.arrays, dtypes, strict=True)):
            if np.prod(array.shape, dtype=float) > _MOST_VALUES:
                text = f"An array of the data has more than {_MOST_VALUES} values."
                raise ArgumentError(
                    f"{text} fit_together() keeps it whole on each device.", USE_MAP
                )
            array = array.dense(slice(None)) if isinstance(array, SparseRows) else array
            with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
                array = np.array(array, object if dtype == "string" else dtype, order="C")
            start = f"data/{place}/"
            known = (
                k for k, its in self._arrays.items() if k.startswith(start) and same(its, array)
            )
            key = next(known, None) or start + digest_of(array)
            tables[key] = self._arrays.setdefault(key, array)
        return tables


@dataclass(eq=False)
class Group:
    """The steps that some builds have in common, by kind and number of rows, with their data."""

    program: Program
    batch_size: int
    steps: dict[tuple[Kind, int], tuple[Traced, Values]] = field(default_factory=dict)

    @property
    def training(self) -> Traced:
        return self.program.steps[0]

    @cached_property
    def digest(self) -> str:
        """Equal in any session for the same steps and data. It goes by each kind's first step."""
        firsts = {kind: its for (kind, _), its in reversed(self.steps.items())}.values()
        backend = self.program.backend
        codes = [backend.digest(traced.step) or traced.step.code for traced, _ in firsts]
        return digest_of(backend.describe(), *codes, *(list(tables) for _, tables in firsts))

    @cached_property
    def resets(self) -> Values:
        """The variables that are set back before each pass, with their values."""
        state, model = self.program.state, self.program.model
        keys = [key for key in state.roles if key.startswith("metric/")]
        found = []
        for mark in (1,) if has_plain_metrics(self.program) else (1, 0):
            state.write({key: (np.full_like(state.known[key], mark),) for key in keys})
            model.reset_metrics()
            found.append({key: np.array(value) for key, (value,) in state.read(keys).items()})
        resets = {key: value for key, value in found[0].items() if same(value, found[-1][key])}
        if not all((found[0][key] == 1).all() for key in keys if key not in resets):
            text = "A metric's `reset_state()` computes its new state from the old one."
            raise ModelError(text, USE_MAP)
        return resets


@dataclass(eq=False)
class Build:
    """One model: a row of the grid, with one run's seed. `values` are its first ones."""

    group: Group
    values: Values
    weight_keys: list[str]
    design: dict[str, str]  # see `_design_of`
    model: Any  # only if its design is not whole


class Builds:
    """`read(program, kind)` gives all the data as that program's steps of a kind take it."""

    def __init__(self, read: Callable[[Program, Kind], Batch]) -> None:
        self._read = read
        self._tables = Tables()
        self._groups: dict[Hashable, Group] = {}

    def add(self, program: Program, plans: Sequence[Plan]) -> Build:
        """The first step of each kind decides on the group. A new group traces the other sizes."""
        size, data = plans[0].batch_size, self._read(program, Kind.TRAIN)
        passes = [(Kind.TRAIN, data, [len(plan.training) for plan in plans])]
        if len(plans[0].validation):
            passes.append((Kind.TEST, data, [len(plan.validation) for plan in plans]))
            passes.append((Kind.PREDICT, self._read(program, Kind.PREDICT), [size]))
        own = Group(program, size)
        for kind, batch, counts in passes:
            self._trace(own, kind, batch, min(size, max(counts)), max(counts) % size == 0)
        key = size, *((identify(traced.step)[0], *tables) for traced, tables in own.steps.values())
        if (group := self._groups.setdefault(key, own)) is own:
            for kind, batch, counts in passes:
                for count in counts:
                    for rows in batch_sizes(count, size):
                        self._trace(own, kind, batch, rows, count % size == 0)
        state = program.state
        values = {key: np.array(value) for key, (value,) in state.read(list(state.roles)).items()}
        weight_keys = [state.key_of(weight) for weight in program.model.weights]
        design = _design_of(program) | {"shapes": json.dumps(program.model.get_build_config())}
        return Build(group, values, weight_keys, design, None if design["whole"] else program.model)

    def _trace(self, group: Group, kind: Kind, data: Batch, rows: int, is_fixed: bool) -> None:
        if (kind, rows) in group.steps:
            return
        program, batch = group.program, data.take(np.arange(rows) % data.rows)
        try:
            found = program.find(kind, program.as_taken(kind, batch))
            traced = found or program.trace_for(kind, batch, rows if is_fixed else None)
            data = program.as_taken(kind, data)
            if not found and (bad := first_bad_label(data, traced.labels)):
                raise bad.error(data.rows)
        except BatchError as error:
            text = f"The data cannot be used. {error.message}"
            raise BatchError(text, *error.hints) from error.__cause__
        dtypes = [type_.dtype for type_ in traced.step.batch]
        group.steps[kind, rows] = traced, self._tables.of(data, dtypes)


def _design_of(program: Program) -> dict[str, str]:
    """The model's settings as JSON: the `whole` of it, and its `layers` without what was compiled.

    Each is empty if it has code of the user's, so that only `build` can make it again.
    """
    model = program.model

    def is_plain(root: Any) -> bool:
        return not any(
            not is_of_keras(type(part)) if is_keras_object(part) else _is_users_function(part)
            for part in parts_of(root)
        )

    if not (is_of_keras(type(model)) and is_plain(model.layers)):
        return {"whole": "", "layers": ""}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            settings = program.dialect.keras.saving.serialize_keras_object(model)
        whole = json.dumps(settings) if is_plain(model) else ""
        return {
            "whole": whole,
            "layers": "" if whole else json.dumps(settings | {"compile_config": None}),
        }
    except Exception:  # A loss of the user's need not have any settings to give.
        return {"whole": "", "layers": ""}


def _is_users_function(part: Any) -> bool:
    return inspect.isfunction(part) and not is_of_keras(part)
