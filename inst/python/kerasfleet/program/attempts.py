"""Finds a form of a batch in which the model can be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.program.backend import Backend, Draft, Tracer
from kerasfleet.program.building import EarlyOptimizer, tentatively
from kerasfleet.program.dialects import Keras3
from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.wire.protocol import Kind, TensorType


class Attempts:
    """An *attempt* is a trace, or else the error that the model's code has raised."""

    def __init__(self, model: Any, dialect: Keras3, backend: Backend, tracer: Tracer) -> None:
        self.tracer = tracer
        self._model = model
        self._dialect = dialect
        self._exact_shapes = backend.exact_shapes
        self._early_optimizer: EarlyOptimizer | None = None

    def build(self, kind: Kind, batch: Batch | None) -> None:
        """See `Tracer.build`. An error is left for the first trace, which can tell its cause."""
        self._early_optimizer = EarlyOptimizer(self._model, self._dialect)
        if batch is None:
            self.tracer.build(kind, None)
            return
        for form in (batch, batch.adapted()):
            shown = self.tracer.signature_for(kind, form, None)
            for signature in (shown, *shown.recast(form, self._dialect.keras.backend.floatx())):
                with contextlib.suppress(Exception), tentatively(self._model, self._dialect):
                    self.tracer.build(kind, signature)
                    return

    def of_signature(
        self, kind: Kind, signature: Signature, is_tentative: bool = False
    ) -> Draft | Exception:
        if self._early_optimizer is not None:
            self._early_optimizer.unbuild_if_outdated()
        scope = tentatively(self._model, self._dialect)
        try:
            with scope if is_tentative else contextlib.nullcontext():
                return self.tracer.trace(kind, signature)
        except FleetError:
            raise
        except Exception as error:
            return error

    def of_batch(
        self, kind: Kind, batch: Batch, shown: Signature, earlier: Sequence[Signature]
    ) -> Draft | Exception:
        """Tries the signature that fit() would have `shown`, and then others.

        `earlier` are the signatures of the steps of this kind so far.
        """
        floatx = self._dialect.keras.backend.floatx()
        # Code that was written for floatx may reject R's integers or NumPy's doubles.
        attempt = self._first_of(kind, batch, [shown, *shown.recast(batch, floatx)])
        if self._exact_shapes:
            return attempt
        exact = Signature(batch.structure, tuple(map(TensorType, shown.dtypes, batch.shapes)))
        if isinstance(attempt, Exception):
            # The model's code may need to know the length of an axis, or the number of rows.
            others = [exact.with_rows(shown.rows), shown.with_rows(batch.rows), exact]
            others = [s for i, s in enumerate(others) if s not in (shown, *others[:i])]
            retry = self._first_of(kind, batch, others) if others else attempt
            return attempt if isinstance(retry, Exception) else retry
        if any(signature.resembles(batch) for signature in earlier):
            return self._for_both_sizes(kind, batch, shown, earlier) or attempt
        if attempt.saw_open_length:  # fit() shows a length for as long as it has not varied.
            retry = self._first_of(kind, batch, [exact.with_rows(shown.rows)])
            return attempt if isinstance(retry, Exception) else retry
        return attempt

    def _first_of(self, kind: Kind, batch: Batch, options: list[Signature]) -> Draft | Exception:
        """The first trace that succeeds, or else the first error."""
        has_frames = bool(batch.adaptation and batch.adaptation.frames)
        errors = []
        for signature in options:
            attempt = self.of_signature(kind, signature, is_tentative=has_frames)
            if not isinstance(attempt, Exception):
                return attempt
            errors.append(attempt)
        return errors[0]

    def _for_both_sizes(
        self, kind: Kind, batch: Batch, shown: Signature, earlier: Sequence[Signature]
    ) -> Draft | None:
        """If an earlier step took another size on some axis, one step may serve for any size."""
        for signature in reversed(earlier):
            if signature.resembles(batch):
                wider = signature.widened(batch).with_rows(shown.rows)
                if wider == shown:  # This signature has just been traced.
                    return None
                attempt = self.of_signature(kind, wider)
                return None if isinstance(attempt, Exception) else attempt
        return None
