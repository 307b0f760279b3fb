"""A tf.data dataset, iterated on a helper thread while R's thread serves any R code in it."""

from __future__ import annotations

import contextlib
import enum
import math
import queue
import threading
import time
from collections import deque
from typing import Any

import tensorflow as tf

from kerasfleet.arrays import bundles
from kerasfleet.batches.batch import Batch
from kerasfleet.batches.origins import map_leaves, mark_tensor
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.r_protocol.settings import Data
from kerasfleet.sources.pending import CALLER_THREAD
from kerasfleet.sources.reader import Drawn, Reader
from kerasfleet.sources.stream import MarksOf, Source, token_of
from kerasfleet.sources.tf_data.bulk import BulkReader, can_read_in_bulk
from kerasfleet.sources.tf_data.generator_dataset import Filler, graph_of

_POLL = 0.001  # The main thread serves one call of R each time that it wakes.
_CLOSE_SECONDS = 5
_FEWEST_IN_BULK = 4
_CALLS_OF_A_GENERATOR = 3  # from_generator() calls Python to begin, to draw and to end.


class _Order(enum.Enum):
    """For the helper thread. Any other order is a number of batches to read."""

    START_OVER = enum.auto()
    CLOSE = enum.auto()


def _nodes(graph: bytes) -> list[Any]:
    parsed = tf.compat.v1.GraphDef.FromString(graph)
    return [*parsed.node, *(node for each in parsed.library.function for node in each.node_def)]


def _check_dense(dataset: Any, name: str) -> None:
    for spec in tf.nest.flatten(dataset.element_spec):
        if isinstance(spec, tf.SparseTensorSpec | tf.RaggedTensorSpec):
            kind = "sparse" if isinstance(spec, tf.SparseTensorSpec) else "ragged"
            raise ArgumentError(
                f"The {name} dataset yields {kind} tensors, and only dense ones can be split "
                "over replicas.",
                "Make them dense with dataset_map(), or use dataset_padded_batch().",
            )


class TfDataset(Source):
    def __init__(self, dataset: Any, data: Data, stride: int | None, reader: Reader) -> None:
        self.stride = stride
        if not reader.preprocesses:
            _check_dense(dataset, reader.name)
        size = int(dataset.cardinality())
        if size == tf.data.INFINITE_CARDINALITY and data.steps is None:
            raise ArgumentError(
                f"The {reader.name} dataset never ends, so the number of its steps must be given."
            )
        self.length = size if size > 0 else None
        self._dataset = dataset
        self._reader = reader
        self._filler = Filler(dataset, data.inlets)
        self._resources = contextlib.ExitStack()
        self._orders: queue.SimpleQueue[_Order | int] = queue.SimpleQueue()
        self._has_read = threading.Event()
        self._waiting: deque[Any] = deque()  # read, and not yet returned; None is the end
        self._error: Exception | None = None  # raised by the dataset after the waiting batches
        self._thread: threading.Thread | None = None
        self._bulk: BulkReader | None = None
        self._is_small = True  # whether the latest batch was small enough for a bundle
        self._used = 0  # batches from the present iterator

    @property
    def waiting(self) -> int:
        return sum(raw is not None for raw in list(self._waiting))

    @property
    def fixed_rows(self) -> int | None:
        specs = tf.nest.flatten(self._dataset.element_spec)
        rows = {
            spec.shape[0] for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank
        }
        return rows.pop() if len(rows) == 1 else None

    def marks(self, marks_of: MarksOf) -> list[str]:
        """A pipeline's fingerprint covers its operations and its arrays, but not its seeds.

        Nor does it cover code that the pipeline calls, so that must be a known generator's.
        """
        of_generators = [marks_of(source) for source in self._filler.sources]
        graph = graph_of(self._dataset)
        calls = sum(node.op.endswith("PyFunc") for node in _nodes(graph)) if graph else math.inf
        with contextlib.suppress(tf.errors.OpError):
            if all(of_generators) and calls <= _CALLS_OF_A_GENERATOR * len(of_generators):
                firsts = [marks[0] for marks in of_generators if marks]
                mark = " ".join([str(self._dataset.fingerprint().numpy()), *firsts])
                return [mark, *token_of(self._dataset)]
        return token_of(self._dataset)

    def begin(self, epoch: int) -> Routine[None]:
        if self._thread is None:
            self._resources.enter_context(self._filler.noticing_inspection())
            self._thread = threading.Thread(target=self._serve, name=CALLER_THREAD, daemon=True)
            self._thread.start()
            self._resources.callback(self._end_thread, self._thread)
        if not self.stride:
            self._start_over()
        yield from ()

    def draw(self, epoch: int, step: int, number: int, most: int = 1) -> Routine[Drawn | None]:
        # An R generator's error breaks the reading off, and would drop the batches before it.
        raw = yield from self._next(1 if self._filler.has_inlets else most)
        if raw is None and not step and self._used:  # The dataset ended just with the last epoch.
            self._start_over()
            raw = yield from self._next()
        if raw is None:
            self._start_over()
            return None
        self._used += 1
        if self._reader.preprocesses:
            return self._reader.from_tensors(raw)
        drawn = self._reader.from_python(raw)
        if not self._waiting:
            self._is_small = isinstance(drawn, Batch) and drawn.size < bundles.SMALL_BATCH
        return drawn

    def end(self) -> Routine[None]:
        if not self.stride and self._used == self.length:
            yield from self._next()  # A cache is only kept once its end has been seen.

    def close(self) -> None:
        self._filler.close()  # First, since the dataset's threads may be waiting for a batch.
        self._resources.close()

    def _end_thread(self, thread: threading.Thread) -> None:
        self._orders.put(_Order.CLOSE)
        deadline = time.monotonic() + _CLOSE_SECONDS
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(_POLL)  # The dataset's prefetching may have to finish a call of R.

    def _start_over(self) -> None:
        self._orders.put(_Order.START_OVER)
        self._waiting.clear()
        self._used, self._error = 0, None

    def _next(self, most: int = 1) -> Routine[Any]:
        """Unless a batch is waiting, has the helper thread read up to `most`."""
        if not self._waiting and self._error is None:
            self._filler.claim()
            self._has_read.clear()
            self._orders.put(most)
            yield from self._serve_r_meanwhile()
        if not self._waiting and self._error is not None:
            raise self._error
        return self._waiting.popleft()

    def _serve_r_meanwhile(self) -> Routine[None]:
        began = yielded_at = time.monotonic()
        while True:
            yield from self._filler.serve(self._reader.name)
            if self._has_read.wait(_POLL):
                return
            if time.monotonic() > yielded_at + 0.05:
                yield Wait(f"the {self._reader.name} dataset", began)
                yielded_at = time.monotonic()

    def _serve(self) -> None:
        """The iterator lives and dies here, since freeing it waits for its threads."""
        iterator = None
        while (order := self._orders.get()) is not _Order.CLOSE:
            if order is _Order.START_OVER:
                iterator = None
                continue
            try:
                if iterator is None:
                    iterator = iter(self._dataset)
                self._read(iterator, order)
            except Exception as error:
                self._error = RuntimeError(getattr(error, "message", str(error)))
            self._has_read.set()

    def _read(self, iterator: Any, most: int) -> None:
        spec = self._dataset.element_spec
        if most >= _FEWEST_IN_BULK and self._is_small and can_read_in_bulk(spec):
            self._bulk = self._bulk or BulkReader(spec)
            for raw in self._bulk.read(iterator, most):
                self._waiting.append(raw)
        else:
            raw = next(iterator, None)
            self._waiting.append(raw if self._reader.preprocesses else map_leaves(mark_tensor, raw))
