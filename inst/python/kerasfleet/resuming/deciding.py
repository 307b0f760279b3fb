"""Decides whether a fit resumes the checkpoint in its folder, and says so."""

from __future__ import annotations

from dataclasses import replace

from kerasfleet.batches.batch import Signature
from kerasfleet.checkpoint.identity import (
    Identity,
    call_differences,
    setup_differences,
    trainable_differences,
)
from kerasfleet.checkpoint.record import Record, Stage
from kerasfleet.program.program import ONLY_METRICS
from kerasfleet.r_protocol.errors import CheckpointError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.settings import Settings
from kerasfleet.resuming.restoring import Terms
from kerasfleet.wire.protocol import Kind


def for_backend(record: Record, backend: str) -> Record:
    """The backends number their steps differently, and only TensorFlow leaves an axis open."""
    if record.backend == backend:
        return record
    computation = record.identity and record.identity.computation
    first = Signature.from_json(computation.batch if computation else record.signatures[0][1])
    signatures = [(Kind.TRAIN.value, first.closed().to_json())]
    return replace(record, signatures=signatures, latest=(ONLY_METRICS, []))


def decide(
    record: Record, ours: Identity, found: list[str], settings: Settings, notices: Notices
) -> tuple[Record, Terms]:
    """What to resume, and how. Raises CheckpointError if the checkpoint is refused.

    `found` has the differences that do not depend on how far the fit has got.
    """
    stored, position = record.identity, record.position
    terms = Terms(str(settings.checkpoint), lenient=settings.control.resume == "always")
    trained = position.epoch + (position.stage is Stage.VALIDATING)
    if stored and (trained >= settings.epochs or is_finished(record, settings)):
        found = found + call_differences(stored, ours, position.epoch + bool(position.step))
    if found and not terms.lenient:
        raise another_fit(terms.folder, found)
    if found:
        text = another_fit(terms.folder, found).message
        if record.rebuilds and stored and setup_differences(stored.setup, ours.setup):
            record = replace(record, rebuilds=[])
            text += " What its callbacks had frozen, unfrozen or compiled is not done again."
        notices.inform("resume", text)
    if stored is None:
        return record, terms
    return record, replace(
        terms,
        same_trainable=not trainable_differences(stored.setup.trainable, ours.setup.trainable),
        new_rate=None if ours.setup.rate == stored.setup.rate else ours.setup.rate,
    )


def another_fit(folder: str, differences: list[str]) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint in {folder} is of another fit. {' '.join(differences)}",
        "Give each fit a folder of its own, such as one for each fold or phase.",
        'Or use `fleet_control(resume = "never")` to start afresh and replace the checkpoint, or '
        '`resume = "always"` to go on from it. `load_checkpoint()` takes only its weights.',
    )


def with_lasting_stop(record: Record, ours: Identity) -> Record:
    """The same early stopping would end a longer fit where it has ended this one."""
    before, now = record.identity and record.identity.call, ours.call
    if before and now and before.steering == now.steering and _has_stopped_early(record):
        return replace(record, epochs=max(record.epochs, now.epochs))
    return record


def _has_stopped_early(record: Record) -> bool:
    return record.stopped and any(
        key.startswith("EarlyStopping-") and state.get("stopped_epoch") == record.position.epoch - 1
        for key, state in record.callbacks.items()
    )


def is_finished(record: Record, settings: Settings) -> bool:
    epochs = settings.epochs
    return record.position.epoch >= epochs or (record.stopped and epochs <= record.epochs)


def announcement(record: Record, settings: Settings) -> str:
    position = record.position
    if position.epoch + bool(position.step) > settings.epochs:
        text = "has been trained beyond this call's `epochs`, and is loaded as it is."
    elif is_finished(record, settings):
        more = " and more `patience` continue" if _has_stopped_early(record) else " continues"
        text = f"holds a finished fit, and its result is loaded. A larger `epochs`{more} it."
    else:
        text = f"is resumed at epoch {position.epoch + 1}, after {position.step} of its steps."
    return f"The checkpoint in {settings.checkpoint} {text}"
