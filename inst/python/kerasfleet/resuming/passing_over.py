"""Brings a source that has started again from its beginning to where a resumed fit goes on.

A source is known to have done so by its first batches. Its passes are then made again, without the
trainer. A source that yields anything else goes on by itself, and loses no batch to the comparison.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Sequence

from kerasfleet.checkpoint.record import Passage, Record, Stage
from kerasfleet.engine.context import RunContext
from kerasfleet.r_protocol.errors import BatchError, GeneratorError
from kerasfleet.r_protocol.requests import ShowProgress
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.resuming.surroundings import Surroundings
from kerasfleet.sources.fingerprint import checksum_if_any
from kerasfleet.sources.randomness import SEEDS
from kerasfleet.sources.stream import Stream

_PROGRESS_SECONDS = 0.2


class PassingOver:
    """With `prepares_validation`, a callback may set that source back before each pass."""

    def __init__(
        self,
        record: Record,
        streams: Sequence[Stream],
        context: RunContext,
        surroundings: Surroundings,
        prepares_validation: bool,
    ) -> None:
        self.has_gone_back = False  # whether the surroundings have left the checkpoint's moment
        self.has_passed_over = False  # whether the training data is known to have started again
        self._surroundings = surroundings
        self._numbers = {id(passage): number for number, passage in enumerate(record.passages)}
        self._driver, self._team, self._notices = context.driver, context.team, context.notices
        self._streams = {stream.name: stream for stream in streams if not stream.source.rewinds}
        self._training = streams[0]
        self._prepares_validation = prepares_validation
        self._position = record.position
        self._earlier = [each for each in record.passages if each.data in self._streams]
        self._current: Passage | None = None
        last = self._earlier[-1] if self._earlier else None
        if last and last.data == self._training.name and record.position.stage is not Stage.START:
            self._current = self._earlier.pop()
        # A generator may draw from the same random stream as the preprocessing.
        self._shares_noise = bool(record.randomness.keys() - {SEEDS})
        # So may callbacks. The second batch of a pass can then depend on what came after the first.
        is_interleaved = record.surrounded.lock_step and record.surrounded.states
        self._compared = 1 if self._shares_noise or is_interleaved else None
        self._has_matched = False
        self._done = self._total = 0
        self._shown_at = 0.0 if context.settings.verbose == 1 else math.inf

    def earlier_passes(self) -> Routine[bool]:
        """Call once the epoch has begun. Returns whether the training data was passed over.

        Validation passes are then made in their old order, since two sources may share a state.
        """
        own = [each for each in self._earlier if each.data == self._training.name]
        if not own or not (yield from self._matches(self._training, own[0])):
            return False
        passages, self._earlier, self._has_matched = self._earlier, [], True
        if _repeats(self._training, [*own, *filter(None, [self._current])]):
            self._earlier = passages
            if self._training.source.is_indexed:
                self._training.forget_ahead()
            return False
        self._announce([*passages, *filter(None, [self._current])])
        yield from self._repeat(passages, self._shares_noise)
        return True

    def current_pass(self) -> Routine[bool]:
        """Passes over the steps that the resumed epoch has trained. Returns whether it did."""
        stream, current = self._training, self._current
        if stream.source.rewinds:
            return False
        if current and (yield from self._matches(stream, current)):
            if not self._total:
                self._announce([current])
            yield from self._pass_over(stream, current, self._shares_noise)
            if self._position.stage is Stage.VALIDATING:
                yield from stream.end()
            return True
        if not self._has_matched and not stream.source.is_indexed:
            self._notices.inform_for_all(
                "resume",
                "The training data cannot be rewound, and has not started again from its "
                "beginning. So the fit goes on with what it yields next.",
            )
        return False

    def validation_passes(self) -> Routine[None]:
        """Call before a validation. It does what `earlier_passes` has left."""
        training = {self._training.name}
        passages = self._earlier if {each.data for each in self._earlier} - training else []
        self._earlier, self.has_gone_back = [], False
        present = self._surroundings.read() if passages else {}
        yield from self._repeat(passages, preprocesses=False, without=training)
        if self.has_gone_back:
            self._surroundings.write(present)

    def _repeat(
        self, passages: Sequence[Passage], preprocesses: bool, without: Iterable[str] = ()
    ) -> Routine[None]:
        left_alone = set(without) | {
            name
            for name, stream in self._streams.items()
            if _repeats(stream, [each for each in passages if each.data == name])
            and stream is not self._training
        }
        begun = {self._training.name} if self._has_matched else set()
        for passage in passages:
            if passage.data in left_alone:  # The next pass may have begun as this one did.
                self.has_gone_back |= self._surroundings.go_back(self._numbers[id(passage)], False)
                continue
            stream = self._streams[passage.data]
            # Where a callback sets a source back, its later passes do not follow by themselves.
            on_trial = passage.data in begun or self._prepares_validation
            if (yield from self._matches(stream, passage, on_trial)):
                yield from self._pass_over(stream, passage, preprocesses)
                yield from stream.end()
                begun.add(passage.data)
            else:
                left_alone.add(passage.data)

    def _matches(self, stream: Stream, passage: Passage, on_trial: bool = False) -> Routine[bool]:
        """Whether the next batches are the first of `passage`. A trial leaves nothing behind."""
        ignored = (BatchError, GeneratorError) if on_trial else ()
        matches, workers = False, self._team.size
        if not stream.has_looked_ahead:
            number = self._numbers[id(passage)]
            self.has_gone_back |= self._surroundings.go_back(number, passage is self._current)
        with contextlib.suppress(*ignored):
            if passage.first and len(passage.first[0]) == workers:
                first = [each[self._team.rank] for each in passage.first[: self._compared]]
                matches = yield from begins_with(stream, passage.epoch, first)
        if not matches and (on_trial or stream.source.is_indexed):
            stream.forget_ahead()
        return matches

    def _pass_over(self, stream: Stream, passage: Passage, preprocesses: bool) -> Routine[None]:
        self.has_gone_back = True
        self.has_passed_over |= stream is self._training
        step, draws = 0, passage.steps + passage.ran_out
        while step < draws:
            drawn = yield from stream.take(passage.epoch, step, draws - step)
            if drawn is None:
                return
            if preprocesses:
                yield from stream.finished(drawn)
            step += drawn.count
            self._show_progress(drawn.count)
            yield from self._driver.listen(wait=False)

    def _announce(self, passages: Sequence[Passage]) -> None:
        self._total = sum(each.steps for each in passages)
        steps = sum(each.steps for each in passages if each.data == self._training.name)
        self._notices.inform_for_all(
            "resume",
            f"The training data has started again from its beginning. Passing over the "
            f"batches of {steps} steps, which have been trained.",
        )

    def _show_progress(self, count: int) -> None:
        self._done += count
        if self._done <= self._total and time.monotonic() > self._shown_at + _PROGRESS_SECONDS:
            self._shown_at, epoch = time.monotonic(), self._position.epoch + 1
            self._notices.show(ShowProgress("passing over", epoch, self._done, self._total, {}))


def begins_with(stream: Stream, epoch: int, checksums: Sequence[str | None]) -> Routine[bool]:
    """Whether the next batches have these checksums. A later draw will still get the batches."""
    yield from stream.begin(epoch)
    for distance, checksum in enumerate(checksums):
        drawn = yield from stream.look_ahead(epoch, 0, distance)
        if (yield from checksum_if_any(drawn)) != checksum:
            return False
    return True


def _repeats(stream: Stream, passages: Sequence[Passage]) -> bool:
    """Whether each pass opens the source anew, and all have begun alike. None is then needed."""
    source, beginnings = stream.source, {passage.first[:1] for passage in passages}
    return source.restarts and not source.stride and len(passages) > 1 and len(beginnings) == 1
