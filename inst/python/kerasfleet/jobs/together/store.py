"""Keeps each member in a file of the checkpoint folder, named by all that decides its result.

So a member that a call has in common with an earlier one is found, and no other can be.
"""

from __future__ import annotations

import json
import zipfile
from dataclasses import astuple
from typing import IO, Any

import numpy as np

from kerasfleet.checkpoint.folder import Folder, Warn
from kerasfleet.jobs.together.builds import Build, digest_of
from kerasfleet.jobs.together.member import Member, Values
from kerasfleet.r_protocol.errors import CheckpointError

_VERSION = 1
_SEED = "members-seed.txt"  # `R/together-fit.R` reads it.


class Store:
    def __init__(self, path: str, warn: Warn) -> None:
        self._folder, self._warn = Folder(path, warn), warn
        self._names: dict[Member, str] = {}

    def begin(self, seed: int) -> None:
        self._folder.remove_partial_files()

        def write(file: IO[bytes]) -> None:
            file.write(b"%d\n" % seed)

        self._folder.add_file(_SEED, write)

    def close(self) -> None:
        self._folder.close()

    def restore(self, member: Member, build: Build) -> None:
        """Brings a new member to where its file has it, if there is one."""
        values = (part for pair in sorted(build.values.items()) for part in pair)
        digest = digest_of(build.group.digest, *astuple(member.plan), *values)
        self._names[member] = f"member-{digest}.npz"
        if not (path := self._folder.path / self._names[member]).exists():
            return
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
            about = json.loads(str(arrays["about"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            self._warn(f"{path} is damaged, so its member is trained again.")
            return
        if about["version"] > _VERSION:
            raise CheckpointError(f"{path} is from a later kerasfleet.", "Update kerasfleet.")

        def part(name: str) -> Values:
            start = f"{name} "
            return {k.removeprefix(start): its for k, its in arrays.items() if k.startswith(start)}

        def variables(name: str) -> Values:  # The file knows a type that NumPy lacks by its size.
            return {key: its.view(build.values[key].dtype) for key, its in part(name).items()}

        member.values, member.kept, logs = variables("values"), variables("kept"), part("logs")
        member.logs = [{k: its[i, ...] for k, its in logs.items()} for i in range(about["epochs"])]
        member.epoch, member.status = about["epoch"], about["status"]
        member.predictions = list(part("predictions").values()) if about["is_finished"] else None

    def write(self, member: Member) -> None:
        about = {"version": _VERSION, "epoch": member.epoch, "epochs": len(member.logs)}
        arrays: dict[str, Any] = {
            "about": np.array(
                json.dumps(
                    about | {"status": member.status, "is_finished": member.predictions is not None}
                )
            )
        }
        parts = {
            "values": member.values,
            "kept": member.kept,
            "logs": member.history(),
            "predictions": {str(i): its for i, its in enumerate(member.predictions or ())},
        }
        for name, values in parts.items():
            arrays |= {f"{name} {key}": value for key, value in values.items()}
        self._folder.add_file(self._names[member], lambda file: np.savez(file, **arrays))
