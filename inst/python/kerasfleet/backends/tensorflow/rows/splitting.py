"""What the hooks of one trace for several replicas share.

A loss or a metric is first traced on the replica's own rows. Unless its graph proves that
right, it is put in the `Plan`, and the step is traced again to give it the whole batch.
What is neither proven nor given the whole batch leaves a `Claim`, which `check.py` tests.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import Combiner
from kerasfleet.backends.tensorflow.rows.analysis import Analysis, has_rows
from kerasfleet.backends.tensorflow.rows.gathering import Gatherer
from kerasfleet.backends.tensorflow.rows.joins import ROWS, SAME, Join, implies
from kerasfleet.patching import Depth
from kerasfleet.program.keras_private import TENSOR_TAGS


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

    def pooled_variables(self) -> set[int]:
        """The `id()` of each that holds the sum of all replicas' copies while a result is read."""
        return {id(variable) for each in self.used_results.values() for variable in each}

    @property
    def size(self) -> int:
        losses = len(self.whole_losses) + len(self.unsendable_losses) + self.exact_losses
        metrics = len(self.whole_metrics) + len(self.unsendable_metrics) + len(self.used_results)
        return losses + metrics


@dataclass(frozen=True)
class Claim:
    """That `tensors` have a `join`. `part` is what to blame if they have not.

    One that is not `decisive` only serves to find the first part that goes wrong.
    """

    part: str
    tensors: tuple[Any, ...]
    join: Join
    decisive: bool = True
    proven: bool = False
    is_gradient: bool = False
    about_reduction: bool = False  # whether `step_reduction` bears on it


class Splitting:
    def __init__(self, combiner: Combiner, plan: Plan) -> None:
        self.combiner = combiner
        self.plan = plan
        self.gatherer = Gatherer(combiner)
        self.proofs = Analysis(combiner.known)
        self.claims: list[Claim] = []
        self.in_function = Depth()  # of a loss or a metric
        self.on_whole_batch = Depth()
        self.in_compiled_loss = Depth()  # Keras's holder of the losses of all outputs
        self.loss_log_weight: Any = None  # of this batch, in the logged loss of each output
        self.logs_output_losses = False
        self._graph = tf.compat.v1.get_default_graph()

    @property
    def at_top_level(self) -> bool:
        """Whether the code is outside control flow, so that every replica is sure to run it."""
        return bool(tf.compat.v1.get_default_graph() is self._graph)

    def assume(self, tensor: Any, join: Join) -> Any:
        """For a tensor that has this join by construction, if the earlier claims hold."""
        self.proofs.assume(tensor, join)
        self.combiner.guesses.assume(tensor, join)
        return tensor

    def proves(self, tensor: Any, join: Join) -> bool:
        return implies(self.proofs.join(tensor), join)

    def claim(self, part: str, tensor: Any, join: Join, **details: bool) -> None:
        if tensor.graph is self._graph:
            proven = self.proves(tensor, join)
            self.claims.append(Claim(part, (tensor,), join, proven=proven, **details))

    def enter(self, name: str, arguments: Any) -> Analysis:
        """Claims that a function's arguments are what they seem. Returns a proof from there."""
        known = list(self.combiner.known)
        for tensor in filter(self.combiner.is_local, _tensors(arguments)):
            join = ROWS if has_rows(tensor) else self.combiner.join_of(tensor)
            known.append((tensor, join))
            self.claim(f"What the step gives to {name}", tensor, join, about_reduction=join != ROWS)
        return Analysis(known)

    def call_on_whole_batch(self, function: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tf.nest.map_structure(self.gatherer.whole, (args, kwargs))
        for tensor in _tensors((args, kwargs)):
            if not self.combiner.is_local(tensor):
                self.assume(tensor, SAME)
        with self.on_whole_batch:
            return function(*args, **kwargs)


def _tensors(arguments: Any) -> Iterator[Any]:
    """The tensors among arguments, with those that Keras can reach from them."""
    for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(arguments)):
        yield tensor
        yield from _tensors([getattr(tensor, tag, None) for tag in TENSOR_TAGS])
        if tensor.op.type in ("Softmax", "Sigmoid"):
            yield tensor.op.inputs[0]
