"""Describes a fit as its script has set it up, and compares that with a checkpoint's.

As in `setups.py`, a model remembers its last call, and what that call changed does not count.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kerasfleet.checkpoint import identity
from kerasfleet.checkpoint.identity import Call, FirstWeights, Identity, Samples
from kerasfleet.checkpoint.record import Record
from kerasfleet.jobs.context import RunContext
from kerasfleet.jobs.setups import Setups
from kerasfleet.jobs.trail import Trail
from kerasfleet.program import first_weights, keras_private
from kerasfleet.program.describing import Describer
from kerasfleet.program.reports import reporting_parts, settings_of
from kerasfleet.requests import OpenSources
from kerasfleet.routines import Routine
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.fingerprint import checksum_if_any, fingerprint
from kerasfleet.sources.indexed import RIndexed
from kerasfleet.sources.stream import Stream
from kerasfleet.values import same

_LAST_CALL = "kerasfleet_last_call"  # the attribute of a model, set where Keras does not track it


@dataclass(frozen=True)
class _LastCall:
    """`settings` and `weights` are as the call has left them."""

    folder: str
    identity: Identity
    settings: dict[str, Any]
    weights: dict[str, str]


class Identifier:
    """With `has_user_callbacks`, code of the user's may change a source while the fit runs."""

    def __init__(
        self,
        context: RunContext,
        streams: Sequence[Stream],
        trail: Trail,
        folder: str,
        has_user_callbacks: bool,
    ) -> None:
        self._context = context
        self._program, self._settings = context.program, context.settings
        self._streams = streams
        self._trail = trail
        self._folder = folder
        self._has_user_callbacks = has_user_callbacks
        last: _LastCall | None = vars(self._program.model).get(_LAST_CALL)
        self._last = last if last and last.folder == folder else None
        self._reported: dict[str, Any] = {}  # each part's settings, as they were when first seen

    def identify(self, setups: Setups) -> Routine[Identity]:
        settings, training = self._settings, self._streams[0].source
        validation = None
        if settings.validation and settings.validation.kind != "split":
            validation = yield from fingerprint(self._streams[1].source)
        weights, is_arrays = settings.data.class_weight, isinstance(training, Arrays)
        steps = None if settings.data.capped else settings.data.steps
        rows = training.width if isinstance(training, Arrays) else None
        reordered = settings.data.is_reordered if isinstance(training, RIndexed) else None
        self.note_new_parts()
        return Identity(
            setups.setup,
            Describer().describe(weights) if weights else None,
            (yield from fingerprint(training)),
            validation,
            shuffle=settings.data.shuffle if is_arrays else reordered,
            call=Call(settings.epochs, setups.setup.rate, rows, steps, self._context.team.size),
            settings=self._reported,
            first_weights=self._first_weights(),
            samples=self._trail.samples,
        )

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
            found += yield from self._other_batches(stream, stored, record.seed)
        return found

    def continuing(self, stored: Identity, ours: Identity) -> Identity:
        """The identity with which a resumed fit goes on. It keeps what held at the fit's start."""
        self._trail.samples.update(stored.samples)
        calls, last = list(stored.earlier_calls), self._last
        if last and last.identity.call and last.identity.call not in (*calls, ours.call):
            calls.append(last.identity.call)
        weights = stored.first_weights or ours.first_weights
        return replace(ours, earlier_calls=calls, first_weights=weights)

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
        vars(program.model)[_LAST_CALL] = _LastCall(self._folder, ours, settings, weights)

    def _first_weights(self) -> FirstWeights:
        program, checksums = self._program, {}
        for label, weight, initializer in first_weights.judged_weights(program):
            value = first_weights.value_of(weight, program)
            if first_weights.was_set(value, initializer, program):
                checksums[label] = first_weights.checksum(value)
        return FirstWeights(checksums, first_weights.earlier_training(program))

    def _other_first_weights(
        self, stored: FirstWeights, ours: FirstWeights, record: Record
    ) -> list[str]:
        program = self._program
        on_cpu = self._context.engine.activity.devices[0].startswith("CPU")
        is_repeatable = on_cpu and keras_private.has_random_seed(program.dialect.keras)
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

    def _other_batches(self, stream: Stream, stored: Identity, seed: int) -> Routine[list[str]]:
        source, samples = stream.source, stored.samples.get(stream.name)
        if samples is None or not isinstance(source, RIndexed):
            is_other = isinstance(source, RIndexed) == (samples is None)
            is_other &= stream is self._streams[0]
            return ["Only one of the two has a batch_source() for training."] * is_other
        subject = f"The {stream.name} batch_source()"
        if samples.n != source.length:
            return [f"{subject} had {samples.n} batches, and now has {source.length}."]
        if self._last and self._has_user_callbacks:
            return []  # They may have changed what it yields.
        for index, epoch, checksum in samples.batches:
            now = yield from self._checksum(source, index, epoch, seed)
            is_other = now not in (None, checksum)
            # One that gives another batch each time cannot be compared.
            if is_other and now == (yield from self._checksum(source, index, epoch, seed)):
                return [f"{subject} gives another batch {index + 1} in epoch {epoch + 1}."]
        return []

    def _checksum(self, source: RIndexed, index: int, epoch: int, seed: int) -> Routine[str | None]:
        self._context.notices.post(OpenSources())
        return (yield from checksum_if_any((yield from source.sample(index, epoch, seed))))
