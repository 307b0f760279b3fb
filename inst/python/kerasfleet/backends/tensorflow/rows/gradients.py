"""Makes gradients those of one device as they are made, so that all later code sees these.

If the join of a result is proven for all values of the variables, its gradient has the same one.
So the backward pass needs no rules, except where code has a gradient of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph.combining import scaled
from kerasfleet.backends.tensorflow.rows.analysis import Analysis
from kerasfleet.backends.tensorflow.rows.joins import (
    SAME,
    SUM,
    Join,
    Rows,
    Unknown,
    either,
    is_sum,
    is_total,
)
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.system.patching import Depth

Backward = Callable[[Any], Any]  # takes the gradients of the targets, or None


class Gradients:
    """The methods `of_tape`, `of_graph` and `recomputing` are hooks."""

    def __init__(self, splitting: Splitting) -> None:
        self.were_taken = False
        self.being_taken = Depth()
        self._splitting = splitting
        self._combiner = splitting.combiner

    def of_tape(
        self, original: Any, tape: Any, target: Any, sources: Any, *a: Any, **k: Any
    ) -> Any:
        return self._taken(original, (tape, target, sources, *a), k, "output_gradients", bool(a))

    def of_graph(self, original: Any, module: Any, ys: Any, xs: Any, *a: Any, **k: Any) -> Any:
        return self._taken(original, (module, ys, xs, *a), k, "grad_ys", bool(a))

    def recomputing(self, original: Any, module: Any, function: Any) -> Any:
        """tf.recompute_grad() has a gradient of its own, which is the usual one."""
        recomputed = original(module, function)

        def call(*args: Any, **kwargs: Any) -> Any:
            results = recomputed(*args, **kwargs)
            tensors = filter(tf.is_symbolic_tensor, tf.nest.flatten(results))
            self._splitting.settled.update(tensor.op for tensor in tensors)
            return results

        return call

    def completed(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        """On the user's word, weights and sums the gradients that may differ between replicas."""
        splitting = self._splitting
        if not (splitting.has_word and splitting.at_top_level):
            return grads
        weight = self._combiner.weight_for(self._combiner.usual_join)
        local = [scaled(grad, weight) if splitting.is_local(grad) else None for grad in grads]
        summed = self._summed(local, variables)
        return [old if new is None else new for old, new in zip(grads, summed, strict=True)]

    def _taken(self, original: Any, args: Any, kwargs: Any, start: str, has_more: bool) -> Any:
        """`args` has the targets and the sources after its first. The pass begins with `start`."""
        splitting, is_nested = self._splitting, bool(self.being_taken)
        self.were_taken = True
        with self.being_taken:
            is_plain = is_nested or splitting.on_whole_batch or not splitting.at_top_level
            if is_plain or has_more or kwargs.get(start) is not None:
                return original(*args, **kwargs)
            targets = [tf.convert_to_tensor(target) for target in tf.nest.flatten(args[1])]
            return self._of_one_device(
                targets, args[2], lambda weights: original(*args, **{**kwargs, start: weights})
            )

    def _of_one_device(self, targets: list[Any], nested_sources: Any, backward: Backward) -> Any:
        splitting, combiner = self._splitting, self._combiner
        sources = tf.nest.flatten(nested_sources)
        joins = [splitting.joins.join(s) if tf.is_symbolic_tensor(s) else SAME for s in sources]
        if not all(join is SAME or isinstance(join, Rows) for join in joins):
            return backward(None)
        if splitting.in_function and not all(map(self._can_be_combined, targets)):
            return backward(None)  # The function will be given the whole batch.
        weights = [combiner.weight_for(splitting.join_of(target)) for target in targets]
        if splitting.doubts.rule_out(splitting.has_word) and all(j is SAME for j in joins):
            # This trace will never run, so it is spared the time of a backward pass.
            return tf.nest.map_structure(tf.zeros_like, nested_sources)
        if SAME not in joins:  # A spare row's gradient of 0 could lead to NaN, as in a norm.
            weights = [weight + 1 - combiner.active for weight in weights]
        result = combiner.backward(targets, weights, backward)
        grads = tf.nest.flatten(result)
        pairs = list(zip(grads, joins, strict=True))
        summed = self._summed([grad if join is SAME else None for grad, join in pairs], sources)
        for i, (grad, join) in enumerate(pairs):
            if join is not SAME and grad is not None:
                summed[i] = splitting.assume(tf.ensure_shape(grad, sources[i].shape), join)
        return tf.nest.pack_sequence_as(result, summed)

    def _can_be_combined(self, target: Any) -> bool:
        join = self._splitting.joins.join(target)
        return isinstance(join, Rows) or is_total(join)

    def _summed(self, grads: list[Any], sources: list[Any]) -> list[Any]:
        summed = self._combiner.sum_gradients(grads, sources)
        for tensor in tf.nest.flatten(summed, expand_composites=True):
            if tensor is not None:
                self._splitting.assume(tensor, SAME)
        return summed


def keeps_rows_apart(op: Any, analysis: Analysis) -> bool:
    """For the operation of a tf.custom_gradient(): whether its backward function is proven right.

    The gradient of a tensor with rows has the same rows, and that of any other is a sum.
    """
    joins = [analysis.join(tensor) for tensor in op.inputs]
    if any(isinstance(join, Unknown) for join in joins):
        return True  # A result that needs it has no proof anyway.
    with op.graph.as_default(), tf.__internal__.FuncGraph("backward").as_default() as scratch:
        given = [
            tf.compat.v1.placeholder(t.dtype, t.shape) if t.dtype != tf.resource else None
            for t in op.outputs
        ]
        try:
            grads = private.gradient_function(op)(op, *given)
        except Exception:
            return True  # So no gradient of the step has passed through it.
        finally:
            private.forget_custom_gradients(scratch)
        grads = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
    pairs = [(t, _of_gradient(j)) for t, j in zip(given, joins, strict=True) if t is not None]
    backward = analysis.supposing(pairs)
    return all(
        _is_gradient_of(backward.join(grad), join)
        for grad, join, source in zip(grads, joins, op.inputs, strict=False)
        if grad is not None and source.op.type != "Const"
    )


def _of_gradient(join: Join) -> Join:
    return join if isinstance(join, Rows) else SUM


def _is_gradient_of(found: Join, join: Join) -> bool:
    return isinstance(either(found, join), Rows) if isinstance(join, Rows) else is_sum(found)
