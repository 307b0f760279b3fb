"""Makes every metric give one device's value.

A metric's state on one device is the sum of the replicas' copies. An update that only adds
sums over rows keeps that true by itself. Any other is made by every replica, from the
summed state and the whole batch, and then only the first replica keeps the state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.rows.analysis import Analysis
from kerasfleet.backends.tensorflow.rows.joins import MEAN, SAME, SUM, implies
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.backends.tensorflow.variables import captured_variables, is_summed
from kerasfleet.program.dialects import Keras3

_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@dataclass
class _Access:
    """The operations of a stretch of code that take a variable: each, its handle, the variable."""

    uses: list[tuple[Any, Any, Any]] = field(default_factory=list)

    @property
    def summed(self) -> list[Any]:
        return list({id(v): v for _, _, v in self.uses if is_summed(v)}.values())

    @property
    def writes(self) -> list[tuple[Any, Any]]:
        return [(op, v) for op, handle, v in self.uses if queries.writes(op, handle)]


@contextlib.contextmanager
def _recording() -> Iterator[_Access]:
    graph, access = tf.compat.v1.get_default_graph(), _Access()
    before = len(graph.get_operations())
    yield access
    variables = captured_variables(graph)
    for op in graph.get_operations()[before:]:
        handles = (t for t in op.inputs if t.dtype == tf.resource and t.ref() in variables)
        access.uses += [(op, handle, variables[handle.ref()]) for handle in handles]


class Metrics:
    """The methods `update`, `update_mean` and `result` are hooks."""

    def __init__(self, splitting: Splitting, dialect: Keras3) -> None:
        self.inexact: list[str] = []  # the names of those that will differ from one device's
        self._splitting = splitting
        self._combiner = splitting.combiner
        self._dialect = dialect
        self._results: list[tuple[Any, list[Any], list[Any]]] = []

    def update(self, original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
        splitting, plan = self._splitting, self._splitting.plan
        if splitting.in_function or tf.executing_eagerly() or self._dialect.is_container(metric):
            return original(metric, *args, **kwargs)
        if type(metric) is self._dialect.keras.metrics.Mean:
            original = partial(self.update_mean, original)
        proof = splitting.enter(f"the metric `{metric.name}`", (args, kwargs))
        can_gather = splitting.at_top_level and id(metric) not in plan.unsendable_metrics
        with splitting.in_function:
            if can_gather and id(metric) in plan.whole_metrics:
                return self._on_whole_batch(partial(original, metric), metric, args, kwargs)
            with _recording() as access:
                result = original(metric, *args, **kwargs)
        if not self._adds_up(access, proof):
            self.inexact.append(metric.name)
            if can_gather:
                plan.whole_metrics[id(metric)] = access.summed
        return result

    def update_mean(
        self, original: Any, metric: Any, values: Any, sample_weight: Any = None
    ) -> Any:
        """A single value stands for the replica's rows, so it counts as much as they do."""
        combiner, splitting = self._combiner, self._splitting
        if splitting.in_compiled_loss and sample_weight is None:
            sample_weight, splitting.logs_output_losses = splitting.loss_log_weight, True
        is_single = getattr(values, "shape", ()) == ()
        if is_single and not self._splitting.on_whole_batch and not tf.executing_eagerly():
            if combiner.is_local(values) and values.dtype.is_floating:
                mean = combiner.as_mean(values, combiner.join_of(values))
                combiner.guesses.assume(mean, MEAN)  # so that it is converted only once
                values = mean
            if not combiner.is_local(sample_weight):
                weight = tf.cast(1 if sample_weight is None else sample_weight, metric.dtype)
                sample_weight = weight * tf.cast(combiner.share, metric.dtype)
        return original(metric, values, sample_weight)

    def result(self, original: Any, metric: Any) -> Any:
        """A result that is only logged is worked out by the session, and costs nothing here."""
        splitting = self._splitting
        if splitting.in_function or not splitting.at_top_level:
            return original(metric)
        variables = splitting.plan.used_results.get(id(metric), [])
        own = [tf.identity(variable) for variable in variables]
        self._sum_state(variables)
        with splitting.in_function, _recording() as access:
            result = original(metric)
        for variable, value in zip(variables, own, strict=True):
            variable.assign(value)
        self._results.append((metric, tf.nest.flatten(result), access.summed))
        return result

    def note_used_results(self) -> None:
        """Call once the step has returned."""
        for metric, results, variables in self._results:
            if any(tensor.consumers() for tensor in filter(tf.is_symbolic_tensor, results)):
                self._splitting.plan.used_results[id(metric)] = variables

    def _adds_up(self, access: _Access, proof: Analysis) -> bool:
        gathered = self._splitting.plan.gathered_variables()
        for _, handle, variable in access.uses:
            proof.assume(handle, SUM if is_summed(variable) else SAME)
        return all(
            op.type in _ASSIGNMENTS
            and id(variable) not in gathered
            and implies(proof.join(op.inputs[1]), SUM if is_summed(variable) else SAME)
            for op, variable in access.writes
        )

    def _on_whole_batch(self, update: Any, metric: Any, args: Any, kwargs: Any) -> Any:
        splitting = self._splitting
        variables = splitting.plan.whole_metrics[id(metric)]
        self._sum_state(variables)
        with _recording() as access:
            result = splitting.call_on_whole_batch(update, args, kwargs)
        if any(self._combiner.locality.is_local(op) for op, _ in access.writes):
            splitting.plan.unsendable_metrics.add(id(metric))
        for variable in variables:
            value = tf.identity(variable)
            is_first = self._combiner.group.replica < 1
            variable.assign(tf.where(is_first, value, tf.zeros_like(value)))
        return result

    def _sum_state(self, variables: list[Any]) -> None:
        totals = self._combiner.collectives.sum_all([tf.cast(v, tf.float64) for v in variables])
        for variable, total in zip(variables, totals, strict=True):
            variable.assign(tf.cast(total, variable.dtype))
