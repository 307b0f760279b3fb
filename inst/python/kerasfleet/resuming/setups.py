"""How a script has set its model up, as opposed to what an earlier call's callbacks left.

A new session builds the model as it was at the start. A second call in the same session gets
the model as the first left it: perhaps unfrozen, compiled again and at a lower rate. So each
model remembers its last fit, and what has not changed since then counts as it was at the start.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kerasfleet.checkpoint.identity import Setup, Trainable
from kerasfleet.checkpoint.record import Rebuild
from kerasfleet.program import compiling
from kerasfleet.program.describing import Describer
from kerasfleet.program.dialects import Keras3


@dataclass(frozen=True)
class _Moment:
    """A model's compilation, trainable flags and learning rate at one time."""

    compilation: Any
    flags: list[bool]
    rate: str


@dataclass(frozen=True)
class _LastFit:
    setup: Setup
    began: _Moment
    ended: _Moment
    rebuilds: list[Rebuild]


_LAST_FIT = "kerasfleet_last_fit"  # the attribute of a model, set where Keras does not track it


class Setups:
    """`setup` is the script's, for the checkpoints of this call."""

    def __init__(self, model: Any, dialect: Keras3) -> None:
        self._model = model
        self._dialect = dialect
        self._began = self._now()
        self._last: _LastFit | None = None
        trainable = {id(weight) for weight in model.trainable_weights} if model.built else None
        self.setup = Setup(
            Describer().loss_of(model),
            type(dialect.optimizers_in(model.optimizer)[-1]).__name__,
            Trainable(
                None if trainable is None else [id(w) in trainable for w in model.weights],
                [i for i, layer in enumerate(model.layers) if not layer.trainable],
            ),
            self._began.rate,
        )

    def recall(self, stored: Setup) -> None:
        """Discounts what the model's last fit changed, if that was the fit with this setup."""
        last, now = vars(self._model).get(_LAST_FIT), self._began
        if last is None or replace(last.setup, rate=stored.rate) != stored:
            return
        self._last = last
        if now.compilation is last.ended.compilation:
            self.setup = replace(self.setup, loss=stored.loss, optimizer=stored.optimizer)
            self._began = replace(self._began, compilation=last.began.compilation)
            if now.rate == last.ended.rate:
                self.setup = replace(self.setup, rate=last.setup.rate)
        if now.flags == last.ended.flags:
            self.setup = replace(self.setup, trainable=stored.trainable)
            self._began = replace(self._began, flags=last.began.flags)

    def prepare_for(self, rebuilds: list[Rebuild]) -> bool:
        """Whether the model has just these rebuilds behind it. If not, any it has are undone."""
        last, now = self._last, self._now()
        if last is None:
            return False
        untouched = now.compilation is last.ended.compilation and now.flags == last.ended.flags
        if untouched and last.rebuilds == rebuilds:
            return True
        compiling.set_trainable_flags(self._model, self._dialect, self._began.flags)
        if now.compilation is not self._began.compilation:
            self._dialect.keras.Model.compile(self._model, **self._began.compilation.config)
        return False

    def remember(self, rebuilds: Sequence[Rebuild]) -> None:
        last = _LastFit(self.setup, self._began, self._now(), list(rebuilds))
        vars(self._model)[_LAST_FIT] = last

    def _now(self) -> _Moment:
        model, dialect = self._model, self._dialect
        rate = compiling.learning_rate(model, dialect)
        return _Moment(
            dialect.compilation(model),
            compiling.trainable_flags(model, dialect),
            f"{float(rate.numpy()):.7g}" if hasattr(rate, "numpy") else Describer().describe(rate),
        )
