"""Describes a fit as its script has set it up, and compares that with a checkpoint's.

As in `setups.py`, a model remembers its last call, and what that call changed does not count.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kerasfleet.arrays.values import same
from kerasfleet.checkpoint import identity
from kerasfleet.checkpoint.computation import Computation
from kerasfleet.checkpoint.identity import Call, FirstWeights, Identity, Samples
from kerasfleet.checkpoint.record import Record
from kerasfleet.engine.context import RunContext
from kerasfleet.program import keras_private
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.program.describing import Describer, digest_of_r_code, steering_of
from kerasfleet.program.reports import reporting_parts, settings_of
from kerasfleet.r_protocol.errors import BatchError, GeneratorError
from kerasfleet.r_protocol.requests import OpenSources
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming import first_weights
from kerasfleet.resuming.deciding import is_finished
from kerasfleet.resuming.passing_over import begins_with
from kerasfleet.resuming.probing import Prober
from kerasfleet.resuming.setups import Setups
from kerasfleet.resuming.trail import Trail
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.fingerprint import checksum_if_any, fingerprint
from kerasfleet.sources.indexed import RIndexed
from kerasfleet.sources.pending import without_pending_calls
from kerasfleet.sources.stream import Stream

_LAST_CALL = "kerasfleet_last_call"  # the attribute of a model, set where Keras does not track it


@dataclass(frozen=True)
class _LastCall:
    """`settings` and `weights` are as the call has left them."""

    folder: str
    identity: Identity
    settings: dict[str, Any]
    weights: dict[str, str]
    compilation: Any
    had_user_callbacks: bool


class Identifier:
    """If there are callbacks of the user's, they may change a source while the fit runs."""

    def __init__(
        self,
        context: RunContext,
        streams: Sequence[Stream],
        trail: Trail,
        folder: str,
        callbacks: Callbacks,
    ) -> None:
        self._context = context
        self._program, self._settings = context.program, context.settings
        self._streams = streams
        self._trail = trail
        self._folder = folder
        self._has_user_callbacks = bool(callbacks.of_user)
        self._steering = steering_of(callbacks.all, self._settings.r_state.texts_of)
        last: _LastCall | None = vars(self._program.model).get(_LAST_CALL)
        self._last = last if last and last.folder == folder else None
        self._reported: dict[str, Any] = {}  # each part's settings, as they were when first seen
        self._prober = Prober(self._program, len(streams) > 1, self._settings.r_state.packages)
        self._marks: dict[str, list[str]] = {}  # of each source, as this call has found it

    def identify(self, setups: Setups) -> Routine[Identity]:
        settings, training = self._settings, self._streams[0].source
        validation = None
        if settings.validation and settings.validation.kind != "split":
            validation = yield from fingerprint(self._streams[1].source)
        weights, is_arrays = settings.data.class_weight, isinstance(training, Arrays)
        steps = None if settings.data.capped else settings.data.steps
        rows = training.width if isinstance(training, Arrays) else None
        reordered = settings.data.is_reordered if isinstance(training, RIndexed) else None
        workers = self._context.team.size
        self.note_new_parts()
        marks_of = settings.r_state.marks_of
        self._marks = {stream.name: stream.source.marks(marks_of) for stream in self._streams}
        return Identity(
            setups.setup,
            Describer().describe(weights) if weights else None,
            (yield from fingerprint(training)),
            validation,
            shuffle=settings.data.shuffle if is_arrays else reordered,
            call=Call(settings.epochs, setups.setup.rate, rows, steps, workers, self._steering),
            settings=self._reported,
            first_weights=self._first_weights(),
            samples=self._trail.samples,
            random_seed=self._last.identity.random_seed if self._last else self._random_seed(),
            marks=self._marks,
        )

    def computation(self, stored: Computation | None = None) -> Computation:
        """What the steps compute. One must have been traced, unless there is a `stored` record."""
        model, last = self._program.model, self._last
        # Callbacks may have changed a value that the steps use, which leaves this the same fit.
        is_as_left = last and self._program.dialect.compilation(model) is last.compilation
        if stored and last and is_as_left and last.had_user_callbacks and last.identity.computation:
            return last.identity.computation
        r_code = partial(digest_of_r_code, model, self._settings.r_state.texts_of)
        with self._trail.randomness.fixed():
            return without_pending_calls(partial(self._prober.compute, stored, r_code))

    def in_todays_words(self, stored: Identity) -> Identity:
        """Gives the checkpoint's loss the description that it would get now, if it is this loss."""
        model, before = self._program.model, stored.setup.loss
        if stored.computation is None:  # Formats 2 and 3 knew a function by its text.
            now = Describer(self._settings.r_state.texts_of).loss_of(model)
            is_same = before in (now, re.sub(r" that holds \[.*?\]", "", now))
        else:  # Other libraries may report other settings, so the probe decides.
            libraries = stored.computation.libraries
            is_same = stored.computation.was_run and not libraries.startswith(
                self._prober.libraries()
            )
        setup = replace(stored.setup, loss=Describer().loss_of(model))
        return replace(stored, setup=setup) if is_same else stored

    def note_new_parts(self) -> None:
        """A model that is not built may yet make more layers."""
        dialect, last = self._program.dialect, self._last
        for label, part in reporting_parts(self._program.model, dialect).items():
            if label not in self._reported:
                now = self._reported[label] = settings_of(part, dialect)
                if last and now == last.settings.get(label):
                    self._reported[label] = last.identity.settings.get(label, now)

    def differences(self, record: Record, ours: Identity) -> Routine[list[str]]:
        """A sentence for each thing that makes this another fit, however far that has got."""
        found, seed = [], self._settings.seed
        if seed not in (None, record.seed):
            found.append(f"The seed was {record.seed}, and `seed` is now {seed}.")
        if (stored := record.identity) is None:  # Format 1 does not say what its fit was.
            return found
        found += identity.differences(stored, ours)
        if stored.first_weights and ours.first_weights and not found:
            found += self._other_first_weights(stored.first_weights, ours.first_weights, record)
        for stream in self._streams if stored.call and not found else ():
            found += yield from self._other_batches(stream, record, stored)
        return found

    def continuing(self, stored: Identity, ours: Identity) -> Identity:
        """The identity with which a resumed fit goes on. It keeps what held at the fit's start."""
        self._trail.samples.update(stored.samples)
        calls, last = list(stored.earlier_calls), self._last
        if last and last.identity.call and last.identity.call not in (*calls, ours.call):
            calls.append(last.identity.call)
        weights = stored.first_weights or ours.first_weights
        marks = {
            name: list(dict.fromkeys([*stored.marks.get(name, ()), *ours.marks.get(name, ())]))
            for name in {**stored.marks, **ours.marks}
        }
        seed = ours.random_seed if stored.random_seed is None else stored.random_seed
        return replace(
            ours, earlier_calls=calls, first_weights=weights, random_seed=seed, marks=marks
        )

    def sample_sources(self, seed: int) -> Routine[None]:
        """Notes some batches of each batch_source(), unless the fit has such notes already.

        Those that the fit draws will do, unless a callback may have changed the source by then.
        """
        epoch = self._settings.initial_epoch
        for stream in self._streams:
            source = stream.source
            if not isinstance(source, RIndexed) or stream.name in self._trail.samples:
                continue
            samples = self._trail.samples[stream.name] = Samples(source.length)
            if not self._has_user_callbacks:
                self._trail.sampled.add(stream.name)
                continue
            for index in sorted({0, source.length - 1}):
                if checksum := (yield from self._checksum(source, index, epoch, seed)):
                    samples.batches.append((index, epoch, checksum))

    def remember(self, ours: Identity) -> None:
        program = self._program
        parts = reporting_parts(program.model, program.dialect)
        settings = {label: settings_of(part, program.dialect) for label, part in parts.items()}
        weights = {
            label: first_weights.checksum(first_weights.value_of(weight, program))
            for label, weight, _ in first_weights.judged_weights(program)
        }
        had_callbacks = self._has_user_callbacks or bool(
            self._last and self._last.had_user_callbacks
        )
        compilation = program.dialect.compilation(program.model)
        last = _LastCall(self._folder, ours, settings, weights, compilation, had_callbacks)
        vars(program.model)[_LAST_CALL] = last

    def _random_seed(self) -> int | None:
        seed = keras_private.random_seed(self._program.dialect.keras)
        return None if seed == self._settings.r_state.drawn_seed else seed

    def _first_weights(self) -> FirstWeights:
        program, checksums = self._program, {}
        for label, weight, initializer in first_weights.judged_weights(program):
            value = first_weights.value_of(weight, program)
            if first_weights.was_set(value, initializer, program):
                checksums[label] = first_weights.checksum(value)
        devices = len(self._context.driver.devices) * self._context.team.size
        trained_with = f"{self._prober.libraries()}, {devices} devices"
        return FirstWeights(checksums, first_weights.earlier_training(program), trained_with)

    def _other_first_weights(
        self, stored: FirstWeights, ours: FirstWeights, record: Record
    ) -> list[str]:
        program = self._program
        on_cpu = self._context.driver.devices[0].startswith("CPU")
        is_repeatable = on_cpu and self._random_seed() is not None
        is_repeatable &= stored.trained_with in ("", ours.trained_with)
        if ours.training and ours.training == stored.training and not is_repeatable:
            return []  # The same training gives other weights each time.
        places = {id(weight): i for i, weight in enumerate(program.model.weights)}
        weights = {label: weight for label, weight, _ in first_weights.judged_weights(program)}

        def is_from_this_fit(label: str) -> bool:
            value = first_weights.value_of(weights[label], program)
            if self._last and self._last.weights.get(label) == first_weights.checksum(value):
                return True
            newest = record.variables.get(f"model/{places[id(weights[label])]}", ())
            return any(same(value, copy) for copy in newest)

        labels = [
            label
            for label in {**ours.checksums, **stored.checksums}
            if ours.checksums.get(label) != stored.checksums.get(label)
            and not (label in weights and is_from_this_fit(label))
        ]
        more = f", and {len(labels) - 1} more" if labels[1:] else ""
        return [f"It began from other weights: {label}{more}." for label in labels[:1]]

    def _other_batches(
        self, stream: Stream, record: Record, stored: Identity
    ) -> Routine[list[str]]:
        source, samples = stream.source, stored.samples.get(stream.name)
        if isinstance(source, RIndexed) == (samples is None) and stream is self._streams[0]:
            return ["Only one of the two has a batch_source() for training."]
        has_same_batches = False
        if samples is not None and isinstance(source, RIndexed):
            subject = f"The {stream.name} batch_source()"
            if samples.n != source.length:
                return [f"{subject} had {samples.n} batches, and now has {source.length}."]
            if self._last and self._has_user_callbacks:
                return []  # They may have changed what it yields.
            for index, epoch, checksum in samples.batches:
                now = yield from self._checksum(source, index, epoch, record.seed)
                has_same_batches |= now == checksum
                # A source that gives another batch each time is known only by its marks.
                is_other = now not in (None, checksum)
                if is_other and now == (
                    yield from self._checksum(source, index, epoch, record.seed)
                ):
                    return [f"{subject} gives another batch {index + 1} in epoch {epoch + 1}."]
        if has_same_batches or not is_finished(record, self._settings):
            return []
        return (yield from self._unproven_source(stream, record, stored))

    def has_same_marks(self, name: str, stored: Identity) -> bool:
        marks = self._marks[name][: None if self._last else 1]
        return not set(marks).isdisjoint(stored.marks.get(name, ()))

    def _unproven_source(
        self, stream: Stream, record: Record, stored: Identity
    ) -> Routine[list[str]]:
        """A finished fit trains on no more batches, so its source must be shown to be this one."""
        passage = next((each for each in record.passages if each.data == stream.name), None)
        had_arrays = stream is not self._streams[0] and stored.validation is not None
        had_batches = passage is not None or (stored.computation and stream.name in stored.samples)
        is_arrays = isinstance(stream.source, Arrays)
        if not (had_batches or (had_arrays and not is_arrays)):
            return []  # Arrays have their fingerprint, and validation may be added.
        if self.has_same_marks(stream.name, stored):
            return []
        if passage is not None and passage.first and not stream.source.rewinds:
            stream.source.start_at(record.seed, self._settings.initial_epoch, None)
            is_interleaved = record.randomness or record.surrounded.lock_step
            first = [each[0] for each in passage.first[: 1 if is_interleaved else None]]
            with contextlib.suppress(BatchError, GeneratorError):
                if (yield from begins_with(stream, passage.epoch, first)):
                    return []
        return [
            f"That fit is finished, and this {stream.name} data is not known to be its own: it "
            "begins with other batches, and is not the same function with the same variables."
        ]

    def _checksum(self, source: RIndexed, index: int, epoch: int, seed: int) -> Routine[str | None]:
        self._context.notices.post(OpenSources())
        return (yield from checksum_if_any((yield from source.sample(index, epoch, seed))))
