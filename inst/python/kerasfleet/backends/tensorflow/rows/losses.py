"""Makes every loss give one device's value and gradient."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.combining import scaled
from kerasfleet.backends.tensorflow.graph.patching import hooked
from kerasfleet.backends.tensorflow.rows.analysis import Analysis, has_rows
from kerasfleet.backends.tensorflow.rows.joins import COUNT, MEAN, ROWS, SAME, SUM, UNKNOWN, Join
from kerasfleet.backends.tensorflow.rows.splitting import Splitting
from kerasfleet.patching import Depth
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.keras_private import MASK_TAG


class Losses:
    """The methods `call`, `add` and `in_compiled` are hooks."""

    def __init__(self, splitting: Splitting, dialect: Keras3, step_reduction: str) -> None:
        self.seen = False
        self._splitting = splitting
        self._combiner = splitting.combiner
        self._dialect = dialect
        self._unknown_join: Join = SUM if step_reduction == "sum" else MEAN
        self._compiled = Depth()
        self._numbers = itertools.count()

    def in_compiled(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._compiled:
            return original(*args, **kwargs)

    def call(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        splitting, plan = self._splitting, self._splitting.plan
        if splitting.in_function or tf.executing_eagerly():
            return original(loss, *args, **kwargs)
        if self._dialect.is_container(loss):
            with splitting.in_compiled_loss:
                return original(loss, *args, **kwargs)
        number, name = next(self._numbers), f"the loss `{loss.name}`"
        proof = splitting.enter(name, (args, kwargs))
        with splitting.in_function:
            if number in plan.whole_losses - plan.unsendable_losses:
                return self._on_whole_batch(number, partial(original, loss), args, kwargs)
            value, join = self._on_own_rows(proof, original, loss, *args, **kwargs)
        if join is UNKNOWN:
            if splitting.at_top_level:
                plan.whole_losses.add(number)
            join = self._guess(value)
            splitting.claim(name.capitalize(), value, join, about_reduction=True)
        if join in (SUM, COUNT) and not self._compiled:
            return splitting.assume(value, join)  # The step may go on to divide it by its rows.
        return self._in_usual_form(value, join)

    def add(self, original: Any, layer: Any, losses: Any, **kwargs: Any) -> Any:
        def convert(value: Any) -> Any:
            if self._splitting.on_whole_batch or not self._combiner.is_local(value):
                return value
            if has_rows(value) and not self._dialect.sums_added_losses:
                return value
            join = self._guess(value)
            part = f"The loss that layer `{layer.name}` adds"
            self._splitting.claim(part, value, join, about_reduction=True)
            if self._is_exact() and join != ROWS:
                return self._splitting.assume(self._splitting.gatherer.total(value, join), SAME)
            # Keras sums it if it has rows. What it comes to is then an average, like the rest.
            return self._splitting.assume(self._combiner.as_mean(value, join), MEAN)

        self.seen = True
        return original(layer, tf.nest.map_structure(convert, losses), **kwargs)

    def _guess(self, value: Any) -> Join:
        join = self._combiner.guesses.join(value)
        return join if join in (ROWS, SAME, MEAN, SUM, COUNT) else self._unknown_join

    def _is_exact(self) -> bool:
        return self._splitting.plan.exact_losses and self._splitting.at_top_level

    def _on_whole_batch(self, number: int, loss: Any, args: Any, kwargs: Any) -> Any:
        splitting = self._splitting
        splitting.gatherer.forget()
        value = splitting.call_on_whole_batch(loss, args, kwargs)
        if self._combiner.is_local(value):
            splitting.plan.unsendable_losses.add(number)
        if value.shape.rank and has_rows(value):
            return splitting.assume(splitting.gatherer.own_rows(value), ROWS)
        return self._in_usual_form(value, SAME)

    def _on_own_rows(
        self, proof: Analysis, original: Any, loss: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, Join]:
        """The loss, and its join if that can be proven."""
        unreduced = []

        def note(call: Any, *args: Any, **kwargs: Any) -> Any:
            unreduced.append(call(*args, **kwargs))
            if type(loss) is getattr(self._dialect.keras.losses, "CTC", None):
                proof.assume(unreduced[-1], ROWS)  # It is, but its loops hide that.
            return unreduced[-1]

        with hooked(loss, "call", note):
            value = original(loss, *args, **kwargs)
        if (join := proof.join(value)) in (ROWS, SAME, MEAN, SUM, COUNT):
            return value, join
        reduces_as_usual = type(loss).__call__ is self._dialect.keras.losses.Loss.__call__
        if (
            reduces_as_usual
            and self._splitting.at_top_level
            and tf.is_symbolic_tensor(unreduced[0])
            and proof.join(unreduced[0]) == ROWS
            and (divisor := _divisor(loss, unreduced[0], *args, **kwargs)) is not None
            and proof.join(divisor) == SUM
        ):
            own = tf.stop_gradient(divisor) * self._combiner.active
            part = tf.math.divide_no_nan(own, self._combiner.collectives.sum(own[None])[0])
            return self._combiner.as_mean(scaled(value, part), SUM), MEAN
        return value, UNKNOWN

    def _in_usual_form(self, value: Any, join: Join) -> Any:
        """As a mean or a sum, like the step's other losses, so that they can be added."""
        splitting, combiner = self._splitting, self._combiner
        if join == ROWS:
            return splitting.assume(value, ROWS)
        self.seen = True
        if self._is_exact() and join is not SAME:
            value, join = splitting.gatherer.total(value, join), SAME
        if combiner.sums:
            return splitting.assume(scaled(value, combiner.weight_for(join)), SUM)
        return splitting.assume(combiner.as_mean(value, join), SAME if join is SAME else MEAN)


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
