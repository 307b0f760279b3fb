"""Gives each replica its own rows of the noise that one device would draw for the whole batch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph.collectives import Group
from kerasfleet.backends.tensorflow.rows.analysis import Analysis, Derivation
from kerasfleet.backends.tensorflow.rows.constants import NoProofError
from kerasfleet.backends.tensorflow.rows.joins import SAME, UNKNOWN, Count, Join, Rows, Unknown
from kerasfleet.backends.tensorflow.rows.rules.table import rows_in_shape
from kerasfleet.backends.tensorflow.rows.splitting import Splitting

# These make each value from a fixed part of the generator's stream, so they can start anywhere.
_CAN_SKIP = (
    "stateless_random_normal_v2",
    "stateless_random_uniform_int_v2",
    "stateless_random_uniform_v2",
)
_PHILOX = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
_PARAMETERS = ("alpha", "counts", "logits", "probs")  # the inputs that may differ by row

Arguments = Mapping[str, Any]
Draw = Callable[..., Any]  # It takes the arguments that are to be replaced.


@dataclass(frozen=True)
class _Place:
    """Where the `own` entries of a replica lie among the `whole` ones of an axis of rows."""

    own: Any
    whole: Any
    first: Any  # within each stacked batch
    stacked: int

    @classmethod
    def of(cls, own: Any, stacked: int, group: Group) -> _Place:
        own, rows, total, start = (
            tf.cast(number, tf.int64)
            for number in (own, tf.maximum(group.rows, 1), group.total, group.start)
        )
        return cls(own, own * total // rows, own // stacked * start // rows, stacked)

    def indices(self) -> Any:
        starts = tf.range(self.stacked, dtype=tf.int64) * (self.whole // self.stacked) + self.first
        return tf.reshape(starts[:, None] + tf.range(self.own // self.stacked), [-1])

    def spread(self, parameter: Any, axis: int) -> Any:
        """The whole batch's form of a parameter. Other replicas' rows repeat this one's first."""
        sources = tf.scatter_nd(self.indices()[:, None], tf.range(self.own), self.whole[None])
        return tf.gather(parameter, sources, axis=axis)


class Noise:
    """The method `draw` is a hook for the functions in `private.noise_functions`."""

    def __init__(self, splitting: Splitting) -> None:
        self._splitting = splitting

    def draw(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        splitting = self._splitting
        if not splitting.in_step:
            return function(*args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        shape = _shape_of_draw(given)
        static = tf.zeros(shape, tf.bool).shape
        if (rows := self._rows_for(shape, static)) is None:
            return function(*args, **kwargs)

        def draw(**changes: Any) -> Any:
            drawn = function(**{name: changes.get(name, value) for name, value in given.items()})
            splitting.settled.add(drawn.op)
            return drawn

        by_row = _parameters_by_row(given, rows.axis - len(static))
        place = _Place.of(shape[rows.axis], rows.count.stacked, splitting.combiner.group)
        if "seed2" in given and not (given["seed"] or given["seed2"]):
            own = draw()  # With no seed at all, any draw is as good as one device's.
        elif function.__name__ in _CAN_SKIP and _is_one_stretch(given, rows):
            own = _by_skipping(draw, given, tf.cast(shape, tf.int64), place)
        else:
            is_of_rows = tf.range(len(static)) == rows.axis
            whole = tf.where(is_of_rows, tf.cast(place.whole, shape.dtype), shape)
            spread = {name: place.spread(given[name], axis) for name, axis in by_row.items()}
            own = tf.gather(draw(shape=whole, **spread), place.indices(), axis=rows.axis)
        checked = _if_drawn_right(given, shape, rows, by_row)
        return splitting.joins.assume(tf.ensure_shape(own, static), checked)

    def _rows_for(self, shape: Any, static: Any) -> Rows | None:
        """Inside a loop, the join of a shape is only known once the loop has been traced."""
        if static.rank is None or None not in static.as_list():
            return None
        join = self._splitting.joins.join(shape)
        if isinstance(join, Unknown):
            may_guess = self._splitting.has_word or not self._splitting.at_top_level
            return Rows(static.as_list().index(None), Count()) if may_guess else None
        with contextlib.suppress(NoProofError):
            return rows_in_shape(shape, join)
        return None


def _shape_of_draw(given: Arguments) -> Any:
    if "shape" in given:
        return tf.convert_to_tensor(given["shape"])
    return tf.stack([tf.shape(given["logits"])[0], tf.cast(given["num_samples"], tf.int32)])


def _parameters_by_row(given: Arguments, axis: int) -> dict[str, int]:
    """The axis of rows of each parameter that has one. `axis` counts from the draw's last."""
    shapes = {name: given[name].shape for name in _PARAMETERS if tf.is_tensor(given.get(name))}
    return {
        name: len(shape) + axis
        for name, shape in shapes.items()
        if (shape.rank or 0) >= -axis and shape[axis] is None
    }


def _is_one_stretch(given: Arguments, rows: Rows) -> bool:
    """Whether a replica's values follow each other in a stream that can be skipped through."""
    algorithm = tf.get_static_value(tf.convert_to_tensor(given["alg"]))
    return (rows.axis, rows.count.stacked) == (0, 1) and algorithm in _PHILOX


def _by_skipping(draw: Draw, given: Arguments, shape: Any, place: _Place) -> Any:
    """Draws no other replica's values. Each tick of Philox's counter gives 16 bytes."""
    dtype = tf.as_dtype(given["dtype"]) if "dtype" in given else given["minval"].dtype
    per_tick = 16 // max(4, dtype.size)
    before = place.first * tf.reduce_prod(shape[1:])
    ticks, unwanted = before // per_tick, before % per_tick
    counter = tf.bitcast(given["counter"], tf.int64) + ticks * tf.constant([1, 0], tf.int64)
    length = unwanted + tf.reduce_prod(shape)
    stream = draw(shape=length[None], counter=tf.bitcast(counter, tf.uint64))
    return tf.reshape(stream[unwanted:], shape)


def _if_drawn_right(
    given: Arguments, shape: Any, drawn: Rows, by_row: Mapping[str, int]
) -> Derivation:
    """The join of noise that was `drawn` for those rows, if its arguments have just those."""
    others = {n: t for n, t in given.items() if n != "shape" and tf.is_symbolic_tensor(t)}

    def fits(join: Join, axis: int) -> bool:
        return isinstance(join, Rows) and (join.axis, join.count.stacked) == (
            axis,
            drawn.count.stacked,
        )

    def infer(analysis: Analysis) -> Join:
        for name, tensor in others.items():
            join = analysis.join(tensor)
            if not (fits(join, by_row[name]) if name in by_row else join is SAME):
                return UNKNOWN
        with contextlib.suppress(NoProofError):
            if fits(rows := rows_in_shape(shape, analysis.join(shape)), drawn.axis):
                return rows
        return UNKNOWN

    return Derivation([shape, *others.values()], infer)
