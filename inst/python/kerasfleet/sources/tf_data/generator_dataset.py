"""generator_dataset(): a tf.data dataset whose batches R's main thread pushes in.

The dataset's threads never call R. They mark their `Inlet` as `wanted`, and the `Filler` of the
run that reads the dataset fills it. Each run has its own `Filler`, so the end of a run inside
another does not stop the outer one's batches.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.batches.batch import Batch, Layout, Signature, pack
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.leaves import show_shape
from kerasfleet.batches.matching import split_parts
from kerasfleet.batches.origins import mark_within_r
from kerasfleet.r_protocol.errors import BatchError
from kerasfleet.r_protocol.requests import Draw, FromR
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.system.patching import Depth, definers, replaced

_UNFED = (
    "Nothing feeds this generator_dataset(). Pass it to fit_distributed(), "
    "evaluate_distributed() or predict_distributed(); elsewhere, iter_next() can "
    "inspect its first {} batches."
)


class Inlet:
    """The way by which one R generator's batches enter a dataset.

    `source` is the id under which R keeps the generator, and `first` its first batches.
    """

    def __init__(self, source: str, first: Sequence[Any]) -> None:
        self.source = source
        self.ahead: deque[Any] = deque(copy.deepcopy(list(first)))  # No thread may hold R's memory.
        self.wanted = False
        self.drawn = len(first)
        self.mark = f"<kerasfleet {source}>"  # finds it in the graph of any dataset built on it
        self._fillers: list[Filler] = []  # the open ones; the last to have asked comes last
        self._changed = threading.Condition()
        self._conformer = Conformer(Layout(), allow_na=True)
        batches = [self._conform(raw) for raw in first if raw is not None]
        if not batches:
            raise BatchError("The generator ended before its first batch.")
        self._signature = Signature(batches[0].structure, batches[0].types)
        for batch in map(self._with_first_floats, batches):
            if self._signature.resembles(batch):
                self._signature = self._signature.widened(batch)
        for raw in first:
            self._element(raw)

    def dataset(self, prefetch: int) -> Any:
        specs = [tf.TensorSpec(type_.shape, type_.dtype) for type_ in self._signature.types]
        signature = pack(self._signature.structure, specs)
        dataset = tf.data.Dataset.from_generator(
            self._generate, output_signature=signature, args=(self.mark,)
        )
        return dataset.prefetch(prefetch)

    def attach(self, filler: Filler) -> None:
        with self._changed:
            self._fillers = [*(other for other in self._fillers if other is not filler), filler]

    def detach(self, filler: Filler) -> None:
        """Ends the iterators that `filler` has fed."""
        with self._changed:
            self._fillers = [other for other in self._fillers if other is not filler]
            self.wanted = False  # Any other iterator says so again when it wakes.
            self._changed.notify_all()

    def fill(self, raw: Any) -> None:
        self.drawn += 1
        self._element(raw)  # A bad batch is an error here, on R's thread, where it can be told.
        with self._changed:
            self.ahead.append(copy.deepcopy(raw))
            self.wanted = False
            self._changed.notify_all()

    def _conform(self, raw: Any) -> Batch:
        """R's logicals become floats, so that the functions of a pipeline can compute with them."""
        return self._conformer.conform(split_parts(mark_within_r(raw), any_length=True)).adapted()

    def _with_first_floats(self, batch: Batch) -> Batch:
        """A dataset's types are fixed, so all floats get the width that the first batch had."""
        if batch.structure != self._signature.structure:
            return batch
        types = (
            replace(type_, dtype=first) if "float" in first and "float" in type_.dtype else type_
            for type_, first in zip(batch.types, self._signature.dtypes, strict=True)
        )
        return replace(batch, types=tuple(types))

    def _element(self, raw: Any) -> Any:
        if raw is None:
            return None
        batch, signature = self._with_first_floats(self._conform(raw)), self._signature
        if not signature.accepts(batch):
            shapes = ", ".join(
                f"{t.dtype} {show_shape(a.shape)}"
                for t, a in zip(batch.types, batch.arrays, strict=True)
            )
            first = ", ".join(f"{t.dtype} {show_shape(t.shape)}" for t in signature.types)
            raise BatchError(
                f"It holds {shapes}, but the dataset's first batches gave it {first}.",
                "An axis may vary if it does so within the first `prefetch` batches.",
            )
        pairs = zip(batch.arrays, signature.dtypes, strict=True)
        return pack(
            signature.structure, [np.array(a, object if d == "string" else d) for a, d in pairs]
        )

    def _generate(self, _mark: bytes) -> Iterator[Any]:
        # TensorFlow does not say whose iterator this is. It is taken for the latest run's,
        # unless the user's code is waiting for an iterator of its own just now.
        fillers = self._fillers
        fed = fillers and not any(filler.is_inspected for filler in fillers)
        for raw in self._batches_from(fillers[-1]) if fed else list(self.ahead):
            if raw is None:
                return
            yield self._element(raw)
        if not fed:
            raise RuntimeError(_UNFED.format(len(self.ahead)))

    def _batches_from(self, filler: Filler) -> Iterator[Any]:
        while True:
            with self._changed:
                while filler in self._fillers and not self.ahead:
                    self.wanted = True
                    self._changed.wait(0.05)
                if filler not in self._fillers:
                    return
                raw = self.ahead.popleft()
            yield raw


class Filler:
    """Feeds the generator_dataset()s that one dataset is built on, for one run."""

    def __init__(self, dataset: Any, inlets: Mapping[str, Inlet]) -> None:
        self._inlets = _inlets_of(dataset, list(inlets.values()))
        self._inspecting = Depth()

    @property
    def has_inlets(self) -> bool:
        return bool(self._inlets)

    @property
    def sources(self) -> list[str]:
        """The ids of the R generators."""
        return [inlet.source for inlet in self._inlets]

    @property
    def is_inspected(self) -> bool:
        """Whether R's thread is waiting for some iterator, and so cannot feed it."""
        return bool(self._inspecting)

    @contextlib.contextmanager
    def noticing_inspection(self) -> Iterator[None]:
        """A callback may call iter_next() on a dataset that the run is reading."""

        def noting(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def method(iterator: Any) -> Any:
                is_r = threading.current_thread() is threading.main_thread()
                with self._inspecting if is_r else contextlib.nullcontext():
                    return original(iterator)

            return method

        with contextlib.ExitStack() as stack:
            for name in ("__next__", "get_next") if self._inlets else ():
                for cls in definers(tf.data.Iterator, name):
                    if name in vars(cls):
                        stack.enter_context(replaced(cls, name, noting(vars(cls)[name])))
            yield

    def claim(self) -> None:
        """Call before asking for a batch: an iterator that begins from now on is this run's."""
        for inlet in self._inlets:
            inlet.attach(self)

    def serve(self, name: str) -> Routine[None]:
        for inlet in self._inlets:
            if inlet.wanted:
                yield Draw(drawn := FromR(), inlet.source, name, inlet.drawn + 1)
                inlet.fill(drawn.take())

    def close(self) -> None:
        while self._inlets:
            self._inlets.pop().detach(self)


def graph_of(dataset: Any) -> bytes:
    """Empty for a dataset that has none."""
    try:
        graph: bytes = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        ).numpy()
    except tf.errors.OpError:
        return b""
    return graph


def _inlets_of(dataset: Any, inlets: list[Inlet]) -> list[Inlet]:
    """Only the graph shows them all, such as one that an interleaved function has captured.

    Without a graph all are taken, since to feed too many does little harm.
    """
    graph = graph_of(dataset) if inlets else b""
    return [inlet for inlet in inlets if not graph or inlet.mark.encode() in graph]


def _refusing_keras(dataset: Any, text: str) -> Any:
    """Keras's own fit() would otherwise train on the batches that are there to be inspected."""

    def iterate(self: Any) -> Any:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            in_keras = frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
            if in_keras and frame.f_code.co_name in ("fit", "evaluate", "predict"):
                raise RuntimeError(text)
        return super(cls, self).__iter__()

    cls: Any = type("GeneratorDataset", (type(dataset),), {"__iter__": iterate})
    dataset.__class__ = cls
    return dataset


def make_dataset(
    source: str, first: Sequence[Any], prefetch: int, inlets: MutableMapping[str, Inlet]
) -> dict[str, Any]:
    """The dataset, or the error for R to raise. R keeps the `inlets`, as weak references."""
    try:
        inlet = inlets[source] = Inlet(source, first)
    except BatchError as error:
        message = f"The generator's first batches cannot be used. {error.message}"
        return {"error": BatchError(message, *error.hints).describe()}
    dataset = _refusing_keras(inlet.dataset(prefetch), _UNFED.format(len(first)))
    dataset.kerasfleet_inlet = inlet
    return {"dataset": dataset}
