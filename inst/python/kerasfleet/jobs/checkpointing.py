"""Takes a fit into checkpoints and out of them. Without a folder it does nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from kerasfleet.batches.names import Names
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.identity import Identity
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.errors import CheckpointError
from kerasfleet.jobs.callbacks import Callbacks
from kerasfleet.jobs.context import RunContext
from kerasfleet.jobs.rebuilds import Rebuilds
from kerasfleet.jobs.restoring import Restorer, Terms, rate_key
from kerasfleet.jobs.resuming import announcement, decide, for_backend
from kerasfleet.jobs.setups import Setups
from kerasfleet.program.counters import read_counters, write_counters
from kerasfleet.program.describing import Describer
from kerasfleet.program.facts import outline
from kerasfleet.routines import Routine
from kerasfleet.sources.fingerprint import fingerprint
from kerasfleet.sources.stream import Stream


@dataclass
class Progress:
    """How far a fit has got, over all the runs that went into it."""

    position: Position
    seed: int
    epochs: int
    names: Names
    stopped: bool = False
    logs: list[tuple[int, dict[str, Any]]] = field(default_factory=list)


class Checkpointer:
    def __init__(self, context: RunContext, callbacks: Callbacks, rebuilds: Rebuilds) -> None:
        self._context = context
        self._settings, self._notices = context.settings, context.notices
        self._program, self._engine, self._team = context.program, context.engine, context.team
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        self._due_at = math.inf
        self._folder: Folder | None = None
        self._identity: Identity | None = None
        self._setups: Setups | None = None  # once the fit is known to go ahead
        self._restorer: Restorer | None = None
        self._unwritten: Record | None = None

    def resume(self, streams: Sequence[Stream]) -> Routine[Progress | None]:
        """Puts the newest checkpoint into the model, if there is one.

        `streams` has the training data, and then any validation data.
        """
        settings, program = self._settings, self._program
        if settings.checkpoint is None and self._team.size == 1:
            return None
        setups = Setups(program.model, program.dialect, settings.loss_code)
        found = yield from self._agree(streams, setups)
        if found is None:
            self._setups = setups
            return None
        record, terms = found
        self._rebuilds.start_from(record.rebuilds if setups.prepare_for(record.rebuilds) else [])
        self._restorer = Restorer(record, terms, self._context, self._rebuilds)
        if not record.rebuilds:  # Otherwise the callbacks have to prepare the model first.
            yield from self._restorer.restore()
        self._setups = setups
        if self._team.rank == 0:
            self._notices.inform(
                "resume", announcement(record, settings, streams[0].source.rewinds)
            )
        names = Names(**record.names)
        return Progress(
            record.position, record.seed, record.epochs, names, record.stopped, record.logs
        )

    def restore_model(self) -> Routine[None]:
        assert self._restorer is not None
        yield from self._restorer.restore()

    def prepare_callbacks(self) -> None:
        if self._restorer is not None:
            self._callbacks.append_to_files()

    def restore_callbacks(self) -> Routine[None]:
        if self._restorer is not None:
            yield from self._restorer.restore()
            callbacks, record = self._callbacks, self._restorer.record
            write_counters(callbacks.all, callbacks.builtin, record.counters, record.best_weights)

    def forget_restored(self) -> None:
        """Frees the checkpoint that was read, once training goes on."""
        self._restorer = None

    def mark(self, progress: Progress) -> None:
        """Notes that the snapshot is at `progress`, for the next write."""
        program, latest = self._program, self._engine.latest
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
            variables={**known, **self._engine.snapshot()},
            latest=(latest.step, [output.tolist() for output in latest.outputs]),
            logs=list(progress.logs),
            counters=counters,
            best_weights=best_weights,
            rebuilds=list(self._rebuilds.history),
            identity=self._identity,
            names=vars(progress.names.copy()),
            rate_key=rate_key(program),
            backend=program.backend.title,
            frozen=frozenset(known).difference(*(traced.step.writes for traced in program.steps)),
        )

    def write_if_due(self) -> None:
        if time.monotonic() >= self._due_at:
            self.write()

    def write(self, last: bool = False) -> None:
        """A failure is only a warning while the fit can go on and try again."""
        if self._folder is None or self._unwritten is None:
            return
        began = time.monotonic()
        try:
            with self._context.writing:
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
            self._engine.count_keeping(time.monotonic() - began)
            self._schedule()

    def close(self) -> None:
        self._unwritten = self._restorer = None
        if self._folder is not None:
            self._folder.close()
        if self._setups is not None:
            self._setups.remember(self._rebuilds.history)

    def _schedule(self) -> None:
        self._due_at = time.monotonic() + self._settings.control.checkpoint_every
        self._engine.snapshot_by(self._due_at)

    def _agree(
        self, streams: Sequence[Stream], setups: Setups
    ) -> Routine[tuple[Record, Terms] | None]:
        """The first worker reads the folder and decides. The others need not see it."""
        team = self._team
        if team.size == 1:
            return (yield from self._open(streams, setups))
        offer: dict[str, Any] = {}
        try:
            if team.rank == 0 and (found := (yield from self._open(streams, setups))):
                offer = {"record": archive.to_array(found[0]), "terms": asdict(found[1])}
        except CheckpointError as error:
            offer = {"refusal": [error.message, *error.hints]}
        offer, *_ = yield from self._engine.gather(offer)
        if "refusal" in offer:
            raise CheckpointError(*offer["refusal"])
        if not offer:
            return None
        record = archive.from_array(offer["record"])
        if team.rank and record.identity:
            setups.recall(record.identity.setup)
        return record, Terms(**offer["terms"])

    def _open(
        self, streams: Sequence[Stream], setups: Setups
    ) -> Routine[tuple[Record, Terms] | None]:
        settings, record = self._settings, None
        if settings.checkpoint is None:
            return None
        self._folder = Folder(settings.checkpoint)
        if settings.control.resume == "never":
            self._folder.supersede()
        else:
            record = self._folder.read(self._notices.warn)
        if record and record.identity:
            setups.recall(record.identity.setup)
        training, validation = (yield from fingerprint(streams[0].source)), None
        if settings.validation and settings.validation.kind != "split":
            validation = yield from fingerprint(streams[1].source)
        weights = (
            Describer().describe(settings.data.class_weight) if settings.data.class_weight else None
        )
        self._identity = Identity(setups.setup, weights, training, validation)
        self._schedule()
        if record is None:
            return None
        record = for_backend(record, self._program.backend.title, settings)
        return decide(record, self._identity, settings, self._notices)
