"""Picks the adapter for what the user gave as data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasfleet.errors import ArgumentError, BatchError
from kerasfleet.protocol import Kind
from kerasfleet.sources.datasets import TfDataset
from kerasfleet.sources.generators import PythonIterator, RGenerator
from kerasfleet.sources.indexed import Arrays, KerasDataset, RIndexed
from kerasfleet.sources.reader import Reader
from kerasfleet.sources.stream import Source, Stream


@dataclass
class Data:
    """A source: `kind` says whether `value` is arrays, an R function's id or a Python object."""

    kind: str
    value: Any = None
    length: int = 0
    steps: int | None = None
    capped: bool = False  # whether `steps` is Keras's limit, where the user gave none
    batch_size: int | None = None
    shuffle: bool = False
    class_weight: Mapping[str, float] | None = None


def kind_of_object(value: Any) -> str:
    """The kind of `Data` that a Python object is."""
    if isinstance(value, tf.data.Dataset):
        return "dataset"
    if any(
        cls.__name__ in ("PyDataset", "Sequence") and "keras" in cls.__module__
        for cls in type(value).__mro__
    ):
        return "keras dataset"
    return "iterator" if isinstance(value, Iterator) else "arrays"


def open_stream(kind: Kind, data: Data, reader: Reader) -> Stream:
    source = _source(data, reader)
    data.value = None  # The source alone holds it now, and lets go of it on R's thread.
    source.stride = data.steps if kind is Kind.TRAIN else None
    weights = {int(label): weight for label, weight in (data.class_weight or {}).items()}
    return Stream(reader.name, source, data.steps, weights or None, data.capped)


def _source(data: Data, reader: Reader) -> Source:
    match data.kind:
        case "generator":
            return RGenerator(data.value, reader)
        case "indexed":
            return RIndexed(data.value, data.length, data.steps, reader)
        case "iterator":
            return PythonIterator(data.value, reader)
        case "keras dataset":
            return KerasDataset(data.value, data.shuffle, reader)
        case "dataset":
            # With nothing composed on it, no batch need be lost to reading ahead.
            if feeder := getattr(data.value, "kerasfleet_feeder", None):
                return RGenerator(feeder.source, reader, feeder.ahead)
            return TfDataset(data.value, reader, data.steps is not None)
    try:
        whole = reader.whole(data.value)
    except BatchError as error:
        message = f"The {reader.name} data cannot be used. {error.message}"
        raise BatchError(message, *error.hints) from None
    return Arrays(whole, range(whole.rows), data.batch_size, data.steps, data.shuffle, reader)


def split_off(training: Stream, validation: Data, fraction: float, reader: Reader) -> Stream:
    """Moves the last rows of arrays into a stream of their own."""
    arrays = training.source
    assert isinstance(arrays, Arrays)
    whole = arrays.whole
    cut = int(whole.rows * (1.0 - fraction))
    if cut in (0, whole.rows):
        raise ArgumentError(
            f"`validation_split = {fraction}` leaves no rows on one side of {whole.rows}."
        )
    arrays.hold(range(cut))
    rows = range(cut, whole.rows)
    rest = Arrays(whole, rows, validation.batch_size, validation.steps, False, reader)
    return Stream(reader.name, rest, validation.steps, None, validation.capped)
