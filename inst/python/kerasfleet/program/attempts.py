"""Finds a form of a batch in which the model can be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.errors import FleetError
from kerasfleet.program.backend import Backend, Draft, Tracer
from kerasfleet.program.building import EarlyOptimizer, tentatively
from kerasfleet.program.dialects import Keras3
from kerasfleet.protocol import Kind, TensorType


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

    def of_signature(self, kind: Kind, signature: Signature) -> Draft | Exception:
        return self._attempt(kind, signature, contextlib.nullcontext())

    def of_batch(
        self, kind: Kind, batch: Batch, shown: Signature, earlier: Sequence[Signature]
    ) -> Draft | Exception:
        """Tries the signature that fit() would have `shown`, and then others.

        `earlier` are the signatures of the steps of this kind so far.
        """
        first = attempt = self._of_form(kind, batch, shown)
        # Code that was written for floatx may reject R's integers or NumPy's doubles.
        for recast in shown.recast(batch, self._dialect.keras.backend.floatx()):
            if isinstance(attempt, Exception):
                attempt = self._of_form(kind, batch, recast)
        if self._exact_shapes:
            return first if isinstance(attempt, Exception) else attempt
        if not isinstance(attempt, Exception):
            return self._for_both_sizes(kind, batch, shown.rows, earlier) or attempt
        # The model's code may need to know the length of other axes, or the number of rows.
        types = tuple(map(TensorType, shown.dtypes, batch.shapes))
        exact = Signature(batch.structure, types)
        others = [exact.with_rows(shown.rows), shown.with_rows(batch.rows), exact]
        for i, signature in enumerate(others):
            if isinstance(attempt, Exception) and signature not in (shown, *others[:i]):
                attempt = self._of_form(kind, batch, signature)
        return first if isinstance(attempt, Exception) else attempt

    def _for_both_sizes(
        self, kind: Kind, batch: Batch, rows: int | None, earlier: Sequence[Signature]
    ) -> Draft | None:
        """If an earlier step took another size on some axis, one step may serve for any size."""
        for signature in reversed(earlier):
            if signature.resembles(batch):
                wider = signature.widened(batch).with_rows(rows)
                if wider == signature.with_rows(rows):
                    return None
                attempt = self.of_signature(kind, wider)
                return None if isinstance(attempt, Exception) else attempt
        return None

    def _of_form(self, kind: Kind, batch: Batch, signature: Signature) -> Draft | Exception:
        if batch.adaptation is None or not batch.adaptation.frames:
            return self.of_signature(kind, signature)
        return self._attempt(kind, signature, tentatively(self._model, self._dialect))

    def _attempt(
        self, kind: Kind, signature: Signature, scope: AbstractContextManager[object]
    ) -> Draft | Exception:
        if self._early_optimizer is not None:
            self._early_optimizer.unbuild_if_outdated()
        try:
            with scope:
                return self.tracer.trace(kind, signature)
        except FleetError:
            raise
        except Exception as error:
            return error
