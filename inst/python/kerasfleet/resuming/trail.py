"""What a fit has taken from its sources, which a resumed fit needs in order to go on there."""

from __future__ import annotations

from dataclasses import replace

from kerasfleet.checkpoint.identity import Samples
from kerasfleet.checkpoint.record import Passage, Position, Stage
from kerasfleet.cluster.data import Gather
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming.surroundings import Surroundings
from kerasfleet.sources.fingerprint import checksum_if_any
from kerasfleet.sources.indexed import RIndexed
from kerasfleet.sources.randomness import Randomness, States
from kerasfleet.sources.stream import Stream

_FIRST_BATCHES = 2  # A pass is recognised by this many batches.


class Trail:
    """Each pass calls `begin`, `note_draw` for each step, and `end`."""

    def __init__(self, randomness: Randomness, surroundings: Surroundings, gather: Gather) -> None:
        self.surroundings = surroundings
        self.passages: list[Passage] = []
        self.samples: dict[str, Samples] = {}
        self.sampled: set[str] = set()  # the names of the data whose draws add to `samples`
        self.randomness = randomness
        self._gather = gather
        # The preprocessing runs ahead of the trainer, so its state is kept for each step.
        self._states: dict[int, States] = {}

    def begin(self, stream: Stream, epoch: int, step: int) -> None:
        self._states = {step: self.randomness.read()}
        last = self.passages[-1] if self.passages else None
        goes_on = step and last and (last.data, last.epoch) == (stream.name, epoch)
        if not (stream.source.rewinds or goes_on):
            is_early = not self.passages and stream.has_looked_ahead
            self.surroundings.begin_pass(len(self.passages), is_early)
            self.passages.append(Passage(stream.name, epoch))

    def needs_single_batch(self, stream: Stream, step: int) -> bool:
        return not stream.source.rewinds and step == len(self.passages[-1].first) < _FIRST_BATCHES

    def note_draw(self, stream: Stream, epoch: int, step: int, has_drawn: bool) -> Routine[None]:
        """A worker whose data has ended draws no more."""
        drawn = stream.latest if has_drawn else None
        if stream.reader.preprocesses:
            self._states[step + 1] = self.randomness.read()
        if self.needs_single_batch(stream, step):
            checksums = yield from self._gather((yield from checksum_if_any(drawn)))
            first = (*self.passages[-1].first, tuple(checksums))
            self.passages[-1] = replace(self.passages[-1], first=first)
        if stream.name in self.sampled and isinstance(source := stream.source, RIndexed):
            place, batches = source.locate(epoch, step), self.samples[stream.name].batches
            is_last = place.offset + source.workers >= source.length
            if (is_last or not batches) and (checksum := (yield from checksum_if_any(drawn))):
                batches.append((place.offset, place.epoch, checksum))
                self.sampled -= {stream.name} if is_last else set()

    def end(self, stream: Stream, steps: int, ran_out: bool, in_lock_step: bool) -> None:
        if not stream.source.rewinds:
            self.surroundings.end_pass(in_lock_step)
            self.passages[-1] = replace(self.passages[-1], steps=steps, ran_out=ran_out)

    def at(self, position: Position) -> tuple[list[Passage], States]:
        """The passages and the random states, for a snapshot at `position`."""
        if position.stage is not Stage.TRAINING:
            return list(self.passages), self.randomness.read()
        step, passages = position.step, list(self.passages)
        self._states = {its: states for its, states in self._states.items() if its >= step}
        if passages and (passages[-1].data, passages[-1].epoch) == ("training", position.epoch):
            first = passages[-1].first[:step]
            passages[-1] = replace(passages[-1], steps=step, ran_out=False, first=first)
        return passages, self._states.get(step, {})
