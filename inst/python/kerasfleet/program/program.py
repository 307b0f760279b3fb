"""A model as the steps that have been traced from it, and their state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from kerasfleet.batches.batch import Batch, Layout, Signature
from kerasfleet.errors import FleetError, ModelError
from kerasfleet.notices import Notices
from kerasfleet.program.backend import Backend, Draft, Target, Traced
from kerasfleet.program.blame import FIXED_ROWS_HINT, blame
from kerasfleet.program.dialects import dialect_of
from kerasfleet.program.layout import layout_of
from kerasfleet.program.logs import as_numbers
from kerasfleet.program.state import State
from kerasfleet.protocol import Kind, Predictions, Reading
from kerasfleet.values import Array


def check_model(model: Any, kind: Kind) -> None:
    if kind is not Kind.PREDICT and not dialect_of(model).is_compiled(model):
        raise ModelError("The model is not compiled.", "Call compile() on it first.")
    if getattr(model, "run_eagerly", False):
        raise ModelError(
            "The model is compiled with `run_eagerly = TRUE`, but replicas run a traced graph.",
            "Compile it without that, or debug it with fit().",
        )


class Program:
    def __init__(
        self, model: Any, backend: Backend, target: Target, seed: int | None, notices: Notices
    ) -> None:
        self.model = model
        self.backend = backend
        self.dialect = dialect_of(model)
        self.state = State(model, self.dialect, backend.variables)
        self.steps: list[Traced] = []
        self._target = target
        self._notices = notices
        self._tracer = backend.tracer(self.state, target, notices)
        self._seed = seed
        self._seeded: dict[int, Any] = {}  # seed generators, by id()

    def layout(self, kind: Kind) -> Layout:
        return layout_of(self.model, self.dialect, kind)

    def find(self, kind: Kind, batch: Batch) -> Traced | None:
        return next(
            (t for t in self.steps if t.step.kind is kind and t.signature.accepts(batch)), None
        )

    def trace_for(self, kind: Kind, batch: Batch) -> Traced:
        """Traces a step for a batch that no step takes yet."""
        signature = self._tracer.signature_for(batch)
        attempt = self._try(kind, signature)
        # Code that was written for floatx may reject R's integers or NumPy's doubles.
        for recast in signature.recast(batch, self.dialect.keras.backend.floatx()):
            if isinstance(attempt, Exception):
                retry = self._try(kind, recast)
                attempt = attempt if isinstance(retry, Exception) else retry
        if isinstance(attempt, Exception):
            return self._add(self._with_fixed_rows(kind, batch, attempt))
        return self._add(self._for_both_sizes(kind, batch) or attempt)

    def trace_signature(self, kind: Kind, signature: Signature) -> Traced:
        attempt = self._try(kind, signature)
        if isinstance(attempt, Exception):
            raise ModelError(f"The model's {kind.value} step could not be traced.") from attempt
        return self._add(attempt)

    def forget_steps(self) -> list[tuple[Kind, Signature]]:
        """Starts afresh from the model as it now is. Returns what the steps were traced for."""
        signatures = [(traced.step.kind, traced.signature) for traced in self.steps]
        self.steps.clear()
        self.state.clear()
        self._tracer = self.backend.tracer(self.state, self._target, self._notices)
        return signatures

    def awaits_check(self, traced: Traced) -> bool:
        return self._tracer.awaits_check(traced)

    def check(self, traced: Traced, batch: Batch) -> None:
        """Warns if the replicas' step does not agree with an unsplit one on these rows."""
        self._tracer.check(traced, batch.made())

    def logs(self, reading: Reading, at_end: bool = False) -> dict[str, Any]:
        """A step's logs, from the metrics' state in the session and the step's outputs."""
        if reading.step is None:
            return {}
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
        """Those of several runs of the step, joined, and nested as the model returns them."""
        outputs = zip(*results, strict=True)
        return self.steps[0].pack_predictions([_join(list(chain(*runs))) for runs in outputs])

    def loss_key(self) -> str | None:
        """The variable in which the loss of an epoch is summed, if there is one."""
        total = getattr(self.steps[0].loss_tracker, "total", None)
        return None if total is None else self.state.key_of(total)

    def _try(self, kind: Kind, signature: Signature) -> Draft | Exception:
        try:
            return self._tracer.trace(kind, signature)
        except FleetError:
            raise
        except Exception as error:
            return error

    def _for_both_sizes(self, kind: Kind, batch: Batch) -> Draft | None:
        """If an earlier step took another size on some axis, one step may serve for any size."""
        for earlier in () if self.backend.exact_shapes else reversed(self.steps):
            if earlier.step.kind is kind and earlier.signature.resembles(batch):
                attempt = self._try(kind, earlier.signature.widened(batch))
                return None if isinstance(attempt, Exception) else attempt
        return None

    def _with_fixed_rows(self, kind: Kind, batch: Batch, error: Exception) -> Draft:
        """The last try after an `error`: the model's code may need to know the number of rows."""
        types = tuple(replace(t, shape=(batch.rows, *t.shape[1:])) for t in batch.types)
        fixed = Signature(batch.structure, types)
        attempt = error if self.backend.exact_shapes else self._try(kind, fixed)
        if isinstance(attempt, Exception):
            raise blame(
                self.model,
                self.layout(kind),
                kind,
                batch,
                [traced.signature for traced in self.steps],
                lambda signature: not isinstance(self._try(kind, signature), Exception),
            ) from error
        if self._target.several_replicas:
            raise ModelError(
                "The model needs a fixed number of rows, so its batches cannot be split over "
                "replicas.",
                FIXED_ROWS_HINT,
            ) from error
        return attempt

    def _add(self, draft: Draft) -> Traced:
        for key, variable in self.state.declared_variables().items():
            self.state.add(variable, key)
        self.steps.append(draft(len(self.steps)))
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
            optimizer = getattr(self.model, "optimizer", None)
            # Its counter starts at the steps so far, so that a second fit draws new masks.
            generator.state.assign([first, int(optimizer.iterations) if optimizer else 0])


def _join(pieces: list[Array]) -> Any:
    """One array, or a list of rows where their shapes differ from batch to batch."""
    if len({piece.shape[1:] for piece in pieces}) > 1:
        return [row for piece in pieces for row in piece]
    return np.concatenate(pieces)
