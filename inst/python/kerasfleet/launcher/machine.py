"""What a survey has found at the far end, and whether that can run the session's steps."""

from __future__ import annotations

import importlib
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerasfleet.r_protocol.errors import LauncherError, printable
from kerasfleet.system.importing import TITLES

_OWN_PYTHON = "{}.{}".format(*sys.version_info)
_ON_CPU = 'To train on its CPU all the same, give `devices = "CPU:0"`.'
_FOR_GPUS = {"jax": "jax[cuda12]", "tensorflow": "tensorflow[and-cuda]"}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@dataclass(frozen=True)
class Machine:
    backend: str
    name: str
    python: str
    version: str  # of the backend, or "" if it cannot be imported
    gpus: int
    problem: str
    numpy: str  # NumPy's version, if the backend is installed but cannot be imported
    python_version: str = _OWN_PYTHON
    cards: int = 0  # the GPUs that NVIDIA's driver shows, whether or not the backend can use them
    log: str = ""  # the last lines that the backend has logged as it started
    unused: str = ""  # as in `SessionDevices`
    step: str = ""  # the step of a Slurm job that the far Python is in
    tasks: int = 1  # of that step
    is_set_up: bool = False  # whether kerasfleet has installed that Python

    @classmethod
    def from_survey(cls, backend: str, survey: bytes, log: str, is_set_up: bool) -> Machine:
        found = json.loads(survey)
        fields = (
            "name",
            "python",
            "python_version",
            "version",
            "problem",
            "numpy",
            "unused",
            "step",
        )
        texts: dict[str, Any] = {field: printable(str(found.get(field, ""))) for field in fields}
        texts |= {field: min(int(found.get(field, 0)), 64) for field in ("gpus", "cards", "tasks")}
        return cls(backend, **texts, log=log, is_set_up=is_set_up)

    @property
    def title(self) -> str:
        return TITLES[self.backend]

    @property
    def own_version(self) -> str:
        """The version of the session's backend."""
        return str(importlib.import_module(self.backend).__version__)

    @property
    def fix(self) -> str:
        """The session's versions are known to work together, and a later NumPy may not."""
        if self.is_set_up:
            return (
                f"To have it installed anew, remove {self.python.removesuffix('/bin/python')} on "
                "that machine. A CUDA in its LD_LIBRARY_PATH may also hide the installed one."
            )
        packages = f'"{_FOR_GPUS[self.backend]}=={self.own_version}" "numpy<={np.__version__}"'
        install = f"{self.python} -m pip install"
        if not self.numpy:
            advice = f"On that machine, run: {install} {packages}"
            if self.python_version != _OWN_PYTHON:
                advice += (
                    f"\nIf pip has no such version for that Python {self.python_version}, "
                    f"use Python {_OWN_PYTHON}, as this session does."
                )
            return advice
        if self.numpy != np.__version__:
            return (
                f"This session's {self.title} {self.own_version} runs with NumPy {np.__version__}. "
                f'To have that NumPy there too, run: {install} "numpy=={np.__version__}"'
            )
        return f"The installation there may be damaged. Run: {install} --force-reinstall {packages}"

    def check(self) -> None:
        """A step can be read by its own release, and by later patches of that.

        TensorFlow's patches do not change the format, so an earlier one will do too.
        """
        own, its = _numbers(self.own_version), _numbers(self.version)
        where = f"The launcher's Python, on {self.name},"
        if self.version and (its[:2] != own[:2] or (self.backend == "jax" and its < own)):
            raise LauncherError(
                f"{where} has {self.title} {self.version}, which cannot run the steps of this "
                f"session's {self.own_version}.",
                self.fix,
            )
        if self.problem and not self.version:
            raise LauncherError(f"{where} cannot import {self.title}. {self.problem}", self.fix)
        if self.problem:
            text = f"{where} cannot start {self.title}: {self.problem}"
            raise LauncherError(text, "Check the GPUs there with nvidia-smi.", may_pass=True)

    def refuse_idle_cards(self) -> None:
        """A backend that cannot start CUDA only logs that, and goes on with the CPU."""
        if self.unused:
            raise LauncherError(
                f"{self.name} has {self.unused}, which kerasfleet cannot use on {self.title}.",
                _ON_CPU,
            )
        if self.cards and not self.gpus:
            raise LauncherError(
                f"{self.name} has {self.cards} GPU(s), but its {self.title} can use none.",
                *([f"It said:\n{self.log}"] if self.log else []),
                self.fix,
                _ON_CPU,
            )
