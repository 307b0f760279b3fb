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
from kerasfleet.backends.tensorflow.rows.gathering import Gatherer
from kerasfleet.backends.tensorflow.rows.joins import SAME, SUM, is_sum, is_total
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
    before = graph.version
    yield access
    variables = captured_variables(graph)
    for op in graph.get_operations()[before:]:
        handles = (t for t in op.inputs if t.dtype == tf.resource and t.ref() in variables)
        access.uses += [(op, handle, variables[handle.ref()]) for handle in handles]


class Metrics:
    """The methods `update`, `update_mean` and `result` are hooks."""

    def __init__(self, splitting: Splitting, gatherer: Gatherer, dialect: Keras3) -> None:
        self._splitting = splitting
        self._gatherer = gatherer
        self._combiner = splitting.combiner
        self._dialect = dialect
        self._results: list[tuple[Any, list[Any], list[Any]]] = []
        self._before: dict[int, Any] = {}  # the value of a variable before the step, by its id()

    def update(self, original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
        splitting, plan = self._splitting, self._splitting.plan
        if splitting.in_function or not splitting.in_step or self._dialect.is_container(metric):
            return original(metric, *args, **kwargs)
        if type(metric) is self._dialect.keras.metrics.Mean:
            original = partial(self.update_mean, original)
        can_gather = splitting.at_top_level and id(metric) not in plan.unsendable_metrics
        with splitting.function(f"The metric `{metric.name}`", (args, kwargs)):
            if can_gather and id(metric) in plan.whole_metrics:
                return self._on_whole_batch(partial(original, metric), metric, args, kwargs)
            self._note_values_before(plan.used_results.get(id(metric), []))
            with _recording() as access:
                result = original(metric, *args, **kwargs)
            if self._adds_up(access):
                self._settle(access)
            elif can_gather:
                plan.whole_metrics[id(metric)] = access.summed
        return result

    def update_mean(
        self, original: Any, metric: Any, values: Any, sample_weight: Any = None
    ) -> Any:
        """A single value stands for the replica's rows, so it counts as much as they do."""
        splitting = self._splitting
        if splitting.on_whole_batch or not splitting.in_step:
            return original(metric, values, sample_weight)
        if splitting.in_compiled_loss and sample_weight is None:
            sample_weight, splitting.logs_output_losses = splitting.loss_log_weight, True
        if getattr(values, "shape", ()) == ():
            is_number = splitting.is_local(values) and values.dtype.is_floating
            if is_number and is_total(join := splitting.joins.join(values)):
                values = splitting.as_mean(values, join)
            if not splitting.is_local(sample_weight):
                weight = tf.cast(1 if sample_weight is None else sample_weight, metric.dtype)
                sample_weight = weight * tf.cast(self._combiner.share, metric.dtype)
        return original(metric, values, sample_weight)

    def result(self, original: Any, metric: Any) -> Any:
        """A result that is only logged is worked out by the session, and costs nothing here."""
        splitting = self._splitting
        if splitting.in_function or not splitting.at_top_level:
            return original(metric)
        variables = splitting.plan.used_results.get(id(metric), [])
        with splitting.in_function, _recording() as access:
            own = [tf.identity(variable) for variable in variables]
            self._sum_state(variables)
            result = original(metric)
            for variable, value in zip(variables, own, strict=True):
                variable.assign(value)
        self._settle(access)
        self._results.append((metric, tf.nest.flatten(result), access.summed))
        return result

    def note_used_results(self) -> None:
        """Call once the step has returned."""
        for metric, results, variables in self._results:
            if any(tensor.consumers() for tensor in filter(tf.is_symbolic_tensor, results)):
                self._splitting.plan.used_results[id(metric)] = variables

    def _settle(self, access: _Access) -> None:
        self._splitting.settled.update(op for op, _, _ in access.uses)

    def _note_values_before(self, variables: list[Any]) -> None:
        if variables and self._splitting.at_top_level:
            with _recording() as access:
                for variable in variables:
                    self._before.setdefault(id(variable), tf.identity(variable))
            self._settle(access)

    def _adds_up(self, access: _Access) -> bool:
        gathered = self._splitting.plan.gathered_variables()
        parts = [(handle, SUM) for _, handle, variable in access.uses if is_summed(variable)]
        proof = self._splitting.joins.supposing(parts)

        def is_right(op: Any, variable: Any) -> bool:
            if op.type not in _ASSIGNMENTS or id(variable) in gathered:
                return False
            join = proof.join(op.inputs[1])
            return is_sum(join) if is_summed(variable) else join is SAME

        return all(is_right(op, variable) for op, variable in access.writes)

    def _on_whole_batch(self, update: Any, metric: Any, args: Any, kwargs: Any) -> Any:
        splitting = self._splitting
        variables = splitting.plan.whole_metrics[id(metric)]
        with _recording() as access:
            self._sum_state(variables)
            with _recording() as own:
                result = self._gatherer.call_on_whole_batch(update, args, kwargs)
            for variable in variables:
                value = tf.identity(variable)
                is_first = self._combiner.group.replica < 1
                variable.assign(tf.where(is_first, value, tf.zeros_like(value)))
        self._settle(access)
        if any(splitting.is_local(tensor) for op, _ in own.writes for tensor in op.inputs):
            splitting.plan.unsendable_metrics.add(id(metric))
        return result

    def _sum_state(self, variables: list[Any]) -> None:
        """What a spare row has added to a variable in this step is left out."""
        has_rows = self._combiner.group.rows > 0
        parts = [tf.where(has_rows, v, self._before.get(id(v), v)) for v in variables]
        totals = self._combiner.collectives.sum_all([tf.cast(part, tf.float64) for part in parts])
        for variable, total in zip(variables, totals, strict=True):
            variable.assign(tf.cast(total, variable.dtype))
