"""Turns what a source yielded into a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kerasfleet.batches.batch import Batch
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.leaves import is_nested, kind_of
from kerasfleet.batches.matching import Parts, split_parts
from kerasfleet.batches.names import Names
from kerasfleet.batches.origins import mark_python, mark_within_r
from kerasfleet.r_protocol.errors import BatchError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.sources.preprocessing import Preprocessing, Preprocessor


@dataclass(frozen=True)
class Unprocessed:
    """A batch as the model's `preprocess_samples` is to get it."""

    arguments: tuple[Any, ...]
    count = 1


Drawn = Batch | Unprocessed


class Reader:
    """`preprocess` is the model's `preprocess_samples`."""

    def __init__(
        self,
        name: str,
        conformer: Conformer,
        predicting: bool,
        preprocess: Preprocessing | None = None,
    ) -> None:
        self.name = name
        self.randomness = preprocess.randomness if preprocess else None
        self._conformer = conformer
        self._predicting = predicting
        self._custom_step = conformer.layout.custom_step
        self._preprocessor = (
            Preprocessor(preprocess, name, conformer.without_model()) if preprocess else None
        )

    @property
    def preprocesses(self) -> bool:
        return self._preprocessor is not None

    @property
    def names(self) -> Names:
        """The model's names of columns and levels, to which batches are now matched."""
        return self._conformer.naming.fitted

    def all_data(self, values: Sequence[Any]) -> Batch:
        """All the data, from R. Batches of its rows then go through `from_rows`."""
        parts = Parts(mark_within_r(values), bare=len(values) == 1)
        try:
            if self._preprocessor:
                return self._preprocessor.check(parts, all_data=True)
            return self._conformer.conform(parts, all_data=True)
        except BatchError as error:
            message = f"The {self.name} data cannot be used. {error.message}"
            raise BatchError(message, *error.hints) from None

    def from_rows(self, rows: Batch) -> Drawn:
        if self._preprocessor is None:
            return rows
        return Unprocessed(self._preprocessor.arguments(rows.made()))

    def from_r(self, raw: Any) -> Drawn:
        return self._from_parts(self._r_parts(mark_within_r(raw)))

    def _r_parts(self, raw: Any) -> Parts:
        is_array = not is_nested(raw) and kind_of(raw) != "list"
        # A model that preprocesses may make its targets from `x`, so it too takes `x` alone.
        if (is_array and (self._predicting or self.preprocesses)) or (
            self._predicting and self._conformer.names_inputs(raw)
        ):
            return Parts([raw], bare=True)
        return split_parts(raw, self._custom_step and not self.preprocesses)

    def from_python(self, raw: Any) -> Drawn:
        raw = mark_python(raw)
        if self.preprocesses and not isinstance(raw, list):
            return self._from_parts(Parts([raw], bare=True))
        return self._from_parts(self._python_parts(raw))

    def from_tensors(self, raw: Any) -> Drawn:
        """For a model that preprocesses, which gets the tensors just as they are."""
        return Unprocessed(raw if isinstance(raw, tuple) else (raw,))

    def processed(self, drawn: Drawn, number: int) -> Routine[Batch]:
        """The batch's `number` is for messages."""
        if isinstance(drawn, Batch):
            return drawn
        assert self._preprocessor is not None
        prepared = yield from self._preprocessor.apply(drawn.arguments, number)
        try:
            return self._conform(self._python_parts(mark_python(prepared)))
        except BatchError as error:
            hint = "This is the batch as the model's `preprocess_samples` returned it."
            raise BatchError(error.message, *error.hints, hint) from None

    def _python_parts(self, raw: Any) -> Parts:
        """As Keras reads it: anything but a tuple or list is `x` alone."""
        named_parts = (
            isinstance(raw, dict)
            and {"x", "y"} <= {name.lower() for name in raw}
            and not self._custom_step
            and not self._conformer.names_inputs(raw)
        )
        if isinstance(raw, list) or named_parts:
            return split_parts(raw, self._custom_step)
        return Parts([raw], bare=True)

    def _from_parts(self, parts: Parts) -> Drawn:
        if self._preprocessor is None:
            return self._conform(parts)
        return self.from_rows(self._preprocessor.check(parts))

    def _conform(self, parts: Parts) -> Batch:
        if self._predicting and not self._custom_step:
            parts = replace(parts, values=parts.values[:1], unused=())
        return self._conformer.conform(parts)
