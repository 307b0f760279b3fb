"""Takes a fit into checkpoints and out of them. Without a folder it does nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from kerasfleet.arrays.values import Copies, Role, is_finite, merge, same
from kerasfleet.batches.names import Names
from kerasfleet.checkpoint import archive, computation
from kerasfleet.checkpoint.folder import Folder
from kerasfleet.checkpoint.identity import Identity, settings_differences
from kerasfleet.checkpoint.record import Position, Record
from kerasfleet.engine.context import RunContext
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.program.facts import outline
from kerasfleet.r_protocol.errors import CheckpointError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming import csv_logs
from kerasfleet.resuming.callback_state import CallbackStates
from kerasfleet.resuming.checkpoint_writer import CheckpointWriter
from kerasfleet.resuming.deciding import (
    announcement,
    another_fit,
    decide,
    for_backend,
    with_lasting_stop,
)
from kerasfleet.resuming.epoch import resume_epoch
from kerasfleet.resuming.first_weights import value_of
from kerasfleet.resuming.identifying import Identifier
from kerasfleet.resuming.passing_over import PassingOver
from kerasfleet.resuming.rebuilds import Rebuilds
from kerasfleet.resuming.restoring import Restorer, Terms, rate_key
from kerasfleet.resuming.setups import Setups
from kerasfleet.resuming.surroundings import Surroundings
from kerasfleet.resuming.trail import Trail
from kerasfleet.sources.randomness import Randomness
from kerasfleet.sources.stream import Stream

_FIRST_HOOKS = ("on_train_begin", "on_epoch_begin", "on_train_batch_begin")

_Decision = tuple[Record, Terms] | CheckpointError | None  # to resume, to refuse or to start afresh


class _UnpreparedError(Exception):
    """The steps differ from the checkpoint's, perhaps only until the `_FIRST_HOOKS` have run."""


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
    earlier_steps: int = 0  # the steps of earlier runs of this fit


class Checkpointer:
    def __init__(
        self, context: RunContext, callbacks: Callbacks, rebuilds: Rebuilds, randomness: Randomness
    ) -> None:
        self.writer = CheckpointWriter(context)
        self._context = context
        self._settings, self._notices = context.settings, context.notices
        self._program, self._driver, self._peers = context.program, context.driver, context.peers
        self._callbacks = callbacks
        self._rebuilds = rebuilds
        surroundings = Surroundings(randomness.shared, context.settings.r_state)
        self.trail = Trail(randomness, surroundings, context.peers.gather)
        self._identifier: Identifier | None = None
        self._identity: Identity | None = None
        self._setups: Setups | None = None  # once the fit is known to go ahead
        self._restorer: Restorer | None = None
        self._states: CallbackStates | None = None
        self._marked: tuple[int, Record] | None = None  # its steps, and all but their variables
        self._last_mark: tuple[int, Record] | None = None  # the same, also once it is complete
        self._before_end: Record | None = None
        self._is_prepared = False  # whether the `_FIRST_HOOKS` have been called before a trace

    @property
    def is_resuming(self) -> bool:
        """Whether a checkpoint has been read, and training has not gone on yet."""
        return self._restorer is not None

    @property
    def _restored(self) -> Record | None:
        return self._restorer.record if self._restorer else None

    def resume(self, streams: Sequence[Stream], seed: int) -> Routine[Progress | None]:
        """Puts the newest checkpoint into the model, if there is one.

        `streams` has the training data, and then any validation data. `seed` is for a new fit.
        """
        settings, program = self._settings, self._program
        setups = Setups(program.model, program.dialect)
        found = yield from self._agree(streams, setups, seed)
        if found is None:
            self._setups = setups
            return None
        record, terms = found
        self._rebuilds.start_from(record.rebuilds if setups.prepare_for(record.rebuilds) else [])
        if len(record.model) > len(outline(program.model, program.dialect)):
            yield from streams[0].rehearse_preprocessing(settings.initial_epoch)
        compare = partial(self._compare, record, terms)
        self._restorer = Restorer(record, terms, self._context, self._rebuilds, compare)
        if not record.rebuilds:  # Otherwise the callbacks have to prepare the model first.
            with contextlib.suppress(_UnpreparedError):
                yield from self._restorer.restore()
        self._setups = setups
        is_first = self._context.team.rank == 0
        self.trail.surroundings.resume(record, is_first, streams[0].source.divisible)
        self.trail.passages = list(record.passages)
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
            for logger in self._callbacks.csv_loggers.values():
                logger.append = True  # The earlier epochs are in its file already.

    def begin_training(self, has_work: bool) -> Routine[None]:
        """Call once `on_train_begin` has run."""
        if self._identifier is None and self._restorer is None:
            return
        r_state, callbacks = self._settings.r_state, self._callbacks
        pairs = zip(self._settings.callbacks, r_state.private_members, strict=False)
        privates = {id(callback): functions for callback, functions in pairs if functions}
        variables = r_state.callback_variables
        self._states = CallbackStates(callbacks.all, self._program.model, privates, variables)
        if (record := self._restored) is None:
            return
        try:
            yield from self.restore()
        except _UnpreparedError:
            self._is_prepared = True
            for hook, number in zip(
                _FIRST_HOOKS[1:], (self._settings.initial_epoch, 0), strict=True
            ):
                for callback in callbacks.of_user:
                    yield from callbacks.call(callback, hook, number, {})
            yield from self.restore()
        self._notices.inform_for_all("resume", announcement(record, self._settings))
        if has_work:
            for key, logger in callbacks.csv_loggers.items():
                if key in record.log_bytes or record.logs:
                    csv_logs.take_back(logger, record.log_bytes.get(key, 0), record.position.epoch)
        else:
            self._go_on_after(record)

    def note_computation(self) -> None:
        """Call right after the first trace, before a callback can change what a trace sees."""
        identity = self._identity
        if self._identifier and identity and not identity.computation and self._program.steps:
            self._identity = replace(identity, computation=self._identifier.computation())

    def restore(self) -> Routine[None]:
        """Puts the model and the callbacks as the checkpoint has them, if one is resumed."""
        if self._restorer is not None and self._states is not None:
            yield from self._restorer.restore()
            record = self._restorer.record
            self._states.write(record.callbacks, record.callback_arrays)

    def resume_epoch(
        self, streams: Sequence[Stream], begin_epoch: Callable[[], Routine[None]]
    ) -> Routine[PassingOver]:
        """Takes the place of the first `begin_epoch`, and frees the checkpoint that was read."""
        assert self._restorer is not None
        parts = self._context, self._restorer, streams, self.trail, self._callbacks
        over = yield from resume_epoch(*parts, begin_epoch, self.restore)
        self._restorer = None
        return over

    def mark(self, progress: Progress, steps: int) -> None:
        """Notes the `progress` after so many `steps` of this call.

        It can be written once there is a snapshot of just those steps. If there is none yet, the
        model has their metrics.
        """
        program, latest = self._program, self._context.mirror.latest
        if not (self._identifier and self._states and program.steps):
            return
        self._identifier.note_new_parts()
        self.note_computation()
        is_finished = progress.position.epoch >= progress.epochs or progress.stopped
        state, is_early = program.state, steps > self._driver.steps_held
        sums = [key for key in state.known if is_early and state.roles[key] is Role.SUMMED]
        callbacks, callback_arrays = self._states.read()
        passages, randomness = self.trail.at(progress.position)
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
            frozen=self._frozen(),
            passages=passages,
            randomness=randomness,
            awaits_hook=progress.awaits_hook,
            steps=progress.earlier_steps + steps,
            surrounded=self.trail.surroundings.record(self._callbacks.lock_step, is_finished),
            log_bytes=csv_logs.sizes(self._callbacks.csv_loggers),
        )
        self._marked = self._last_mark = steps, record
        self._complete_mark()

    def write_soon(self, at_epoch_end: bool) -> None:
        if self._marked is None:
            self.writer.write_soon(at_epoch_end)

    def write(self, last: bool = False) -> None:
        self._complete_mark()
        self.writer.write(last)

    def write_before_end(self) -> None:
        """Call before the end of the training can change the weights."""
        self.write()
        if self._last_mark and self._last_mark[0] == self._driver.steps_held:
            self._before_end = self._completed(self._last_mark[1])
        elif self._identifier and self._last_mark is None and (record := self._restored):
            is_own = record.backend == self._program.backend.title and record.latest[0] is not None
            self._before_end = replace(record, frozen=self._frozen()) if is_own else None

    def note_final_weights(self) -> None:
        """Has the last write add the weights that the end of the training has changed."""
        record, self._before_end, program = self._before_end, None, self._program
        if record is None or record.has_diverged(None):
            return
        final: dict[str, Copies] = {}
        for i, weight in enumerate(program.model.weights):
            value, stored = value_of(weight, program), record.variables.get(f"model/{i}")
            if stored and not same(value, merge(stored, Role.AVERAGED)):
                final[f"model/{i}"] = (value,)
        is_stored = final.keys() == record.final.keys() and all(
            same(value, record.final[key][0]) for key, (value,) in final.items()
        )
        if not is_stored and all(is_finite(value) for (value,) in final.values()):
            self.writer.offer(replace(record, final=final))

    def write_for_good(self) -> None:
        """Writes the latest mark, and makes no more."""
        self.write()
        self._states = self._last_mark = self._restorer = None

    def close(self) -> None:
        self._marked = self._last_mark = self._before_end = self._restorer = self._states = None
        self.writer.close()
        if self._setups is not None:
            self._setups.remember(self._rebuilds.history)
            if self._identifier and self._identity:
                self._identifier.remember(self._identity)

    def _complete_mark(self) -> None:
        if self._marked is None or self._marked[0] != self._driver.steps_held:
            return
        (_, record), self._marked, program = self._marked, None, self._program
        record = self._completed(record)
        if record.has_diverged([weight.trainable for weight in program.model.weights]):
            self._warn(
                "The model's weights are no longer finite, and no checkpoint is made of them. "
                "The script can be run again, such as with a lower learning rate."
            )
        else:
            self.writer.offer(record)

    def _completed(self, record: Record) -> Record:
        known = {key: (value,) for key, value in self._program.state.known.items()}
        return replace(
            record, variables=known | self._driver.snapshots.variables() | record.variables
        )

    def _frozen(self) -> frozenset[str]:
        written = (traced.step.writes for traced in self._program.steps)
        return frozenset(self._program.state.known).difference(*written)

    def _go_on_after(self, record: Record) -> None:
        """Leaves the session as the finished fit has left it, for the rest of the script."""
        identifier, stored = self._identifier, record.identity
        self.trail.surroundings.go_on()
        if identifier and stored and identifier.has_same_marks("training", stored):
            self.trail.surroundings.go_on_with_sources()

    def _guess_steps(self, position: Position, training: Stream) -> int:
        epochs = max(0, position.epoch - self._settings.initial_epoch)
        return epochs * (training.steps or 0) + position.step

    def _warn(self, text: str) -> None:
        self._notices.warn("checkpoint", text)

    def _compare(self, record: Record, terms: Terms) -> Routine[bool]:
        """See `Restorer`. It also compares the layers that the model has made as it was built."""
        found, stored = [], record.identity
        if stored and self._identifier and self._identity:
            self._identifier.note_new_parts()
            found = settings_differences(stored.settings, self._identity.settings)
            if stored.computation and self._program.steps:
                ours = self._identifier.computation(stored.computation)
                found = found or computation.differences(stored.computation, ours)
                self._identity = replace(self._identity, computation=None if found else ours)
        prepares = any(map(self._callbacks.may_prepare_source, _FIRST_HOOKS))
        (found, prepares), *_ = yield from self._peers.gather((found, prepares))
        if found and prepares and not self._is_prepared:
            raise _UnpreparedError
        if found and not terms.lenient:
            raise another_fit(terms.folder, found)
        return not found

    def _agree(
        self, streams: Sequence[Stream], setups: Setups, seed: int
    ) -> Routine[tuple[Record, Terms] | None]:
        """The first worker reads the folder and decides. The others need not see it."""
        found: _Decision = None
        try:
            if self._context.team.rank == 0:
                found = yield from self._open(streams, setups, seed)
        except CheckpointError as error:
            found = error
        found = yield from self._peers.from_first_worker(found, _packed, _unpacked)
        if isinstance(found, CheckpointError):
            raise found
        if found and found[0].identity and self._identifier is None:
            setups.recall(found[0].identity.setup)
        return found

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
        identifier = self._identifier = Identifier(
            self._context, streams, self.trail, str(folder.path), self._callbacks
        )
        if record and record.identity:
            stored = identifier.in_todays_words(record.identity)
            record = replace(record, identity=stored)
            setups.recall(stored.setup)
        self._identity = yield from identifier.identify(setups)
        self.writer.schedule()
        if record is not None:
            record = for_backend(record, self._program.backend.title)
            record = with_lasting_stop(record, self._identity)
            differences = yield from identifier.differences(record, self._identity)
            found, seed = (
                decide(record, self._identity, differences, settings, self._notices),
                record.seed,
            )
            if record.identity and not differences:
                self._identity = identifier.continuing(record.identity, self._identity)
        yield from identifier.sample_sources(seed)
        return found


def _packed(found: _Decision) -> dict[str, Any]:
    if isinstance(found, CheckpointError):
        return {"refusal": [found.message, *found.hints]}
    return {"record": archive.to_array(found[0]), "terms": asdict(found[1])} if found else {}


def _unpacked(offer: dict[str, Any]) -> _Decision:
    if "refusal" in offer:
        return CheckpointError(*offer["refusal"])
    return (archive.from_array(offer["record"]), Terms(**offer["terms"])) if offer else None
