"""Picks the adapter for what the user gave as data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasfleet.batches.conform import Conformer
from kerasfleet.errors import ArgumentError, BatchError
from kerasfleet.protocol import Kind
from kerasfleet.sources.datasets import TfDataset
from kerasfleet.sources.generators import PythonIterator, Reader, RGenerator
from kerasfleet.sources.indexed import Arrays, KerasDataset, RIndexed
from kerasfleet.sources.stream import Source, Stream

_BATCH_SIZE = 32


@dataclass
class Data:
    """A source: `kind` says whether `value` is arrays, an R function's id or a Python object."""

    kind: str
    value: Any = None
    length: int = 0
    steps: int | None = None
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


def open_stream(name: str, kind: Kind, data: Data, conformer: Conformer) -> Stream:
    source = _source(data, Reader(name, conformer, kind is Kind.PREDICT))
    data.value = None  # The source alone holds it now, and lets go of it on R's thread.
    source.stride = data.steps if kind is Kind.TRAIN else None
    weights = {int(label): weight for label, weight in (data.class_weight or {}).items()}
    return Stream(name, source, data.steps, weights or None)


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
    parts = list(data.value)
    try:
        whole = reader.conformer.conform(parts, bare=len(parts) == 1)
    except BatchError as error:
        message = f"The {reader.name} data cannot be used. {error.message}"
        raise BatchError(message, *error.hints) from None
    return Arrays(whole, data.batch_size or _BATCH_SIZE, data.shuffle)


def split_off(training: Stream, validation: Data, fraction: float) -> Stream:
    """Moves the last rows of arrays into a stream of their own."""
    arrays = training.source
    assert isinstance(arrays, Arrays)
    whole = arrays.whole
    cut = int(whole.rows * (1.0 - fraction))
    if cut in (0, whole.rows):
        raise ArgumentError(
            f"`validation_split = {fraction}` leaves no rows on one side of {whole.rows}."
        )
    arrays.hold(whole.take(slice(cut)))
    rest = Arrays(whole.take(slice(cut, None)), validation.batch_size or _BATCH_SIZE, shuffle=False)
    return Stream("validation", rest, validation.steps, None)
