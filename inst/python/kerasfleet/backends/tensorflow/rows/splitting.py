"""What the hooks of one trace for several replicas share.

A loss or a metric is first traced on the replica's own rows. Unless its graph proves that
right, it is put in the `Plan`, and the step is traced again to give it the whole batch.
What is neither proven nor given the whole batch leaves a doubt, and the step is not split.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.collectives import Group
from kerasfleet.backends.tensorflow.graph.combining import Combiner, scaled
from kerasfleet.backends.tensorflow.rows.analysis import Analysis
from kerasfleet.backends.tensorflow.rows.doubts import Doubts
from kerasfleet.backends.tensorflow.rows.joins import (
    MEAN,
    ROWS,
    SAME,
    SUM,
    UNKNOWN,
    Count,
    Join,
    Rows,
    Unknown,
    is_batch,
    is_total,
)
from kerasfleet.program.keras_private import TENSOR_TAGS
from kerasfleet.system.patching import Depth


@dataclass
class Plan:
    """What earlier traces of a step have found. It only grows.

    Losses go by their order in the step, and metrics by `id()`.
    """

    whole_losses: set[int] = field(default_factory=set)
    unsendable_losses: set[int] = field(default_factory=set)  # need more than their arguments
    whole_metrics: dict[int, list[Any]] = field(default_factory=dict)  # and their variables
    unsendable_metrics: set[int] = field(default_factory=set)
    used_results: dict[int, list[Any]] = field(default_factory=dict)  # the step computes with them
    exact_losses: bool = False  # whether the step does more with losses than add and scale them

    def gathered_variables(self) -> set[int]:
        """The `id()` of each that is updated from the whole batch."""
        return {id(variable) for each in self.whole_metrics.values() for variable in each}

    @property
    def size(self) -> int:
        losses = len(self.whole_losses) + len(self.unsendable_losses) + self.exact_losses
        metrics = len(self.whole_metrics) + len(self.unsendable_metrics) + len(self.used_results)
        return losses + metrics


class Splitting:
    """`step_reduction` is the user's. The step `is_custom` unless it is Keras's own."""

    def __init__(
        self, group: Group, batch: Sequence[Any], plan: Plan, step_reduction: str, is_custom: bool
    ) -> None:
        self.plan = plan
        self.has_word = step_reduction != "auto"  # whether the user vouches for the step
        self.guess: Join = SUM if step_reduction == "sum" else MEAN
        self.combiner = Combiner(group, sums=is_custom and self.guess is SUM)
        self.joins = Analysis(guesses=self.has_word)
        self.doubts = Doubts()
        self.settled: set[Any] = set()  # operations whose effects a hook has made one device's
        self.in_function = Depth()  # whether a loss or a metric is being called
        self.on_whole_batch = Depth()
        self.in_compiled_loss = Depth()  # Keras's holder of the losses of all outputs
        self.loss_log_weight: Any = None  # of this batch, in the logged loss of each output
        self.logs_output_losses = False
        self.graph = tf.compat.v1.get_default_graph()
        for tensor in (group.rows, group.start, group.replica):
            self.assume(tensor, UNKNOWN)
        self.assume(self.combiner.active, SAME)  # Only totals and rows are multiplied by it.
        self.assume(self.combiner.share, Count())
        for array in batch:
            self.assume(array, ROWS)

    @property
    def at_top_level(self) -> bool:
        """Whether the code is outside control flow, so that every replica is sure to run it."""
        return bool(tf.compat.v1.get_default_graph() is self.graph)

    @property
    def in_step(self) -> bool:
        """Whether the code is being recorded for this step alone, and not for a tf.function."""
        graph = tf.compat.v1.get_default_graph()
        while graph is not self.graph and getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        return graph is self.graph and not tf.executing_eagerly()

    def assume(self, tensor: Any, join: Join) -> Any:
        """For a tensor that has this join by construction, if no doubt is left."""
        return self.joins.assume(tensor, join)

    def is_local(self, value: Any) -> bool:
        """Whether this is a tensor that may differ between replicas."""
        value = value.values if isinstance(value, tf.IndexedSlices) else value
        return bool(tf.is_symbolic_tensor(value)) and self.joins.join(value) is not SAME

    def join_of(self, tensor: Any) -> Join:
        """The join of a tensor that must have rows or be a total. It may be a guess."""
        join = self.joins.join(tensor) if tf.is_symbolic_tensor(tensor) else SAME
        if isinstance(join, Rows) or is_total(join):
            return join
        self.doubts.add_unproven(self.joins.explained(tensor))
        return self.guess

    def are_known(self, arguments: Any) -> bool:
        """Whether each has a join. Otherwise they cannot be gathered into the whole batch."""
        return not any(isinstance(self.joins.join(t), Unknown) for t in _tensors(arguments))

    def require_batch(self, tensor: Any) -> None:
        if not is_batch(self.joins.join(tensor)):
            self.doubts.add_unproven(self.joins.explained(tensor))

    def totals(self, tensors: Sequence[Any]) -> list[Any]:
        """One device's value of each of these sums or means over rows. Gradients flow back."""
        joins = list(map(self.join_of, tensors))
        for tensor in (t for t, join in zip(tensors, joins, strict=True) if not is_total(join)):
            self.doubts.add_unproven(self.joins.explained(tensor))
        weighted = map(scaled, tensors, map(self.combiner.weight_for, joins))
        return [self.assume(total, SAME) for total in self.combiner.sum(list(weighted))]

    def as_mean(self, value: Any, join: Join) -> Any:
        """Scales a total, so that its weighted average over the replicas is one device's total."""
        if join is SAME:
            return value
        mean = tf.identity(value) if join is MEAN else self.combiner.sum_as_mean(value)
        return self.assume(mean, MEAN)

    @contextlib.contextmanager
    def function(self, name: str, arguments: Any) -> Iterator[None]:
        """For a loss or a metric. Nothing in it is guessed, since it can have the whole batch."""
        for tensor in _tensors(arguments):
            if isinstance(self.joins.join(tensor), Unknown) and self.has_word:
                self.assume(tensor, self.join_of(tensor))
        outside, self.joins = self.joins, self.joins.supposing(guesses=False)
        try:
            with self.in_function, self.doubts.part(name):
                yield
        finally:
            self.joins = outside


def _tensors(arguments: Any) -> Iterator[Any]:
    """The tensors among arguments, with those that Keras can reach from them."""
    for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(arguments)):
        yield tensor
        yield from _tensors([getattr(tensor, tag, None) for tag in TENSOR_TAGS])
