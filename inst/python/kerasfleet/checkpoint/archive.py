"""The file format: a zip of one JSON manifest and .npy arrays, each with zip's CRC-32.

The format is documented in vignette("recovery"). Whatever a release has written
must open in every later one: tests/testthat/fixtures has a file of each version.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from kerasfleet.checkpoint.frozen import Elsewhere
from kerasfleet.checkpoint.identity import Fingerprint, Identity, Setup, Trainable
from kerasfleet.checkpoint.members import member_name, read_member, write_member
from kerasfleet.checkpoint.record import Cursor, Position, Rebuild, Record, Stage
from kerasfleet.errors import CheckpointError
from kerasfleet.values import Array

VERSION = 3


class DamagedError(Exception):
    pass


class LogEncoder:
    """Keeps the JSON of the epochs so far, so that a checkpoint encodes only the new ones."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._count = 0
        self._last: object = None

    def encode(self, logs: Sequence[object]) -> bytearray:
        """The items of a JSON array. An entry must not be changed once it has been given."""
        if self._count and (len(logs) < self._count or logs[self._count - 1] is not self._last):
            self._text, self._count = bytearray(), 0
        for entry in logs[self._count :]:
            self._text += (b",\n" if self._count else b"") + json.dumps(entry).encode()
            self._count, self._last = self._count + 1, entry
        return self._text


def write(
    file: IO[bytes],
    record: Record,
    logs: LogEncoder | None = None,
    elsewhere: Elsewhere | None = None,
) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def store(folder: str, groups: Mapping[str, Sequence[Array]]) -> dict[str, list[str]]:
            for key, arrays in groups.items():
                for i, array in enumerate(arrays):
                    name = member_name(folder, key, i)
                    if elsewhere is None or name not in elsewhere.members:
                        write_member(archive, name, array)
            return {key: [array.dtype.name for array in arrays] for key, arrays in groups.items()}

        position = record.position
        manifest = {
            "format": "kerasfleet checkpoint",
            "version": VERSION,
            "position": {
                "epoch": position.epoch,
                "step": position.step,
                "stage": position.stage.value,
                "batches": position.batches,
                "cursor": position.cursor and asdict(position.cursor),
            },
            "epochs": record.epochs,
            "stopped": record.stopped,
            "seed": record.seed,
            "backend": record.backend,
            "model": record.model,
            "signatures": record.signatures,
            "latest": record.latest,
            "identity": record.identity and asdict(record.identity),
            "names": record.names,
            "rate_key": record.rate_key,
            "counters": record.counters,
            "rebuilds": list(map(asdict, record.rebuilds)),
            "elsewhere": elsewhere and asdict(elsewhere),
            "variables": store("variables", record.variables),
            "best_weights": store("best_weights", record.best_weights),
        }
        with archive.open("manifest.json", "w", force_zip64=True) as text:
            text.write(json.dumps(manifest).removesuffix("}").encode() + b', "logs": [\n')
            text.write((logs or LogEncoder()).encode(record.logs))
            text.write(b"\n]}\n")


def to_array(record: Record) -> Array:
    file = io.BytesIO()
    write(file, record)
    return np.frombuffer(file.getbuffer(), np.uint8)


def from_array(array: Array) -> Record:
    return read(io.BytesIO(array.data))


def read(path: Path | IO[bytes], warn: Callable[[str], None] = lambda _: None) -> Record:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path, warn)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # Changed bytes can surface as almost any error.
        raise DamagedError(str(error)) from None


def files_needed_by(path: Path) -> list[str]:
    """The names of the files that hold a whole checkpoint's frozen variables."""
    with zipfile.ZipFile(path) as archive:
        elsewhere = json.loads(archive.read("manifest.json")).get("elsewhere")
    return list(elsewhere["files"]) if elsewhere else []


def _read(archive: zipfile.ZipFile, path: object, warn: Callable[[str], None]) -> Record:
    manifest = json.loads(archive.read("manifest.json"))
    if manifest["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest['version']}, and this kerasfleet reads up to "
            f"version {VERSION}.",
            "Update kerasfleet, or use another folder.",
        )

    elsewhere = Elsewhere(**(manifest.get("elsewhere") or {"files": [], "members": {}}))

    def array(name: str, dtype: str) -> Array:
        if isinstance(path, Path) and name in elsewhere.members:
            return elsewhere.read(path.parent, name, warn).astype(dtype, copy=False)
        return read_member(archive, name).astype(dtype, copy=False)

    def load(folder: str) -> dict[str, list[Array]]:
        return {
            key: [array(member_name(folder, key, i), dtype) for i, dtype in enumerate(dtypes)]
            for key, dtypes in manifest[folder].items()
        }

    position, identity = manifest["position"], manifest.get("identity")
    cursor = position.get("cursor")
    return Record(
        position=Position(
            position["epoch"],
            position["step"],
            Stage(position["stage"]),
            position["batches"],
            cursor and Cursor(**cursor),
        ),
        epochs=manifest["epochs"],
        stopped=manifest["stopped"],
        seed=manifest["seed"],
        model=manifest["model"],
        signatures=[(kind, signature) for kind, signature in manifest["signatures"]],
        variables={key: tuple(copies) for key, copies in load("variables").items()},
        latest=(manifest["latest"][0], manifest["latest"][1]),
        logs=[(epoch, logs) for epoch, logs in manifest["logs"]],
        counters=manifest["counters"],
        best_weights=load("best_weights"),
        rebuilds=[Rebuild(**fields) for fields in manifest.get("rebuilds", ())],
        identity=identity and _identity(identity),
        names=manifest.get("names", {}),
        rate_key=manifest.get("rate_key"),
        backend=manifest.get("backend", Record.backend),
    )


def _identity(fields: dict[str, Any]) -> Identity:
    setup, training, validation = fields["setup"], fields["training"], fields["validation"]
    return Identity(
        Setup(**{**setup, "trainable": Trainable(**setup["trainable"])}),
        fields["class_weight"],
        training and Fingerprint(**training),
        validation and Fingerprint(**validation),
    )
