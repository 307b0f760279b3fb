"""A source of batches, and the stream that counts, weights and names what it yields."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from kerasfleet.batches.batch import Batch
from kerasfleet.checkpoint.record import Cursor, Position, Stage
from kerasfleet.r_protocol.errors import BatchError, FleetError, GeneratorError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.reader import Drawn, Reader
from kerasfleet.wire.protocol import TensorType

T = TypeVar("T")

MarksOf = Callable[[str], Sequence[str] | None]
"""Gives the marks of an R function, by its id: digests of its code and of its variables."""

_TOKENS: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def token_of(value: object) -> list[str]:
    """A mark that only this very Python object has."""
    try:
        return [_TOKENS.setdefault(value, uuid.uuid4().hex)]
    except TypeError:  # Not every object can be referred to weakly.
        return []


class Source:
    length: int | None = None  # batches in one pass, if known
    restarts = True  # whether the source starts over after its end
    rewinds = False  # whether the source can yield any batch again
    divisible = False  # whether workers that have the same source can each take their part
    is_indexed = False  # whether drawing a batch does not use it up
    is_plain_data = False  # whether drawing a batch runs none of the user's code
    may_see_model = True  # whether the code that makes its batches could look at the model
    rank, workers = 0, 1  # this worker's place, if the workers take turns at the batches
    resumed: Position | None = None
    seed = 0
    first_epoch = 0
    stride: int | None = None  # batches per epoch, if an epoch goes on from where the last ended

    def describe(self) -> str:
        """What must be the same on every worker of a cluster."""
        return "one that starts over" if self.restarts else "a generator"

    def marks(self, marks_of: MarksOf) -> list[str]:
        """What shows, without a draw, that a later call has the same source. There may be nothing.

        Any but the first mark holds only for a later call on the same model, since it leaves out
        how far the source has got.
        """
        return []

    @property
    def fixed_rows(self) -> int | None:
        """The rows of every batch, if Keras would know them before it drew one."""
        return None

    def start_at(self, seed: int, first_epoch: int, resumed: Position | None) -> None:
        """For a fit: its `seed`, its `initial_epoch`, and where its training is to go on."""
        self.seed, self.first_epoch, self.resumed = seed, first_epoch, resumed

    def divide(self, rank: int, workers: int) -> None:
        self.rank, self.workers = rank, workers

    def taken(self, epoch: int, step: int) -> int:
        """The batches of all workers before a step. An earlier run may have had other workers."""
        start = self.resumed if self.resumed and self.resumed.epoch == epoch else Position(epoch)
        return start.batches + (step - start.step) * self.workers

    def position(self, epoch: int, step: int, stage: Stage) -> Position:
        following = (epoch + 1, 0) if stage is Stage.VALIDATING else (epoch, step)
        return Position(epoch, step, stage, self.taken(epoch, step), self.cursor(*following))

    def cursor(self, epoch: int, step: int) -> Cursor | None:
        """Where the data stands before a step, if the source can go back there."""
        return None

    def steps_in(self, epoch: int) -> int | None:
        """The steps of an epoch that an earlier run began, perhaps with other batches."""
        return None

    def begin(self, epoch: int) -> Routine[None]:
        yield from ()

    def draw(self, epoch: int, step: int, number: int, most: int = 1) -> Routine[Drawn | None]:
        """The batch for a step of an epoch, or None at the end. `number` is for messages.

        The batches of `most` steps are wanted, so the source may read ahead or return a bundle.
        """
        raise NotImplementedError

    def share_of(self, processed: Batch) -> Batch | None:
        """This worker's rows of what the model's `preprocess_samples` has made."""
        return processed

    @property
    def waiting(self) -> int:
        """The batches that the user's code has made, and no draw has returned yet."""
        return 0

    def end(self) -> Routine[None]:
        yield from ()

    def close(self) -> None:
        pass


class Stream:
    """If it is `capped`, `steps` is only an upper limit, and the source may end before that."""

    def __init__(
        self,
        reader: Reader,
        source: Source,
        steps: int | None,
        class_weight: Mapping[int, float] | None,
        capped: bool = False,
    ) -> None:
        self.name = reader.name
        self.reader = reader
        self.source = source
        self.drawn = 0
        self.latest: Drawn | None = None  # what `draw` last took from the source
        self.steps_given = steps is not None
        self.capped = capped
        self._steps = steps
        self._steps_this_epoch: int | None = None
        self._in_mid_pass = False
        self._class_weight = class_weight
        self._has_begun = False  # whether the source is in a pass
        self._ahead: list[Drawn | None] = []  # drawn early, and kept for `draw`
        self._peeked: Batch | None = None  # the first batch of `_ahead`, as `draw` will return it

    @property
    def steps(self) -> int | None:
        length = self.source.length
        usual = self._steps or (length and -(-length // self.source.workers))
        return self._steps_this_epoch or usual

    @contextlib.contextmanager
    def in_epoch(self, epoch: int) -> Iterator[None]:
        """Meanwhile, `steps` is that epoch's."""
        self._steps_this_epoch = self.source.steps_in(epoch)
        try:
            yield
        finally:
            self._steps_this_epoch = None

    def begin(self, epoch: int) -> Routine[None]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._naming_errors(self.source.begin(epoch))

    def peek(self, epoch: int, step: int) -> Routine[Batch | None]:
        """The first batch, before its pass has begun. The pass will still get it."""
        yield from self.begin(epoch)
        if not self.source.is_indexed:
            if self._peeked is None:
                self._peeked = yield from self.finished(
                    (yield from self.look_ahead(epoch, step, 0))
                )
            return self._peeked
        batch = yield from self.draw(epoch, step)
        self.drawn, self._in_mid_pass, self._has_begun = 0, False, False
        return batch

    def look_ahead(self, epoch: int, step: int, distance: int) -> Routine[Drawn | None]:
        """What comes so far after the next batch, which is for `step`. `draw` will still get it."""
        while len(self._ahead) <= distance and all(self._ahead):
            drawn = yield from self._from_source(epoch, step + len(self._ahead), 1)
            if isinstance(drawn, Batch):  # The source may fill the same arrays again.
                drawn = replace(drawn, arrays=tuple(map(np.copy, drawn.arrays)))
            self._ahead.append(drawn)
        return self._ahead[min(distance, len(self._ahead) - 1)]

    def rehearse_preprocessing(self, epoch: int) -> Routine[None]:
        """Has a model's `preprocess_samples` make the layers that it makes at its first call."""
        if self.reader.randomness is None:
            return
        yield from self.begin(epoch)
        drawn = yield from self.look_ahead(epoch, 0, 0)
        with self.reader.randomness.keeping_shared():
            yield from self.finished(drawn)
        if self.source.is_indexed:
            self.forget_ahead()
            self.drawn, self._in_mid_pass = 0, False

    @property
    def has_looked_ahead(self) -> bool:
        return bool(self._ahead)

    def forget_ahead(self) -> None:
        """Drops what was drawn early, and the pass that it began."""
        self._ahead.clear()
        self._peeked, self._has_begun = None, False

    def end(self) -> Routine[None]:
        self._has_begun = False
        yield from self._naming_errors(self.source.end())

    def close(self) -> None:
        self.drawn += self.source.waiting
        self.latest = None  # R's memory is freed here, on R's thread.
        self.forget_ahead()
        self.source.close()

    def draw(self, epoch: int, step: int, most: int = 1) -> Routine[Batch | None]:
        """The next batch, ready for the feed. `most` is as in `Source.draw`."""
        peeked = self._peeked
        self.latest = yield from self.take(epoch, step, most)
        return peeked or (yield from self.finished(self.latest))

    def take(self, epoch: int, step: int, most: int = 1) -> Routine[Drawn | None]:
        """Returns what the source yields next, before any preprocessing or weighting."""
        self._peeked = None
        return (
            self._ahead.pop(0) if self._ahead else (yield from self._from_source(epoch, step, most))
        )

    def finished(self, drawn: Drawn | None) -> Routine[Batch | None]:
        """Preprocesses and weights what was last taken."""
        try:
            if drawn is None or isinstance(drawn, Batch):
                batch = drawn
            else:
                batch = self.source.share_of((yield from self.reader.processed(drawn, self.drawn)))
            if batch is None or self._class_weight is None:
                return batch
            return _weighted_by_class(batch, self._class_weight)
        except BatchError as error:
            raise self.about_latest(error, drawn.count if drawn else 1) from None

    def about_latest(self, error: BatchError, count: int = 1) -> BatchError:
        """Names the first of the last `count` batches as the error's cause."""
        number = self.drawn - count + 1
        message = f"Batch {number} of the {self.name} data cannot be used. {error.message}"
        return BatchError(message, *error.hints)

    def _from_source(self, epoch: int, step: int, most: int) -> Routine[Drawn | None]:
        # A source may share its random stream with the preprocessing, so the two must take turns.
        most = 1 if self.reader.preprocesses else most
        try:
            drawn = yield from self._naming_errors(
                self.source.draw(epoch, step, self.drawn + 1, most)
            )
            if drawn is None and self.capped and self._in_mid_pass and not step:
                # The cap ended the last epoch just before the source would have.
                drawn = yield from self._naming_errors(
                    self.source.draw(epoch, step, self.drawn + 1)
                )
        except BatchError as error:
            self.drawn += 1
            raise self.about_latest(error) from None
        self._in_mid_pass = drawn is not None
        self.drawn += drawn.count if drawn else 0
        return drawn

    def _naming_errors(self, routine: Routine[T]) -> Routine[T]:
        try:
            return (yield from routine)
        except FleetError:
            raise
        except Exception as error:
            message = f"The {self.name} data failed at batch {self.drawn + 1}."
            raise GeneratorError(message) from error


def _weighted_by_class(batch: Batch, class_weight: Mapping[int, float]) -> Batch:
    if isinstance(batch.structure, list) and isinstance(batch.structure[-1], dict):
        batch = batch.adapted()  # `y` may be a data frame.
    parts = batch.structure
    if not isinstance(parts, list) or len(parts) != 2 or not isinstance(parts[1], int):
        raise BatchError("`class_weight` needs a single array `y`, and no `sample_weight`.")
    y = np.asarray(batch.arrays[parts[1]])
    if y.ndim > 1:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(-1)
    labels = np.round(y)
    weights = np.ones(labels.shape, "float32")
    for label, weight in class_weight.items():
        weights[labels == label] = weight
    return replace(
        batch,
        structure=[*parts, len(batch.arrays)],
        arrays=(*batch.arrays, weights),
        types=(*batch.types, TensorType("float32", (None,) * weights.ndim)),
        fallback=(*batch.fallback, "float32"),
    )
