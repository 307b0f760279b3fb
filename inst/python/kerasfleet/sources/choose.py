"""Picks the adapter for what the user gave as data."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.settings import Data
from kerasfleet.sources.arrays import Allocate, AllRows, Arrays
from kerasfleet.sources.generators import PythonIterator, RGenerator
from kerasfleet.sources.indexed import KerasDataset, RIndexed
from kerasfleet.sources.reader import Reader
from kerasfleet.sources.stream import Source, Stream
from kerasfleet.system.importing import import_late
from kerasfleet.wire.protocol import Kind


def kind_of_object(value: Any) -> str:
    """The kind of `Data` that a Python object is."""
    tf = sys.modules.get("tensorflow")  # Unless it has been imported, there is no dataset.
    if tf is not None and isinstance(value, tf.data.Dataset):
        return "dataset"
    if any(
        cls.__name__ in ("PyDataset", "Sequence") and "keras" in cls.__module__
        for cls in type(value).__mro__
    ):
        return "keras dataset"
    return "iterator" if isinstance(value, Iterator) else "arrays"


def make_generator_dataset(*arguments: Any) -> Any:
    if importlib.util.find_spec("tensorflow") is None:
        error = ArgumentError(
            "A dataset needs TensorFlow, which this Python lacks.",
            "Install it, or pass the generator itself as the data.",
        )
        return {"error": error.describe()}
    return import_late("sources.tf_data.generator_dataset").make_dataset(*arguments)


def open_stream(kind: Kind, data: Data, reader: Reader, allocate: Allocate) -> Stream:
    stride = data.steps if kind is Kind.TRAIN else None
    source = _source(data, data.take_value(), stride, reader, allocate)
    weights = {int(label): weight for label, weight in (data.class_weight or {}).items()}
    return Stream(reader, source, data.steps, weights or None, data.capped)


def _source(
    data: Data, value: Any, stride: int | None, reader: Reader, allocate: Allocate
) -> Source:
    match data.kind:
        case "generator":
            return RGenerator(value, reader)
        case "indexed":
            return RIndexed(value, data, stride, reader)
        case "iterator":
            return PythonIterator(value, reader)
        case "keras dataset":
            return KerasDataset(value, data.shuffle, stride, reader)
        case "dataset":
            # A bare generator_dataset() is read without tf.data, which would lose the batches
            # that it had read ahead when the run ended.
            if inlet := getattr(value, "kerasfleet_inlet", None):
                return RGenerator(inlet.source, reader, inlet.ahead)
            datasets = import_late("sources.tf_data.datasets")
            source: Source = datasets.TfDataset(value, data, stride, reader)
            return source
    return Arrays(AllRows(value, reader), data, stride, reader, allocate)


def split_off(training: Stream, validation: Data, fraction: float, reader: Reader) -> Stream:
    """Moves the last rows of arrays into a stream of their own."""
    arrays = training.source
    assert isinstance(arrays, Arrays)
    all_data = arrays.all_data
    cut = int(all_data.rows * (1.0 - fraction))
    if cut in (0, all_data.rows):
        raise ArgumentError(
            f"`validation_split = {fraction}` leaves no rows on one side of {all_data.rows}."
        )
    arrays.keep_rows(range(cut))
    rest = Arrays(arrays.all_rows, validation, None, reader, arrays.allocate)
    rest.keep_rows(range(cut, all_data.rows))
    return Stream(reader, rest, validation.steps, None, validation.capped)
