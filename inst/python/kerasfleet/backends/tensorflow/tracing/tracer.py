"""Makes the steps of one model, and refuses to split those that are not proven right."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.arrays.values import Role
from kerasfleet.backends.tensorflow.rows.doubts import USE_JAX
from kerasfleet.backends.tensorflow.tracing.export import export
from kerasfleet.backends.tensorflow.tracing.scopes import build_in_scope
from kerasfleet.backends.tensorflow.tracing.static_shapes import ShapeWatch, operations_of
from kerasfleet.backends.tensorflow.tracing.trace import Trace, Tracing
from kerasfleet.batches.batch import Batch, Signature
from kerasfleet.program.backend import Draft, Target, Traced, UnsplittableError
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.kept import Kept
from kerasfleet.program.logs import MetricLog
from kerasfleet.program.state import State
from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.wire.protocol import Kind, Step, Xla

_ABOUT_XLA = "`jit_compile = TRUE` has no effect on several replicas: XLA is only used on one."


class Tracer:
    def __init__(
        self,
        model: Any,
        dialect: Keras3,
        state: State,
        target: Target,
        notices: Notices,
        exports: Kept[set[int]],
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._state = state
        self._target = target
        self._notices = notices
        self._exports = exports
        self._tracing = Tracing(model, dialect, target)
        self._first_rows: dict[Kind, int | None] = {}  # the rows shown to each kind's first step
        self._stateful = [x for x in dialect.layers(model) if getattr(x, "stateful", False) is True]

    def signature_for(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Signature:
        if self._dialect.shows_first_rows(self._model, kind):
            fixed_rows = self._first_rows.get(kind, batch.rows)
        is_shown = self._stateful or batch.rows == fixed_rows
        return Signature(batch.structure, batch.types).with_rows(batch.rows if is_shown else None)

    def build(self, kind: Kind, signature: Signature | None) -> None:
        if kind is not Kind.PREDICT:
            build_in_scope(self._model, self._dialect, signature)

    def trace(self, kind: Kind, signature: Signature) -> Draft:
        if self._stateful and self._target.several_replicas:
            raise UnsplittableError(
                f"Layer `{self._stateful[-1].name}` is a stateful RNN, whose state cannot be split "
                "by rows over replicas.",
                USE_JAX,
            )
        watch = ShapeWatch(signature.rows)
        if signature.rows is None or not self._target.several_replicas:
            trace: Trace | None = self._tracing.trace(kind, signature, watch)
        else:
            trace = self._with_open_rows(kind, signature.with_rows(None), watch)
        if trace is not None:
            return Draft(partial(self._export, kind, signature, trace), watch.saw_open_length)
        alone = replace(self._target, several_replicas=False)
        # If the step fails on one device too, that is the error to tell.
        Tracing(self._model, self._dialect, alone).trace(kind, signature)
        raise UnsplittableError(
            "The model's code goes by a fixed number of rows, such as `x$shape[[1]]`, so its "
            "batches cannot be split over replicas.",
            "To use every device, take the number from `op_shape(x)[[1]]`, or use the JAX backend.",
        )

    def _with_open_rows(self, kind: Kind, signature: Signature, watch: ShapeWatch) -> Trace | None:
        """The trace for any number of rows, unless the code goes by `watch.rows`."""
        try:
            trace = self._tracing.trace(kind, signature, watch)
            if not watch.saw_open_rows or trace.refusal():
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

    def _export(self, kind: Kind, signature: Signature, trace: Trace, number: int) -> Traced:
        if refusal := trace.refusal():  # Only now: a trace for fixed lengths may have a proof.
            raise refusal
        replicas, xla = trace.replicas, self._dialect.xla(self._model)
        self._first_rows.setdefault(kind, signature.rows)
        inputs = signature.with_rows(None) if replicas else signature
        step = export(trace, number, kind, inputs, self._state, self._moving(), self._exports)
        splitting = replicas.splitting if replicas and not self._target.in_cluster else None
        if not (splitting and splitting.logs_output_losses and splitting.loss_log_weight):
            signature = inputs  # Nothing in the step goes by the rows that it was shown.
        self._warn_of_raw_noise(step)
        if replicas and xla is Xla.ON:
            self._notices.inform_once("xla", _ABOUT_XLA, topic="xla")
        loss = trace.logs.by_name.get("loss")
        return Traced(
            step=step if replicas else replace(step, xla=xla),
            signature=signature,
            logs=trace.logs,
            pack_predictions=partial(tf.nest.pack_sequence_as, trace.prediction),
            loss_tracker=loss.metric if isinstance(loss, MetricLog) else None,
            seed_generators=trace.notes.seed_generators,
            labels=frozenset(trace.labels),
        )

    def _moving(self) -> set[str]:
        """The keys of the moving statistics that each replica keeps for its own rows."""
        keys = {
            self._state.key_of(variable)
            for layer in self._dialect.layers(self._model)
            if isinstance(layer, self._dialect.keras.layers.BatchNormalization)
            and not getattr(layer, "synchronized", False)
            and not self._target.sync_batch_norm
            for variable in layer.non_trainable_weights
            if layer.trainable
        }
        for key in keys:
            self._state.roles[key] = Role.AVERAGED
        return keys

    def _warn_of_raw_noise(self, step: Step) -> None:
        if step.raw_random and self._target.seeded:
            self._notices.warn(
                "random",
                f"The model draws from raw TensorFlow random ops ({', '.join(step.raw_random)}), "
                "and neither `seed` nor a restart repeats them. Use Keras 3's random_*() functions "
                "with a seed generator.",
            )
