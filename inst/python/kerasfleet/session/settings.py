"""A run's arguments, as R has checked them. Epochs count from 0 here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kerasfleet.sources.choose import Data


@dataclass(frozen=True)
class Control:
    """fleet_control()."""

    isolation: str = "auto"
    allow_na: bool = False
    prefetch: int | None = None
    step_timeout: float | None = None
    startup_timeout: float = 600
    max_restarts: int = 5
    checkpoint_every: float = 600
    step_reduction: str = "auto"
    remedies: Sequence[str] = ()
    cluster: bool = True
    worker_timeout: float = 60
    resume: str = "auto"
    shard: bool = False
    time_limit: float | None = None
    sync_batch_norm: bool = False


@dataclass(frozen=True)
class Settings:
    data: Data
    env: Mapping[str, str]  # R's, since Python's own copy is stale
    control: Control = field(default_factory=Control)
    devices: int | Sequence[str] | None = None
    callbacks: Sequence[Any] = ()
    verbose: int = 0
    validation: Data | None = None
    validation_split: float = 0
    validation_freq: int | Sequence[int] = 1
    epochs: int = 1
    initial_epoch: int = 0
    seed: int | None = None
    checkpoint: str | None = None
    loss_code: Sequence[str] = ()  # R's description of each R function in the loss
    config_folder: str = ""
