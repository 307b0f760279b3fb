"""All that it takes to carry a fit on."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from kerasfleet.checkpoint.identity import Identity
from kerasfleet.values import Array, Copies


class Stage(enum.Enum):
    START = "start"  # before the epoch's first callback
    TRAINING = "training"
    VALIDATING = "validating"  # all steps are trained; validation is done again


@dataclass(frozen=True)
class Cursor:
    """A place in one pass over the data, which holds for any size of batch and any workers."""

    unit: str  # "rows" of arrays, or "batches"
    offset: int  # how many of them have been taken
    epoch: int  # in which the pass began, and whose order it has
    shuffled: bool


@dataclass(frozen=True)
class Position:
    """`epoch` and `step` count what has been finished, and `batches` what those steps took."""

    epoch: int
    step: int = 0
    stage: Stage = Stage.START
    batches: int = 0
    cursor: Cursor | None = None  # where the next training step begins


@dataclass(frozen=True)
class Rebuild:
    """The call of a callback that changed how the model trains, and what it left."""

    callback: str
    hook: str
    arguments: str  # as JSON
    traced: bool  # whether a step had been traced before, and so had built the optimizer
    trainable: list[bool]  # for each layer, and then each weight
    compiled: str | None  # the settings of compile(), as JSON, if it called that


@dataclass(frozen=True)
class Record:
    position: Position
    epochs: int
    stopped: bool
    seed: int
    model: list[str]  # a line for each layer and the optimizer, to tell models apart
    signatures: list[tuple[str, str]]  # the kind and the batch signature of each step
    variables: dict[str, Copies]
    latest: tuple[int | None, list[Any]]  # the last step that ran, and its outputs
    logs: list[tuple[int, dict[str, Any]]]
    counters: dict[str, dict[str, Any]]
    best_weights: dict[str, list[Array]]
    rebuilds: list[Rebuild] = field(default_factory=list)
    names: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # the fields of `Names`
    identity: Identity | None = None
    rate_key: str | None = None  # the learning rate's variable, unless it is a schedule
    backend: str = "TensorFlow"
    frozen: frozenset[str] = frozenset()  # the variables that no step changes; a hint for writing
