"""Proofs for code that treats each row alone, in operations for which there are no rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.rows.analysis import Analysis, Derivation, has_rows
from kerasfleet.backends.tensorflow.rows.joins import SAME, UNKNOWN, Join, Rows, Unknown
from kerasfleet.backends.tensorflow.rows.splitting import Splitting

# These layers of Keras go through sparse or ragged tensors, or look values up by row number.
# `tests/python/program/test_every_layer.py` compares each with a real split.
_KNOWN_LAYERS = (
    "CategoryEncoding",
    "ContrastLimitedAdaptiveHistogramEqualization",
    "Discretization",
    "HashedCrossing",
    "Hashing",
    "IntegerLookup",
    "StringLookup",
    "TextVectorization",
)


class RowWise:
    """The method `mapped` is a hook for tf.map_fn() and tf.vectorized_map()."""

    def __init__(self, splitting: Splitting, keras: Any) -> None:
        self._splitting = splitting
        self._classes = {getattr(keras.layers, name, None) for name in _KNOWN_LAYERS}

    def note_layer(self, layer: Any, inputs: Any, output: Any) -> None:
        """An output with a second open axis may be padded to the longest row of the batch."""
        if type(layer) not in self._classes or not tf.is_symbolic_tensor(output):
            return
        if not (output.shape.rank and has_rows(output) and output.shape[1:].is_fully_defined()):
            return
        sources, config = _tensors(inputs), layer.get_config()
        if callable(standardize := config.get("standardize")):
            sources = [standardize(source) for source in sources]
        if sources and not callable(config.get("split")):
            self._derive(output, sources, partial(_first_axis_of, sources))

    def mapped(self, original: Any, module: Any, fn: Any, elems: Any, *a: Any, **k: Any) -> Any:
        turns: list[tuple[Any, Any]] = []

        def noting(element: Any) -> Any:
            turns.append((element, fn(element)))
            return turns[-1][1]

        results = original(module, noting, elems, *a, **k)
        parts = [tf.nest.flatten(part) for part in (elems, *turns[-1], results)] if turns else []
        if parts and all(tf.is_symbolic_tensor(tensor) for part in parts for tensor in part):
            wholes, elements, outputs, stacked = parts
            for output, result in zip(outputs, stacked, strict=True):
                self._derive(result, wholes, partial(_of_map, wholes, elements, output))
        return results

    def _derive(self, tensor: Any, sources: Sequence[Any], infer: Any) -> None:
        if self._splitting.in_step and tensor.ref() not in {source.ref() for source in sources}:
            self._splitting.joins.assume(tensor, Derivation(sources, infer))


def _tensors(values: Any) -> list[Any]:
    flat = tf.nest.flatten(values)
    return flat if all(map(tf.is_symbolic_tensor, flat)) else []


def _first_axis_of(tensors: Sequence[Any], analysis: Analysis) -> Join:
    first, *others = map(analysis.join, tensors)
    fits = first is SAME or (isinstance(first, Rows) and first.axis == 0)
    return first if fits and all(other == first for other in others) else UNKNOWN


def _of_map(
    wholes: Sequence[Any], elements: Sequence[Any], output: Any, analysis: Analysis
) -> Join:
    """A function has made `output` from `elements`, which lie along the first axes of `wholes`."""
    if isinstance(rows := _first_axis_of(wholes, analysis), Rows):
        # It treats each row alone if it gives the same on all replicas for the same row.
        found = analysis.supposing((element, SAME) for element in elements).join(output)
        return rows if found is SAME else found if isinstance(found, Unknown) else UNKNOWN
    joins = list(map(analysis.join, wholes))
    if not all(join is SAME or (isinstance(join, Rows) and join.axis) for join in joins):
        return UNKNOWN
    inner = [join.at(join.axis - 1) if isinstance(join, Rows) else join for join in joins]
    found = analysis.supposing(zip(elements, inner, strict=True)).join(output)
    if isinstance(found, Rows):
        return found.at(found.axis + 1)
    return found if found is SAME or isinstance(found, Unknown) else UNKNOWN
