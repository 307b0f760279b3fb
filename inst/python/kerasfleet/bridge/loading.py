"""Puts the weights of a folder's newest good checkpoint into a model, for load_checkpoint()."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from kerasfleet.arrays.values import Role, merge
from kerasfleet.backends.choose import backend_of
from kerasfleet.batches.batch import Signature, pack
from kerasfleet.batches.names import Names
from kerasfleet.checkpoint import contents, matching
from kerasfleet.checkpoint.record import Record
from kerasfleet.program.building import tentatively
from kerasfleet.program.dialects import Keras3, dialect_of
from kerasfleet.program.layout import keep_fitted_names
from kerasfleet.r_protocol.errors import CheckpointError, FleetError, printable
from kerasfleet.r_protocol.settings import decoded

_PATIENCE = 60.0  # seconds, for a folder whose files are replaced faster than they can be read


def load_checkpoint(model: Any, folder: str | bytearray) -> dict[str, Any]:
    """The `warnings` for R to give, and the `error` for it to raise, if there is one."""
    warnings: list[str] = []
    try:
        path = Path(decoded(folder))
        _set_weights(model, _newest(path, warnings), path)
    except FleetError as error:
        return {"warnings": list(map(printable, warnings)), "error": error.describe()}
    return {"warnings": list(map(printable, warnings))}


def _newest(folder: Path, warnings: list[str]) -> Record:
    """No lock is taken, so a running fit may replace the files while they are read."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        warnings.clear()
        listed, found, problem = _listing(folder), None, None
        try:
            found = contents.newest(folder, warnings.append, only_weights=True)
        except (CheckpointError, OSError) as error:
            problem = error
        if (found and not warnings) or listed == _listing(folder) or time.monotonic() > deadline:
            break
    if isinstance(problem, CheckpointError):
        raise problem
    if found is None:
        raise CheckpointError(
            f"There is no checkpoint with finite weights in {folder}.",
            "Give the folder that `checkpoint` of fit_distributed() was given.",
        )
    return found.record


def _listing(folder: Path) -> list[int]:
    try:
        return list(contents.numbered(folder, contents.CHECKPOINT))
    except OSError as error:
        raise CheckpointError(
            f"Cannot read the checkpoints in {folder}: {error.strerror}."
        ) from None


def _set_weights(model: Any, record: Record, folder: Path) -> None:
    dialect, variables = dialect_of(model), backend_of(model).variables
    keys = matching.keys_in("model", record.variables)
    if len(model.weights) < len(keys) and not all(x.built for x in dialect.layers(model)):
        _build(model, dialect, record)
    values = [merge(record.final.get(key, record.variables[key]), Role.AVERAGED) for key in keys]
    shapes = (
        [f"a weight {i} of shape {tuple(each.shape)}" for i, each in enumerate(weights, 1)]
        for weights in (values, model.weights)
    )
    if difference := matching.first_difference(*shapes):
        raise CheckpointError(
            f"The checkpoint in {folder} is of another model: {difference}.",
            "Make the model with the code that made it for the fit.",
        )
    for weight, value in zip(model.weights, values, strict=True):
        storage = variables.storage(weight)
        variables.write(storage, value.astype(variables.read(storage).dtype, copy=False))
    for layer in dialect.layers(model):
        if isinstance(layer, dialect.keras.layers.Normalization):
            layer.finalize_state()  # The layer computes with copies of its weights.
    keep_fitted_names(model, Names(**record.names))


def _build(model: Any, dialect: Keras3, record: Record) -> None:
    """Calls the model on placeholders that are like the fit's inputs."""
    try:
        signature = Signature.from_json(record.signatures[0][1])
        keras, types = dialect.keras, signature.types
        batch = pack(signature.structure, [keras.Input(t.shape[1:], dtype=t.dtype) for t in types])
        with tentatively(model, dialect):
            model(batch[0] if isinstance(batch, tuple) else batch)
    except Exception as error:
        raise CheckpointError(
            "The model is not built, and cannot be built for the batches of the checkpoint's fit.",
            "Call it once on a batch, or give it its input's shape.",
        ) from error
