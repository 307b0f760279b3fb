"""Makes the steps of one model, and tells the user where replicas cannot match one device."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.rows.check import Check, needs_check
from kerasfleet.backends.tensorflow.rows.normalisation import Statistics
from kerasfleet.backends.tensorflow.tracing.export import Export, export
from kerasfleet.backends.tensorflow.tracing.scopes import build_in_scope
from kerasfleet.backends.tensorflow.tracing.static_shapes import ShapeWatch, operations_of
from kerasfleet.backends.tensorflow.tracing.trace import Trace, Tracing
from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.errors import FleetError, ModelError
from kerasfleet.notices import Notices
from kerasfleet.program.backend import Draft, Target, Traced, UnsplittableError
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.logs import MetricLog
from kerasfleet.program.state import State
from kerasfleet.protocol import Kind, Xla
from kerasfleet.values import Role

_ABOUT_BATCH_NORM = (
    "Each replica's batch normalisation takes the statistics of its own rows, so the result "
    "differs from one device's. `fleet_control(sync_batch_norm = TRUE)` uses the whole batch's."
)
_ABOUT_XLA = "`jit_compile = TRUE` has no effect on several replicas: XLA is only used on one."


class Tracer:
    def __init__(
        self, model: Any, dialect: Keras3, state: State, target: Target, notices: Notices
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._state = state
        self._target = target
        self._notices = notices
        self._statistics = Statistics.WHOLE if target.sync_batch_norm else Statistics.OWN
        self._tracing = Tracing(model, dialect, target, self._statistics)
        self._kinds: list[Kind] = []  # of each step so far
        self._first_rows: dict[Kind, int | None] = {}  # that the first step of a kind was shown
        self._unchecked: dict[int, Trace] = {}  # by the step's number
        self._held: Batch | None = None  # a single row, which cannot be split by itself
        stateful = [x for x in dialect.layers(model) if getattr(x, "stateful", False) is True]
        self._is_stateful = bool(stateful)
        if stateful and target.several_replicas:
            raise ModelError(
                f"Layer `{stateful[-1].name}` is a stateful RNN, whose state cannot be split by "
                "rows over replicas.",
                "Use `devices = 1`.",
            )

    def signature_for(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Signature:
        if self._dialect.shows_first_rows(self._model, kind):
            fixed_rows = self._first_rows.get(kind, batch.rows)
        is_shown = self._is_stateful or batch.rows == fixed_rows
        return Signature(batch.structure, batch.types).with_rows(batch.rows if is_shown else None)

    def build(self, kind: Kind, signature: Signature | None) -> None:
        if kind is not Kind.PREDICT:
            build_in_scope(self._model, self._dialect, signature)

    def trace(self, kind: Kind, signature: Signature) -> Draft:
        watch = ShapeWatch(signature.rows)
        if signature.rows is None or not self._target.several_replicas:
            trace: Trace | None = self._tracing.trace(kind, signature, watch)
        else:
            trace = self._with_open_rows(kind, signature.with_rows(None), watch)
        if trace is not None:
            return Draft(partial(self._export, kind, signature, trace), watch.saw_open_length)
        alone = replace(self._target, several_replicas=False)
        # If the step fails on one device too, that is the error to tell.
        Tracing(self._model, self._dialect, alone, self._statistics).trace(kind, signature)
        raise UnsplittableError(
            "The model's code goes by a fixed number of rows, such as `x$shape[[1]]`, so its "
            "batches cannot be split over replicas.",
            "To use every device, take the number from `op_shape(x)[[1]]`, or use the JAX backend.",
        )

    def _with_open_rows(self, kind: Kind, signature: Signature, watch: ShapeWatch) -> Trace | None:
        """The trace for any number of rows, unless the code goes by `watch.rows`."""
        try:
            trace = self._tracing.trace(kind, signature, watch)
            if not watch.saw_open_rows:
                return trace
            told = self._tracing.trace(kind, signature, ShapeWatch(watch.rows, tells=True))
            if operations_of(trace.function) != operations_of(told.function):
                # The first trace may have differed only because it built the model.
                trace = self._tracing.trace(kind, signature, watch)
        except FleetError:
            raise
        except Exception:
            return None
        return trace if operations_of(trace.function) == operations_of(told.function) else None

    def awaits_check(self, traced: Traced) -> bool:
        return traced.step.number in self._unchecked

    def check(self, traced: Traced, batch: Batch) -> None:
        pairs = zip(batch.arrays, traced.signature.dtypes, strict=True)
        if batch.rows == 1:
            held, self._held = self._held, replace(batch, arrays=tuple(a.copy() for a, _ in pairs))
            if held is None or [a.shape for a in held.arrays] != [a.shape for a in batch.arrays]:
                return
            joined = map(np.concatenate, zip(held.arrays, batch.arrays, strict=True))
            pairs = zip(joined, traced.signature.dtypes, strict=True)
        arrays = [a if dtype == "string" else a.astype(dtype, copy=False) for a, dtype in pairs]
        trace, step, self._held = self._unchecked.pop(traced.step.number), traced.step, None
        if trace.normalises_by_replica or self._target.gpu:
            # The check runs on the CPU, and must not take a replica's own statistics for a fault.
            statistics = Statistics.MOVING if trace.normalises_by_replica else self._statistics
            on_cpu = replace(self._target, gpu=False)
            tracing = Tracing(self._model, self._dialect, on_cpu, statistics)
            signature = traced.signature.with_rows(None)
            trace = tracing.trace(step.kind, signature)
            step = export(trace, 0, step.kind, signature, self._state, self._moving()).step
        assert trace.replicas is not None
        splitting = trace.replicas.splitting
        graph, values, sums = trace.function.graph, self._state.known, splitting.combiner.sums
        if finding := Check(graph, step.captures, values, splitting.claims, sums).run(arrays):
            self._notices.warn(finding.kind, finding.text)

    def _export(self, kind: Kind, signature: Signature, trace: Trace, number: int) -> Traced:
        replicas, xla = trace.replicas, self._dialect.xla(self._model)
        self._first_rows.setdefault(kind, signature.rows)
        inputs = signature.with_rows(None) if replicas else signature
        exported = export(trace, number, kind, inputs, self._state, self._moving())
        splitting = replicas.splitting if replicas and not self._target.in_cluster else None
        if not (splitting and splitting.logs_output_losses and splitting.loss_log_weight):
            signature = inputs  # Nothing in the step goes by the rows that it was shown.
        self._warn_of(exported, replicas.metrics.inexact if replicas else [])
        if trace.normalises_by_replica:
            self._notices.inform_once_a_session("batch_norm", _ABOUT_BATCH_NORM)
        if replicas and xla is Xla.ON:
            self._notices.inform_once("xla", _ABOUT_XLA, topic="xla")
        # One check for each kind is enough, on whichever of its steps first gets enough rows.
        waiting = any(self._kinds[earlier] is kind for earlier in self._unchecked)
        is_first = kind not in self._kinds
        if replicas and (is_first or waiting) and needs_check(replicas.splitting.claims):
            self._unchecked[number] = trace
        self._kinds.append(kind)
        loss = trace.logs.by_name.get("loss")
        return Traced(
            step=exported.step if replicas else replace(exported.step, xla=xla),
            signature=signature,
            logs=trace.logs,
            pack_predictions=partial(tf.nest.pack_sequence_as, trace.prediction),
            loss_tracker=loss.metric if isinstance(loss, MetricLog) else None,
            seed_generators=trace.notes.seed_generators,
            classes=frozenset(trace.notes.classes),
        )

    def _moving(self) -> set[str]:
        """The keys of the moving statistics that each replica keeps for its own rows."""
        keys = {
            self._state.key_of(variable)
            for layer in self._dialect.layers(self._model)
            if isinstance(layer, self._dialect.keras.layers.BatchNormalization)
            and not getattr(layer, "synchronized", False)
            and self._statistics is not Statistics.WHOLE
            for variable in layer.non_trainable_weights
            if layer.trainable
        }
        for key in keys:
            self._state.set_role(key, Role.AVERAGED)
        return keys

    def _warn_of(self, exported: Export, inexact_metrics: list[str]) -> None:
        raw_random = queries.raw_random_ops(exported.op_types)
        if raw_random and (self._target.several_replicas or self._target.seeded):
            self._notices.warn(
                "random",
                f"The model draws from raw TensorFlow random ops ({', '.join(raw_random)}). "
                "Seeded ones give every replica the same noise, and neither `seed` nor a restart "
                "repeats them. Use Keras 3's random_*() functions with a seed generator.",
            )
        if exported.local_state:
            self._notices.warn(
                "state",
                f"Each replica updates `{exported.local_state[0]}` from its own rows, so it will "
                "differ from one device's. The model gets the replicas' average.",
            )
        if inexact_metrics:
            self._notices.warn(
                "state",
                f"The metric `{inexact_metrics[0]}` will differ from one device's. It is no plain "
                "sum over rows, and cannot be given the whole batch: it is updated inside control "
                "flow, from text, or from values other than its arguments.",
            )
        elif exported.odd_metrics:
            self._notices.warn(
                "state",
                f"The metric variable `{exported.odd_metrics[0]}` is not a running sum, but the "
                "replicas' copies are added up, so that metric will differ from one device's.",
            )
