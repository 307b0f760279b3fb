"""The file format: a zip of one JSON manifest and .npy arrays, each with zip's CRC-32.

The format is documented in R/checkpoint-format.R. Whatever a release has written
must open in every later one: tests/testthat/fixtures has a file of each version.
"""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.checkpoint.computation import Computation
from kerasfleet.checkpoint.frozen import Elsewhere, FrozenFiles
from kerasfleet.checkpoint.identity import (
    Call,
    Fingerprint,
    FirstWeights,
    Identity,
    Samples,
    Setup,
    Trainable,
)
from kerasfleet.checkpoint.members import member_name, read_member, write_member
from kerasfleet.checkpoint.record import (
    Cursor,
    Moment,
    Passage,
    Position,
    Rebuild,
    Record,
    Stage,
    Surrounded,
)
from kerasfleet.r_protocol.errors import CheckpointError

FORMAT, VERSION = "kerasfleet checkpoint", 4
MANIFEST = "manifest.json"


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

        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "position": {**asdict(record.position), "stage": record.position.stage.value},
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
            "callbacks": record.callbacks,
            "awaits_hook": record.awaits_hook,
            "steps": record.steps,
            "rebuilds": [{**vars(each), "moment": each.moment.value} for each in record.rebuilds],
            "passages": list(map(vars, record.passages)),
            "starts": record.surrounded.starts,
            "lock_step": record.surrounded.lock_step,
            "log_bytes": record.log_bytes,
            "elsewhere": elsewhere and asdict(elsewhere),
            "variables": store("variables", record.variables),
            "callback_arrays": store("callback_arrays", record.callback_arrays),
            "randomness": store("randomness", record.randomness),
            "surroundings": store("surroundings", record.surrounded.states),
            "final": store("final", record.final),
        }
        with archive.open(MANIFEST, "w", force_zip64=True) as text:
            text.write(json.dumps(manifest).removesuffix("}").encode() + b', "logs": [\n')
            text.write((logs or LogEncoder()).encode(record.logs))
            text.write(b"\n]}\n")


def to_array(record: Record) -> Array:
    file = io.BytesIO()
    write(file, record)
    return np.frombuffer(file.getbuffer(), np.uint8)


def from_array(array: Array) -> Record:
    return read(io.BytesIO(array.data))


def read(
    path: Path | IO[bytes], frozen: FrozenFiles | None = None, only_weights: bool = False
) -> Record:
    """`frozen` provides what the checkpoint has left out."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path, frozen, only_weights)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # Changed bytes can surface as almost any error.
        raise DamagedError(str(error)) from None


def _read(
    archive: zipfile.ZipFile, path: object, frozen: FrozenFiles | None, only_weights: bool
) -> Record:
    manifest = json.loads(archive.read(MANIFEST))
    if manifest["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest['version']}, and this kerasfleet reads up to "
            f"version {VERSION}.",
            "Update kerasfleet, or use another folder.",
        )
    left_out = {}
    if frozen is not None and manifest.get("elsewhere"):
        left_out = frozen.read(Elsewhere(**manifest["elsewhere"]))

    def array(name: str, dtype: str) -> Array:
        stored = left_out[name] if name in left_out else read_member(archive, name)
        return stored.astype(dtype, copy=False)

    def load(folder: str) -> dict[str, list[Array]]:
        return {
            key: [array(member_name(folder, key, i), dtype) for i, dtype in enumerate(dtypes)]
            for key, dtypes in manifest.get(folder, {}).items()
            if key.startswith("model/") or not only_weights
        }

    position, identity = manifest["position"], manifest.get("identity")
    cursor, is_old = position.get("cursor"), manifest["version"] < 3
    arrays = load("best_weights" if is_old else "callback_arrays")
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
        callbacks=_from_counters(manifest["counters"], arrays) if is_old else manifest["callbacks"],
        callback_arrays=arrays,
        rebuilds=list(map(_rebuild, manifest.get("rebuilds", ()))),
        identity=identity and _identity(identity),
        names=manifest.get("names", {}),
        rate_key=manifest.get("rate_key"),
        backend=manifest.get("backend", Record.backend),
        passages=[
            Passage(**{**fields, "first": tuple(map(tuple, fields["first"]))})
            for fields in manifest.get("passages", ())
        ],
        randomness=load("randomness"),
        awaits_hook=manifest.get("awaits_hook", False),
        steps=manifest.get("steps"),
        surrounded=Surrounded(
            manifest.get("starts", {}), manifest.get("lock_step", []), load("surroundings")
        ),
        log_bytes=manifest.get("log_bytes", {}),
        final={key: tuple(copies) for key, copies in load("final").items()},
    )


def _from_counters(
    counters: dict[str, dict[str, Any]], best_weights: Mapping[str, Sequence[Array]]
) -> dict[str, dict[str, Any]]:
    """Versions 1 and 2 kept the numbers of three kinds of callback, and the best weights apart."""
    for key, weights in best_weights.items():
        counters[key]["best_weights"] = [{"array": i} for i in range(len(weights))]
    return counters


def _rebuild(fields: dict[str, Any]) -> Rebuild:
    """Version 2 has the name of the hook, which must be that of a moment."""
    moment = Moment.of(fields.pop("hook")) if "hook" in fields else Moment(fields["moment"])
    return Rebuild(**{**fields, "moment": moment})


def _identity(fields: dict[str, Any]) -> Identity:
    def part(name: str, cls: Any) -> Any:
        return fields.get(name) and cls(**fields[name])

    def in_todays_words(its: dict[str, Any]) -> dict[str, Any]:
        """Versions 2 and 3 had a digest after each function of a schedule, which told nothing."""
        return {**its, "rate": re.sub(r"(?<= function) \[\w{8}\]", "", its["rate"])}

    setup, call = in_todays_words(fields["setup"]), fields.get("call")
    return Identity(
        Setup(**{**setup, "trainable": Trainable(**setup["trainable"])}),
        fields["class_weight"],
        part("training", Fingerprint),
        part("validation", Fingerprint),
        fields.get("shuffle"),
        call and Call(**in_todays_words(call)),
        [Call(**in_todays_words(each)) for each in fields.get("earlier_calls", ())],
        fields.get("settings", {}),
        part("first_weights", FirstWeights),
        {
            name: Samples(samples["n"], list(map(tuple, samples["batches"])))
            for name, samples in fields.get("samples", {}).items()
        },
        fields.get("random_seed"),
        fields.get("marks", {}),
        Computation.from_json(fields["computation"]) if fields.get("computation") else None,
    )
