"""Decides whether a fit resumes the checkpoint in its folder, and says so."""

from __future__ import annotations

from dataclasses import replace

from kerasfleet.checkpoint.identity import (
    Identity,
    differences,
    setup_differences,
    trainable_differences,
)
from kerasfleet.checkpoint.record import Record
from kerasfleet.errors import CheckpointError
from kerasfleet.jobs.restoring import Terms
from kerasfleet.notices import Notices
from kerasfleet.settings import Settings


def for_backend(record: Record, backend: str, settings: Settings) -> Record:
    """The backends keep their seeds and steps differently, so only the weights can cross."""
    if record.backend == backend:
        return record
    if settings.control.resume != "always":
        raise CheckpointError(
            f"The checkpoint in {settings.checkpoint} was written on the {record.backend} "
            f"backend, and this model is on {backend}.",
            f'Resume it after `keras3::use_backend("{record.backend.lower()}")`, or go on from '
            'its weights alone with `fleet_control(resume = "always")`.',
        )
    return replace(record, signatures=[], latest=(None, []), rebuilds=[])


def decide(
    record: Record, ours: Identity, settings: Settings, notices: Notices
) -> tuple[Record, Terms]:
    """What to resume, and how. Raises CheckpointError if the checkpoint is refused."""
    terms = Terms(str(settings.checkpoint), lenient=settings.control.resume == "always")
    if (stored := record.identity) is None:  # Format 1 does not say what its fit was.
        return record, terms
    if found := differences(stored, ours):
        text = f"The checkpoint in {terms.folder} is of another fit. {' '.join(found)}"
        if not terms.lenient:
            raise CheckpointError(
                text,
                "Give each fit a folder of its own, such as one for each fold or phase.",
                'Or use `fleet_control(resume = "never")` to start afresh and replace the '
                'checkpoint, or `resume = "always"` to go on from it.',
            )
        if record.rebuilds and setup_differences(stored.setup, ours.setup):
            record = replace(record, rebuilds=[])
            text += " What its callbacks had frozen, unfrozen or compiled is not done again."
        notices.inform("resume", text)
    return record, replace(
        terms,
        same_trainable=not trainable_differences(stored.setup.trainable, ours.setup.trainable),
        new_rate=None if ours.setup.rate == stored.setup.rate else ours.setup.rate,
    )


def announcement(record: Record, settings: Settings, rewinds: bool) -> str:
    position, epochs = record.position, settings.epochs
    if position.epoch >= epochs or (record.stopped and epochs <= record.epochs):
        text = "holds a finished fit, and its result is loaded. A larger `epochs` continues it."
    else:
        text = f"is resumed at epoch {position.epoch + 1}, after {position.step} of its steps."
        if not rewinds:
            text += " The data cannot be rewound, so the fit goes on with what it yields next."
    return f"The checkpoint in {settings.checkpoint} {text}"
