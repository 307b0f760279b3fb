"""Takes a fit into checkpoints and out of them. Without a folder it does nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from kerasfleet.batches.names import Names
from kerasfleet.checkpoint import archive
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.identity import Identity, settings_differences
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.errors import CheckpointError
from kerasfleet.jobs.callbacks import Callbacks
from kerasfleet.jobs.checkpoint_writer import CheckpointWriter
from kerasfleet.jobs.context import RunContext
from kerasfleet.jobs.identifying import Identifier
from kerasfleet.jobs.rebuilds import Rebuilds
from kerasfleet.jobs.restoring import Restorer, Terms, rate_key
from kerasfleet.jobs.resuming import announcement, another_fit, decide, for_backend
from kerasfleet.jobs.setups import Setups
from kerasfleet.jobs.trail import Trail
from kerasfleet.program.callback_state import CallbackStates
from kerasfleet.program.facts import outline
from kerasfleet.routines import Routine
from kerasfleet.sources.stream import Stream
from kerasfleet.values import Role


@dataclass
class Progress:
    """How far a fit has got, over all the runs that went into it."""

    position: Position
    seed: int
    epochs: int
    names: Names
    stopped: bool = False
    logs: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    awaits_hook: bool = False  # as in `Record`
    earlier_steps: int = 0  # those of the runs before this one


class Checkpointer:
    def __init__(
        self, context: RunContext, callbacks: Callbacks, rebuilds: Rebuilds, trail: Trail
    ) -> None:
        self.writer = CheckpointWriter(context)
        self._context = context
        self._settings, self._notices = context.settings, context.notices
        self._program, self._engine, self._team = context.program, context.engine, context.team
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        self._trail = trail
        self._identifier: Identifier | None = None
        self._identity: Identity | None = None
        self._setups: Setups | None = None  # once the fit is known to go ahead
        self._restorer: Restorer | None = None
        self._states: CallbackStates | None = None
        self._marked: tuple[int, Record] | None = None  # its steps, and all but their variables

    @property
    def restored(self) -> Record | None:
        """The checkpoint that is resumed, until training goes on."""
        return self._restorer.record if self._restorer else None

    def resume(self, streams: Sequence[Stream], seed: int) -> Routine[Progress | None]:
        """Puts the newest checkpoint into the model, if there is one.

        `streams` has the training data, and then any validation data. `seed` is for a new fit.
        """
        settings, program = self._settings, self._program
        if settings.checkpoint is None and self._team.size == 1:
            return None
        setups = Setups(program.model, program.dialect, settings.loss_code)
        found = yield from self._agree(streams, setups, seed)
        if found is None:
            self._setups = setups
            return None
        record, terms = found
        self._rebuilds.start_from(record.rebuilds if setups.prepare_for(record.rebuilds) else [])
        if len(record.model) > len(outline(program.model, program.dialect)):
            yield from streams[0].rehearse_preprocessing(settings.initial_epoch)
        check = partial(self._insist_on_same_settings, record.identity)
        self._restorer = Restorer(record, terms, self._context, self._rebuilds, check)
        if not record.rebuilds:  # Otherwise the callbacks have to prepare the model first.
            yield from self._restorer.restore()
        self._setups = setups
        self._trail.passages = list(record.passages)
        if self._team.rank == 0:
            self._notices.inform("resume", announcement(record, settings))
        return Progress(
            record.position,
            record.seed,
            record.epochs,
            Names(**record.names),
            record.stopped,
            record.logs,
            record.awaits_hook,
            record.steps or self._guess_steps(record.position, streams[0]),
        )

    def prepare_callbacks(self) -> None:
        if self._identifier is not None:
            self._identifier.note_new_parts()
        if self._restorer is not None:
            self._callbacks.append_to_files()

    def begin_training(self) -> Routine[None]:
        """Call once `on_train_begin` has run."""
        if self._identifier is not None or self._restorer is not None:
            pairs = zip(self._settings.callbacks, self._settings.private_members, strict=False)
            privates = {id(callback): functions for callback, functions in pairs if functions}
            self._states = CallbackStates(self._callbacks.all, self._program.model, privates)
        yield from self.restore()

    def restore(self) -> Routine[None]:
        """Puts the model and the callbacks as the checkpoint has them, if one is resumed."""
        if self._restorer is not None and self._states is not None:
            yield from self._restorer.restore()
            record = self._restorer.record
            self._states.write(record.callbacks, record.callback_arrays)

    def forget_restored(self) -> None:
        """Frees the checkpoint that was read, once training goes on."""
        self._restorer = None

    def mark(self, progress: Progress, steps: int) -> None:
        """Notes the `progress` after so many `steps` of this call.

        It can be written once there is a snapshot of just those steps. If there is none yet, the
        model has their metrics.
        """
        program, latest = self._program, self._engine.activity.latest
        if not (self._identifier and self._states and program.steps):
            return
        self._identifier.note_new_parts()
        state, is_early = program.state, steps > self._engine.activity.steps_held
        sums = [key for key in state.known if is_early and state.roles[key] is Role.SUMMED]
        callbacks, callback_arrays = self._states.read()
        passages, randomness = self._trail.at(progress.position)
        record = Record(
            position=progress.position,
            epochs=progress.epochs,
            stopped=progress.stopped,
            seed=progress.seed,
            model=outline(program.model, program.dialect),
            signatures=[(t.step.kind.value, t.signature.to_json()) for t in program.steps],
            variables={key: (state.known[key],) for key in sums},
            latest=(latest.step, [output.tolist() for output in latest.outputs]),
            logs=list(progress.logs),
            callbacks=callbacks,
            callback_arrays=callback_arrays,
            rebuilds=list(self._rebuilds.history),
            identity=self._identity and self._identity.copy(),
            names=vars(progress.names.copy()),
            rate_key=rate_key(program),
            backend=program.backend.title,
            frozen=frozenset(state.known).difference(
                *(traced.step.writes for traced in program.steps)
            ),
            passages=passages,
            randomness=randomness,
            awaits_hook=progress.awaits_hook,
            steps=progress.earlier_steps + steps,
        )
        self._marked = steps, record
        self._complete_mark()

    def write_soon(self, at_epoch_end: bool) -> None:
        if self._marked is None:
            self.writer.write_soon(at_epoch_end)

    def write(self, last: bool = False) -> None:
        self._complete_mark()
        self.writer.write(last)

    def write_for_good(self) -> None:
        """Writes the latest mark, and makes no more."""
        self.write()
        self._states = None

    def close(self) -> None:
        self._marked = self._restorer = self._states = None
        self.writer.close()
        if self._setups is not None:
            self._setups.remember(self._rebuilds.history)
            if self._identifier and self._identity:
                self._identifier.remember(self._identity)

    def _complete_mark(self) -> None:
        if self._marked is None or self._marked[0] != self._engine.activity.steps_held:
            return
        (_, record), self._marked, program = self._marked, None, self._program
        known = {key: (value,) for key, value in program.state.known.items()}
        record = replace(record, variables=known | self._engine.snapshot() | record.variables)
        if record.has_diverged([weight.trainable for weight in program.model.weights]):
            self._warn(
                "The model's weights are no longer finite, and no checkpoint is made of them. "
                "The script can be run again, such as with a lower learning rate."
            )
        else:
            self.writer.offer(record)

    def _guess_steps(self, position: Position, training: Stream) -> int:
        epochs = max(0, position.epoch - self._settings.initial_epoch)
        return epochs * (training.steps or 0) + position.step

    def _warn(self, text: str) -> None:
        self._notices.warn("checkpoint", text)

    def _insist_on_same_settings(self, stored: Identity | None) -> None:
        """Compares the settings of the layers that the model has made as it was built."""
        if stored and self._identifier and self._identity:
            self._identifier.note_new_parts()
            if found := settings_differences(stored.settings, self._identity.settings):
                raise another_fit(str(self._settings.checkpoint), found)

    def _agree(
        self, streams: Sequence[Stream], setups: Setups, seed: int
    ) -> Routine[tuple[Record, Terms] | None]:
        """The first worker reads the folder and decides. The others need not see it."""
        team = self._team
        if team.size == 1:
            return (yield from self._open(streams, setups, seed))
        offer: dict[str, Any] = {}
        try:
            if team.rank == 0 and (found := (yield from self._open(streams, setups, seed))):
                offer = {"record": archive.to_array(found[0]), "terms": asdict(found[1])}
        except CheckpointError as error:
            offer = {"refusal": [error.message, *error.hints]}
        offer, *_ = yield from self._engine.peers.gather(offer)
        if "refusal" in offer:
            raise CheckpointError(*offer["refusal"])
        if not offer:
            return None
        record = archive.from_array(offer["record"])
        if team.rank and record.identity:
            setups.recall(record.identity.setup)
        return record, Terms(**offer["terms"])

    def _open(
        self, streams: Sequence[Stream], setups: Setups, seed: int
    ) -> Routine[tuple[Record, Terms] | None]:
        settings, record, found = self._settings, None, None
        if settings.checkpoint is None:
            return None
        self.writer.open(folder := Folder(settings.checkpoint, self._warn))
        if settings.control.resume == "never":
            folder.supersede()
        else:
            record = folder.read()
        if record and record.identity:
            setups.recall(record.identity.setup)
        identifier = self._identifier = Identifier(
            self._context, streams, self._trail, str(folder.path), bool(self._callbacks.of_user)
        )
        self._identity = yield from identifier.identify(setups)
        self.writer.schedule()
        if record is not None:
            record = for_backend(record, self._program.backend.title, settings)
            differences = yield from identifier.differences(record, self._identity)
            found, seed = (
                decide(record, self._identity, differences, settings, self._notices),
                record.seed,
            )
            if record.identity and not differences:
                self._identity = identifier.continuing(record.identity, self._identity)
        yield from identifier.sample_sources(seed)
        return found
