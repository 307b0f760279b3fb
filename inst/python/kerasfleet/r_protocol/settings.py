"""A run's arguments, as R has checked them. Epochs count from 0 here.

The defaults that users see are those of the R functions alone. A default here only stands for
an argument that some job lacks, as an evaluation lacks `epochs`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Control:
    """The arguments of fleet_control()."""

    isolation: str
    allow_na: bool
    prefetch: int | None
    step_timeout: float | None
    startup_timeout: float
    max_restarts: int
    checkpoint_every: float
    step_reduction: str
    remedies: Sequence[str]
    cluster: bool
    worker_timeout: float
    resume: str
    shard: bool
    time_limit: float | None
    sync_batch_norm: bool
    trusted_network: bool | None
    on_nan: str
    launcher: Sequence[str] | Mapping[str, Any] | None  # a command, or the fields of a `Recipe`


@dataclass
class Data:
    """A source: `kind` says whether `value` is arrays, an R function's id or a Python object."""

    kind: str
    value: Any = None
    length: int = 0
    in_loaders: bool = False  # whether other processes make the batches
    is_reordered: bool = False  # whether R visits the batches in a new order in each training pass
    steps: int | None = None
    capped: bool = False  # whether `steps` is Keras's limit, where the user gave none
    batch_size: int | None = None
    shuffle: bool = False
    class_weight: Mapping[str, float] | None = None
    inlets: Mapping[str, Any] = field(default_factory=dict)  # of each generator_dataset()

    def take_value(self) -> Any:
        """Hands `value` over. It may hold R's memory, which its taker frees on R's thread."""
        value, self.value = self.value, None
        return value


@dataclass(frozen=True)
class RState:
    """What a checkpoint needs of R; see R/checkpoint-state.R.

    The fields up to `source_variables` have pairs of R functions, which get and set something.
    """

    random_stream: Any = None
    private_members: Sequence[Any] = ()  # for each callback, or None
    callback_variables: Any = None  # the R variables that callbacks set outside themselves
    shared_variables: Any = None  # the `callback_variables` that a generator uses too
    source_variables: Any = None  # the R variables that only the generators set
    marks_of: Callable[[str], Sequence[str] | None] = lambda _: None  # see `Source.marks`
    texts_of: Callable[[Any], Sequence[str]] = lambda _: ("", "")  # see R/checkpoint-fingerprint.R
    packages: str = ""  # the versions of the R packages that a trace passes through
    drawn_seed: int | None = None  # a seed of Keras's that kerasfleet has set, and not the user


@dataclass(frozen=True)
class Members:
    """What fit_together() is to train: each of the `builds` on each of the `folds`."""

    build: Callable[[int], Any]  # returns the model of the build with that number, from 1
    builds: Sequence[Mapping[str, int]]  # each has a `seed`, `epochs`, `batch_size` and `row`
    folds: Sequence[Sequence[Any]]  # each has the numbers of its training and validation rows
    patience: int | None
    seed: int  # from which the seeds of the builds and the folds have been drawn


def decoded(text: str | bytearray) -> str:
    """R sends a path or a variable as its bytes, unless these are valid text in its locale."""
    return text if isinstance(text, str) else os.fsdecode(bytes(text))


def decoded_environment(env: Mapping[str, str | bytearray]) -> dict[str, str]:
    return {name: decoded(value) for name, value in env.items()}


@dataclass(frozen=True)
class Settings:
    data: Data
    env: Mapping[str, str]  # R's environment variables, since Python's own copy is stale
    control: Control
    devices: int | Sequence[str] | None = None
    callbacks: Sequence[Any] = ()
    verbose: int = 0
    validation: Data | None = None
    validation_split: float = 0
    validation_freq: int | Sequence[int] = 1
    epochs: int = 1
    initial_epoch: int = 0
    rates: Sequence[float] = ()  # the learning rate of each step of find_learning_rate()
    members: Members | None = None
    seed: int | None = None
    in_seeded_map: bool = False  # whether the call is in an item of a fleet_map() with a seed
    checkpoint: str | None = None
    r_state: RState = field(default_factory=RState)
    config_folder: str = ""
    temporary_folder: str | None = None
    fleet: Any = None  # the `Fleet` of the with_fleet() that the call is in

    @classmethod
    def from_r(cls, arguments: Mapping[str, Any]) -> Settings:
        validation = arguments.get("validation")
        parts: dict[str, Any] = {
            "env": decoded_environment(arguments["env"]),
            "control": Control(**arguments["control"]),
            "r_state": RState(**arguments.get("r_state", {})),
            "data": Data(**arguments["data"]),
            "validation": validation and Data(**validation),
            "members": Members(**arguments["members"]) if "members" in arguments else None,
        }
        paths = ("checkpoint", "config_folder", "temporary_folder")
        parts |= {name: decoded(arguments[name]) for name in paths if arguments.get(name)}
        return cls(**{**arguments, **parts})
