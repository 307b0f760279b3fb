"""Takes a fit into checkpoints and out of them. Without a folder it does nothing."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasfleet.batches.batch import Signature
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.errors import CheckpointError, ModelError
from kerasfleet.program.counters import read_counters, write_counters
from kerasfleet.program.facts import outline
from kerasfleet.protocol import Kind, Reading
from kerasfleet.routines import Routine
from kerasfleet.session.callbacks import Callbacks
from kerasfleet.session.engine import Engine
from kerasfleet.session.notices import Notices
from kerasfleet.session.rebuilds import Rebuilds
from kerasfleet.session.settings import Settings
from kerasfleet.sources.stream import Stream


@dataclass
class Progress:
    """How far a fit has got, over all the runs that went into it."""

    position: Position
    seed: int
    epochs: int
    stopped: bool = False
    logs: list[tuple[int, dict[str, Any]]] = field(default_factory=list)


class Keeper:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        callbacks: Callbacks,
        rebuilds: Rebuilds,
        notices: Notices,
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        self._notices = notices
        self._folder: Folder | None = None
        self._resumed: Record | None = None
        self._unwritten: Record | None = None

    def resume(self, training: Stream) -> Routine[Progress | None]:
        """Puts the newest checkpoint into the model, if there is one."""
        record, team = None, self._engine.team
        if self._settings.checkpoint is not None and team.rank == 0:
            self._folder = Folder(self._settings.checkpoint)
            self._schedule()
            record = self._folder.read(self._notices.warn)
        if team.size > 1:  # The others need not see the folder.
            packed, *_ = yield from self._engine.gather(record and archive.to_array(record))
            record = record or (None if packed is None else archive.from_array(packed))
        self._resumed = record
        if record is None:
            return None
        if not record.rebuilds:  # Otherwise the callbacks have to prepare the model first.
            yield from self.restore_model()
        step, outputs = record.latest
        self._engine.snapshots.latest = Reading(
            {}, step, tuple(np.asarray(o, "float32") for o in outputs)
        )
        if team.rank == 0:
            self._announce(record, training)
        return Progress(record.position, record.seed, record.epochs, record.stopped, record.logs)

    def restore_model(self) -> Routine[None]:
        """Also undoes what hooks have done again that they had done before the checkpoint."""
        record = self._resumed
        assert record is not None
        if not self._engine.program.steps or self._rebuilds.history != record.rebuilds:
            yield from self._rebuilds.repeat(record.rebuilds, lambda: self._trace(record))
            yield from self._trace(record)
            self._compare(record)
        self._engine.program.state.write(record.variables)
        self._engine.assign(record.variables)

    def prepare_callbacks(self) -> None:
        for callback in self._callbacks.all if self._resumed else ():
            if isinstance(callback, self._callbacks.builtin.CSVLogger):
                callback.append = True

    def restore_callbacks(self) -> Routine[None]:
        if (record := self._resumed) is not None:
            yield from self.restore_model()
            callbacks = self._callbacks
            write_counters(callbacks.all, callbacks.builtin, record.counters, record.best_weights)

    def mark(self, progress: Progress) -> None:
        """Notes that the snapshot is at `progress`, for the next write."""
        program, latest = self._engine.program, self._engine.snapshots.latest
        if self._folder is None or not program.steps:
            return
        known = {key: (value,) for key, value in program.state.known.items()}
        counters, best_weights = read_counters(self._callbacks.all, self._callbacks.builtin)
        self._unwritten = Record(
            position=progress.position,
            epochs=progress.epochs,
            stopped=progress.stopped,
            seed=progress.seed,
            model=outline(program.model, program.dialect),
            signatures=[(t.step.kind.value, t.signature.to_json()) for t in program.steps],
            variables={**known, **self._engine.supervisor.log.state()},
            latest=(latest.step, [output.tolist() for output in latest.outputs]),
            logs=list(progress.logs),
            counters=counters,
            best_weights=best_weights,
            rebuilds=list(self._rebuilds.history),
        )

    def write_if_due(self) -> None:
        if time.monotonic() >= self._engine.snapshots.deadline:
            self.write()

    def write(self, last: bool = False) -> None:
        """A failure is only a warning while the fit can go on and try again."""
        if self._folder is None or self._unwritten is None:
            return
        try:
            self._folder.write(self._unwritten)
            self._unwritten = None
        except OSError as error:
            problem = f"Could not write a checkpoint to {self._folder.path}: {error.strerror}."
            if last:
                raise CheckpointError(
                    problem, "Earlier checkpoints are whole, and the model holds all its steps."
                ) from None
            self._notices.warn("checkpoint", f"{problem} The fit goes on, and will try again.")
        finally:
            self._schedule()

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()

    def _schedule(self) -> None:
        self._engine.snapshots.deadline = time.monotonic() + self._settings.control.checkpoint_every

    def _trace(self, record: Record) -> Routine[None]:
        """Tracing builds the variables, and the stored signatures spare the source a batch."""
        try:
            yield from self._engine.trace_again(
                [(Kind(kind), Signature.from_json(text)) for kind, text in record.signatures]
            )
        except ModelError as error:
            raise self._foreign("this one rejects its batches") from error

    def _foreign(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._settings.checkpoint} is of another model: {difference}.",
            "Use another folder, or remove that one to start again.",
        )

    def _compare(self, record: Record) -> None:
        program = self._engine.program
        ours = [
            *outline(program.model, program.dialect),
            *sorted(_describe(k, v) for k, v in program.state.known.items()),
        ]
        theirs = [*record.model, *sorted(_describe(k, v[0]) for k, v in record.variables.items())]
        for here, there in zip([*ours, "nothing"], [*theirs, "nothing"], strict=False):
            if here != there:
                raise self._foreign(f"it has {there} where this one has {here}")

    def _announce(self, record: Record, training: Stream) -> None:
        position, epochs = record.position, self._settings.epochs
        if position.epoch >= epochs or (record.stopped and epochs <= record.epochs):
            text = "holds a finished fit, and its result is loaded. A larger `epochs` continues it."
        else:
            text = f"is resumed at epoch {position.epoch + 1}, after {position.step} of its steps."
            if not training.source.rewinds:
                text += " The data cannot be rewound, so the fit goes on with what it yields next."
        self._notices.inform("resume", f"The checkpoint in {self._settings.checkpoint} {text}")


def _describe(key: str, value: Any) -> str:
    return f"variable {key} of type {value.dtype.name} and shape {value.shape}"
