"""All that it takes to carry a fit on."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, Copies, is_finite
from kerasfleet.checkpoint.identity import Identity


class Stage(enum.Enum):
    START = "start"  # before the epoch's first callback
    TRAINING = "training"
    VALIDATING = "validating"  # all steps are trained; validation is done again


@dataclass(frozen=True)
class Cursor:
    """A place in one pass over the data, which holds for any size of batch and any workers."""

    unit: str  # "rows" of arrays, or "batches"
    offset: int  # how many units have been taken
    epoch: int  # the epoch in which the pass began, which decides the pass's order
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
class Passage:
    """One pass over a source that cannot be rewound."""

    data: str  # "training" or "validation"
    epoch: int
    steps: int = 0
    ran_out: bool = False  # whether the source has signalled its end
    # For each of its first batches, the checksum of each worker's, or None if it had none.
    first: tuple[tuple[str | None, ...], ...] = ()


@dataclass(frozen=True)
class Surrounded:
    """A record of `Surroundings`. Each key of `states` has a moment, a slash and a part's name.

    A moment is "now", or the number of a passage.
    """

    starts: dict[str, str] = field(default_factory=dict)  # a digest of each part as the fit began
    lock_step: list[str] = field(default_factory=list)  # the kinds of step that callbacks watched
    states: dict[str, list[Array]] = field(default_factory=dict)


class Moment(enum.Enum):
    """When callbacks are called in a fit."""

    TRAIN_BEGIN = "train begin"
    TRAIN_END = "train end"
    EPOCH_BEGIN = "epoch begin"
    EPOCH_END = "epoch end"
    TRAIN_BATCH_BEGIN = "train batch begin"
    TRAIN_BATCH_END = "train batch end"
    TEST_BEGIN = "test begin"
    TEST_END = "test end"
    TEST_BATCH_BEGIN = "test batch begin"
    TEST_BATCH_END = "test batch end"
    PREDICT_BEGIN = "predict begin"
    PREDICT_END = "predict end"
    PREDICT_BATCH_BEGIN = "predict batch begin"
    PREDICT_BATCH_END = "predict batch end"

    @classmethod
    def of(cls, hook: str) -> Moment:
        return cls(hook.removeprefix("on_").replace("_", " "))

    @property
    def hook(self) -> str:
        return f"on_{self.name.lower()}"


@dataclass(frozen=True)
class Rebuild:
    """The call of a callback that changed how the model trains, and what it left."""

    callback: str
    moment: Moment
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
    callbacks: dict[str, dict[str, Any]]  # see `CallbackStates`
    callback_arrays: dict[str, list[Array]]
    rebuilds: list[Rebuild] = field(default_factory=list)
    names: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # the fields of `Names`
    identity: Identity | None = None
    rate_key: str | None = None  # the learning rate's variable, unless it is a schedule
    backend: str = "TensorFlow"
    frozen: frozenset[str] = frozenset()  # the variables that no step changes; a hint for writing
    passages: list[Passage] = field(default_factory=list)  # in the order in which they began
    randomness: dict[str, list[Array]] = field(default_factory=dict)  # see `Randomness`
    awaits_hook: bool = False  # whether callbacks have yet to hear of the last step's end
    steps: int | None = None  # of the whole fit; earlier formats lack it
    surrounded: Surrounded = field(default_factory=Surrounded)
    log_bytes: dict[str, int] = field(default_factory=dict)  # the size of each CSV log, by callback
    final: dict[str, Copies] = field(default_factory=dict)  # weights that the fit's end has changed

    def has_diverged(self, trainable: Sequence[bool] | None) -> bool:
        """Whether a weight is NaN, or a `trainable` weight infinite. A mask may be infinite."""
        for key, copies in self.variables.items():
            group, _, place = key.partition("/")
            if group == "model" and key not in self.frozen:
                must_be_finite = any((trainable or [])[int(place) :][:1])
                if any(_is_bad(copy, must_be_finite) for copy in copies):
                    return True
        return False


def _is_bad(array: Array, must_be_finite: bool) -> bool:
    return not is_finite(array) and (must_be_finite or bool(np.isnan(array).any()))
