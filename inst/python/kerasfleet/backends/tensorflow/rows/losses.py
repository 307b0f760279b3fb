"""Makes every loss give one device's value and gradient."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import scaled
from kerasfleet.backends.tensorflow.graph.patching import hooked
from kerasfleet.backends.tensorflow.rows.gathering import Gatherer
from kerasfleet.backends.tensorflow.rows.joins import (
    MEAN,
    SAME,
    SUM,
    Join,
    Rows,
    either,
    is_batch,
    is_sum,
    is_total,
)
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.keras_private import MASK_TAG
from kerasfleet.system.patching import Depth


class Losses:
    """The methods `call`, `add`, `added` and `in_compiled` are hooks."""

    def __init__(self, splitting: Splitting, gatherer: Gatherer, dialect: Keras3) -> None:
        self.seen = False
        self._splitting = splitting
        self._gatherer = gatherer
        self._combiner = splitting.combiner
        self._dialect = dialect
        self._compiled = Depth()
        self._numbers = itertools.count()

    def in_compiled(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._compiled:
            return original(*args, **kwargs)

    def call(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        splitting, plan = self._splitting, self._splitting.plan
        if splitting.in_function or not splitting.in_step:
            return original(loss, *args, **kwargs)
        if self._dialect.is_container(loss):
            with splitting.in_compiled_loss:
                return original(loss, *args, **kwargs)
        number = next(self._numbers)
        with splitting.function(f"The loss `{loss.name}`", (args, kwargs)):
            if number in plan.whole_losses - plan.unsendable_losses:
                self._gatherer.forget()
                value = self._gatherer.call_on_whole_batch(partial(original, loss), args, kwargs)
                if splitting.is_local(value):
                    plan.unsendable_losses.add(number)
            else:
                value = self._on_own_rows(original, loss, *args, **kwargs)
            join = splitting.joins.join(value) if tf.is_symbolic_tensor(value) else SAME
        if not (isinstance(join, Rows) or is_total(join)):
            if splitting.at_top_level and splitting.are_known((args, kwargs)):
                plan.whole_losses.add(number)
            join = splitting.join_of(value)
        if tf.is_symbolic_tensor(value):
            splitting.assume(value, join)
        if isinstance(join, Rows) or (is_sum(join) and not self._compiled):
            return value  # The step may go on to divide a sum by its rows.
        return self._in_usual_form(value, join)

    def add(self, original: Any, layer: Any, losses: Any, **kwargs: Any) -> Any:
        """For `add_loss`. Each total becomes a mean, so that Keras can add them up."""
        splitting = self._splitting

        def convert(value: Any) -> Any:
            if not (splitting.in_step and splitting.is_local(value)):
                return value
            return value if isinstance(splitting.join_of(value), Rows) else self._as_mean(value)

        self.seen = True
        return original(layer, tf.nest.map_structure(convert, losses), **kwargs)

    def added(self, original: Any, layer: Any) -> list[Any]:
        """For the property `losses`, which has what was added, and the penalties of weights."""
        losses, splitting = list(original(layer)), self._splitting
        if not splitting.in_step:
            return losses
        if self._compiled and self._dialect.sums_added_losses:
            losses = [self._as_mean(tf.reduce_sum(x)) if self._has_rows(x) else x for x in losses]
        if self._combiner.sums:  # Each replica would otherwise add the whole of each.
            return [x if self._has_rows(x) else scaled(x, self._combiner.share) for x in losses]
        return losses

    def _has_rows(self, value: Any) -> bool:
        return self._splitting.is_local(value) and isinstance(self._splitting.join_of(value), Rows)

    def _is_exact(self) -> bool:
        return self._splitting.plan.exact_losses and self._splitting.at_top_level

    def _as_mean(self, total: Any) -> Any:
        if self._is_exact():
            return self._gatherer.total(total)
        return self._splitting.as_mean(total, self._splitting.join_of(total))

    def _on_own_rows(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        splitting, unreduced = self._splitting, []

        def note(call: Any, *args: Any, **kwargs: Any) -> Any:
            unreduced.append(call(*args, **kwargs))
            if type(loss) is getattr(self._dialect.keras.losses, "CTC", None):
                first, *others = map(splitting.joins.join, args[1:3])
                if is_batch(first) and others == [first]:  # Its loops hide that it goes by rows.
                    splitting.assume(unreduced[-1], first)
            return unreduced[-1]

        with hooked(loss, "call", note):
            value = original(loss, *args, **kwargs)
        join = splitting.joins.join
        if (
            splitting.is_local(value)
            and not (isinstance(join(value), Rows) or is_total(join(value)))
            and type(loss).__call__ is self._dialect.keras.losses.Loss.__call__
            and splitting.at_top_level
            and tf.is_symbolic_tensor(unreduced[0])
            and isinstance(join(unreduced[0]), Rows)
            and (divisor := _divisor(loss, unreduced[0], *args, **kwargs)) is not None
            and join(divisor) is SUM
            and _weighs_by_rows(splitting, unreduced[0], *args, **kwargs)
        ):
            own = tf.stop_gradient(divisor) * self._combiner.active
            part = tf.math.divide_no_nan(own, self._combiner.collectives.sum(own[None])[0])
            return splitting.as_mean(scaled(value, part), SUM)
        return value

    def _in_usual_form(self, value: Any, join: Join) -> Any:
        """As a mean or a sum, like the step's other losses, so that they can be added."""
        self.seen = True
        if self._is_exact() and join is not SAME:
            value, join = self._gatherer.total(value), SAME
        if self._combiner.sums:
            return self._splitting.assume(scaled(value, self._combiner.weight_for(join)), SUM)
        return value if join is MEAN else self._splitting.as_mean(value, join)


def _weighs_by_rows(
    splitting: Splitting, unreduced: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> bool:
    """Whether the weights, if there are any, are proven to go with the rows of a loss."""
    if not tf.is_symbolic_tensor(sample_weight):
        return sample_weight is None
    weights, values = map(splitting.joins.join, (sample_weight, unreduced))
    return isinstance(either(weights, values), Rows) or (weights, sample_weight.shape) == (SAME, ())


def _divisor(loss: Any, unreduced: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """The sum of the mask times the weights, if Keras has divided the loss by that."""
    tags: list[Any] = [getattr(tensor, MASK_TAG, None) for tensor in (y_pred, unreduced)]
    masks = [mask for mask in tags if mask is not None]
    factors = [masks[0] & masks[-1]] if masks else []
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        factors.append(sample_weight)
    if not factors or loss.reduction in (None, "none", "sum"):
        return None
    factors = [tf.cast(factor, tf.float64) for factor in factors]
    return tf.reduce_sum(tf.multiply(*_same_rank(*factors)) if len(factors) == 2 else factors[0])


def _same_rank(left: Any, right: Any) -> tuple[Any, Any]:
    if len(left.shape) == len(right.shape) + 1:
        return left, right[..., None]
    return (left[..., None], right) if len(right.shape) == len(left.shape) + 1 else (left, right)
