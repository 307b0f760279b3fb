"""A model as the steps that have been traced from it, and their state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.batches.batch import Batch, Layout, Signature
from kerasfleet.program.attempts import Attempts
from kerasfleet.program.backend import Backend, Draft, Target, Traced, Tracer, UnsplittableError
from kerasfleet.program.blame import blame
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.kept import Kept
from kerasfleet.program.layout import layout_of
from kerasfleet.program.logs import as_numbers
from kerasfleet.program.state import State, updates_so_far
from kerasfleet.r_protocol.errors import FleetError, ModelError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.wire.protocol import Kind, Predictions, Reading

ONLY_METRICS = -1
"""Stands for a step that ran on the other backend, whose outputs are of no use here."""

_LAST_DIGITS = (
    "The seed fixes the batches and the noise, but on a GPU two runs may differ in their last "
    "digits, since deterministic operations could slow this model down a great deal. "
    'To have them all the same, give `fleet_control(remedies = "deterministic")`.'
)


class Program:
    def __init__(
        self,
        model: Any,
        backend: Backend,
        target: Target,
        seed: int | None,
        notices: Notices,
        exports: Kept[Any] | None = None,
    ) -> None:
        """`exports` are those of the fleet's earlier runs."""
        self.model = model
        self.backend = backend
        self.dialect = dialect_of(model)
        self.state = State(model, self.dialect, backend.variables)
        self.steps: list[Traced] = []
        self.first_shapes: Sequence[tuple[int, ...]] = ()  # of the batch of the first trace
        self._target = target
        self._notices = notices
        self._exports = exports or Kept()
        self._attempts = Attempts(model, self.dialect, backend, self._new_tracer())
        # For each signature of a batch that has an adaptation: whether the model rejected it.
        self._verdicts: list[tuple[Kind, Signature, bool]] = []
        self._seed = seed
        self._seeded: dict[int, Any] = {}  # seed generators, by id()

    def for_member(self, model: Any, backend: Backend, seed: int) -> Program:
        """The program of another model of the same run, whose steps are to go into packs."""
        target = replace(self._target, several_replicas=False, for_packs=True, seeded=True)
        return Program(model, backend, target, seed, self._notices, self._exports)

    def layout(self, kind: Kind) -> Layout:
        return layout_of(self.model, self.dialect, kind, self.backend.narrows)

    def find(self, kind: Kind, batch: Batch) -> Traced | None:
        """Like fit(), JAX traces again for a batch of another type, and TensorFlow casts it."""
        widens = not self.backend.exact_shapes
        steps = (traced for traced in self.steps if traced.step.kind is kind)
        return next((traced for traced in steps if traced.signature.accepts(batch, widens)), None)

    def build(self, kind: Kind, batch: Batch | None) -> None:
        """Builds the model for a batch without tracing it; with None, its optimizer alone."""
        self._attempts.build(kind, batch)

    def as_taken(self, kind: Kind, batch: Batch) -> Batch:
        """The batch, adapted if the model has rejected its like as fit() would show them."""
        return batch.adapted() if batch.adaptation and self._is_rejected(kind, batch) else batch

    def try_out(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> None:
        """Lets `as_taken` decide on a batch before any step is made for it."""
        if batch.adaptation and self._is_rejected(kind, batch) is None:
            self._attempt(kind, batch, fixed_rows)

    def trace_for(self, kind: Kind, batch: Batch, fixed_rows: int | None = None) -> Traced:
        """Traces a step for a batch that no step takes yet. It takes the batch `as_taken`.

        `fixed_rows` is as in `Source`.
        """
        attempt = self._attempt(kind, batch, fixed_rows)
        if not isinstance(attempt, Exception):
            return self._add(attempt, batch)
        if batch.adaptation is not None:
            batch = batch.adapted()
            if traced := self.find(kind, batch):  # A resumed fit has such a step already.
                return traced
            if not isinstance(retry := self._attempt(kind, batch, fixed_rows), Exception):
                return self._add(retry, batch)
        raise self._blame(kind, batch) from attempt

    def trace_signature(self, kind: Kind, signature: Signature) -> Traced:
        attempt = self._attempts.of_signature(kind, signature)
        if isinstance(attempt, Exception):
            raise ModelError(f"The model's {kind.value} step could not be traced.") from attempt
        return self._add(attempt)

    def forget_steps(self) -> list[tuple[Kind, Signature]]:
        """Starts afresh from the model as it now is. Returns what the steps were traced for."""
        signatures = [(traced.step.kind, traced.signature) for traced in self.steps]
        self.steps.clear()
        self.state.clear()
        self._attempts.tracer = self._new_tracer()
        return signatures

    def aim_at_one_replica(self) -> None:
        """Holds from the next `forget_steps` on."""
        self._target = replace(self._target, several_replicas=False)

    def logs(self, reading: Reading, at_end: bool = False) -> dict[str, Any]:
        """A step's logs, from the metrics' state in the session and the step's outputs."""
        if reading.step is None:
            return {}
        if reading.step == ONLY_METRICS:
            return self.dialect.order_logs(as_numbers(self.model.get_metrics_result()))
        sources = self.steps[reading.step].logs
        # Like Keras, prefer the metrics of the whole pass to a last batch's values.
        if at_end and any(isinstance(source, int) for source in sources.by_name.values()):
            metrics = self.model.get_metrics_result()
            if metrics.keys() == sources.returned:
                return self.dialect.order_logs(as_numbers(metrics))
        logs = as_numbers(sources.values(reading.outputs))
        was_nested = sources.returned != logs.keys()  # Keras sorts before it flattens.
        return logs if was_nested else self.dialect.order_logs(logs)

    def epoch_logs(self, training: dict[str, Any], validation: dict[str, Any]) -> dict[str, Any]:
        order = self.dialect.order_logs
        prefixed = order({f"val_{name}": value for name, value in validation.items()})
        was_nested = list(training) != list(order(training))
        return training | prefixed if was_nested else order(training | prefixed)

    def predictions(self, results: Sequence[Predictions]) -> Any:
        """The predictions of several runs, joined, and nested as the model returns them."""
        outputs = zip(*results, strict=True)
        return self.steps[0].pack_predictions([_join(list(chain(*runs))) for runs in outputs])

    def sums_its_loss(self) -> bool:
        """Whether a step has been traced, and sums the loss of an epoch in a variable."""
        return bool(self.steps) and hasattr(self.steps[0].loss_tracker, "total")

    def _new_tracer(self) -> Tracer:
        return self.backend.tracer(self.state, self._target, self._notices, self._exports)

    def _attempt(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Draft | Exception:
        shown = self._attempts.tracer.signature_for(kind, batch, fixed_rows)
        earlier = [traced.signature for traced in self.steps if traced.step.kind is kind]
        attempt = self._attempts.of_batch(kind, batch, shown, earlier)
        if batch.adaptation is not None:
            self._verdicts.append((kind, shown, isinstance(attempt, Exception)))
        return attempt

    def _is_rejected(self, kind: Kind, batch: Batch) -> bool | None:
        """None if no such batch has been tried yet."""
        alike = (no for its, shown, no in self._verdicts if its is kind and shown.accepts(batch))
        return next(alike, None)

    def _blame(self, kind: Kind, batch: Batch) -> FleetError:
        def traces(signature: Signature) -> bool:
            try:
                return not isinstance(self._attempts.of_signature(kind, signature), Exception)
            except UnsplittableError:
                return True

        earlier = [traced.signature for traced in self.steps]
        return blame(self.model, self.layout(kind), kind, batch, earlier, traces)

    def _add(self, draft: Draft, batch: Batch | None = None) -> Traced:
        if batch is not None and not self.steps:
            self.first_shapes = batch.shapes
        for key, variable in self.state.declared_variables().items():
            self.state.add(variable, key)
        self.steps.append(draft.export(len(self.steps)))
        target, step = self._target, self.steps[-1].step
        if target.seeded and target.gpu and step.kind is Kind.TRAIN and not target.deterministic:
            self._notices.inform_in_session("digits", _LAST_DIGITS)
        for generator in self.steps[-1].seed_generators:
            self._apply_seed(generator)
        return self.steps[-1]

    def _apply_seed(self, generator: Any) -> None:
        """Seeds a generator once in a run, unless it was given a seed of its own."""
        if id(generator) in self._seeded:
            return
        self._seeded[id(generator)] = generator
        if self._seed is not None and generator.get_config()["seed"] is None:
            first = np.random.default_rng([self._seed, len(self._seeded)]).integers(10**9)
            # The counter starts at the steps so far, so that a second fit draws new masks.
            generator.state.assign([first, updates_so_far(self.model)])


def _join(pieces: list[Array]) -> Any:
    """One array, or a list of rows where their shapes differ from batch to batch."""
    if len({piece.shape[1:] for piece in pieces}) > 1:
        return [row for piece in pieces for row in piece]
    return np.concatenate(pieces)
