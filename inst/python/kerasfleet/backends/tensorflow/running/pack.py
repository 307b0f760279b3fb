"""Runs the step of a pack (see `program/packs.py`). A device's members take turns in it."""

from __future__ import annotations

import re
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from kerasfleet.arrays.values import Role
from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.backends.tensorflow.graph.collectives import Group
from kerasfleet.backends.tensorflow.running.library import Adaptation, Library
from kerasfleet.backends.tensorflow.running.printing import Printing
from kerasfleet.backends.tensorflow.running.step import Ran
from kerasfleet.backends.tensorflow.running.strategy import Strategy
from kerasfleet.feed.runs import RunQueue
from kerasfleet.program.packs import parts_of
from kerasfleet.wire.protocol import Kind, RunStep, Step, TensorType, Variable, Xla

_BATCHES = 64  # in one call; XLA would compile each other number anew
# Under XLA, these operations draw other numbers, skip a check, or are slow on a CPU.
_NOT_FOR_XLA = re.compile(r"Random|Gather|Assert|Check|Print|Conv|Pool|Resize|While")


def _xla_for(step: Step, is_strict: bool) -> Xla:
    """XLA is much faster for a small step, and is used wherever it changes only the rounding."""
    graph = tf.compat.v1.GraphDef.FromString(step.code)
    is_harmless = not any(_NOT_FOR_XLA.search(node.op) for node in queries.nodes(graph))
    return (step.xla or (Xla.AUTO if is_harmless else Xla.OFF)).under(is_strict)


class PackStep:
    """The first device has all members' variables, and each has a copy for one member's turn."""

    def __init__(self, step: Step, replicas: Strategy, queue: RunQueue, printing: Printing) -> None:
        self._step, self._queue, self._devices = step, queue, replicas.devices
        is_strict = replicas.deterministic and "GPU" in replicas.devices[0]
        seed = int(bool(step.raw_random) and replicas.deterministic)
        self._library = Library(step, Adaptation("ring", printing.redirect, is_strict, seed))
        self._logs_at, self._data_at = parts_of(step)
        self._stacked = {
            place: each
            for place, each in enumerate(step.captures)
            if isinstance(each, Variable) and each.per_row
        }
        self._written = [place for place, each in self._stacked.items() if each.key in step.writes]
        captures = list(step.captures)
        for place, each in self._stacked.items():
            one = TensorType(each.type.dtype, each.type.shape[1:])
            captures[place] = Variable(f"turn {each.key}", one, Role.SHARED, per_row=False)
        self._captures = list(map(replicas.capture, captures))
        for each in self._stacked.values():
            replicas.capture(each)
        self._variables = {place: replicas.first_copy(v.key) for place, v in self._stacked.items()}
        self._share = step.members // len(self._devices)
        self._xla = _xla_for(step, is_strict)
        self._graph: Any = None

    def close(self) -> None:
        self._queue.close()
        self._graph = None
        self._library.close()

    def skip(self) -> None:
        self._queue.get()

    def start(self, run: RunStep) -> Ran:
        self._queue.get()
        rows = np.array(self._queue.view(run.ticket, run.ticket.cells[0]))
        rows = rows.reshape(run.batches, self._step.members, -1)
        results = []
        for start in range(0, run.batches, _BATCHES):
            part = rows[start : start + _BATCHES]
            padded = np.pad(part, [(0, _BATCHES - len(part)), (0, 0), (0, 0)], constant_values=-1)
            outputs = self._call(tf.constant(padded))
            results += [[output[i] for output in outputs] for i in range(len(part) * bool(outputs))]
        return Ran(results, is_packed=False, good=None)

    def _call(self, rows: Any) -> list[Any]:
        if self._graph is not None:
            return list(self._graph(rows))
        function = tf.function(partial(self._on_devices, bool(self._xla)), autograph=False)
        self._graph = function.get_concrete_function(rows)
        try:
            return self._call(rows)
        except tf.errors.OpError:  # The members' variables are written last, so none has changed.
            if self._xla is not Xla.AUTO:
                raise
            self._graph, self._xla = None, Xla.OFF
            return self._call(rows)

    def _on_devices(self, compiles: bool, rows: Any) -> list[Any]:
        """Returns each prediction, by batch and member."""
        parts = []
        for number, device in enumerate(self._devices):
            own = slice(number * self._share, (number + 1) * self._share)
            values = {place: variable[own] for place, variable in self._variables.items()}
            captures = [copies[number] for copies in self._captures]
            turns = partial(self._turns, captures)
            with tf.device(device):
                function = tf.function(turns, jit_compile=compiles, autograph=False)
                parts.append(function(values, rows[:, own]))
        written, outputs = tf.nest.map_structure(lambda *its: tf.concat(its, 0), *parts)
        with tf.control_dependencies(written):
            for place, value in zip(self._written, written, strict=True):
                self._variables[place].assign(value)
        return [tf.experimental.numpy.swapaxes(output, 0, 1) for output in outputs]

    def _turns(self, captures: list[Any], values: dict[int, Any], rows: Any) -> Any:
        """Returns the written variables and the predictions of one device's members."""
        data = [self._read(captures, place) for place in range(self._data_at, len(captures))]
        predicts = self._step.kind is Kind.PREDICT
        types = self._library.output_types

        def one_batch(numbers: Any) -> list[Any]:
            batch = [tf.gather(array, numbers) for array in data]
            group = [tf.constant(0)] * len(fields(Group))
            outputs = self._library.call([*group, *batch, *captures[: self._logs_at]])
            for handle, log in zip(captures[self._logs_at : self._data_at], outputs, strict=False):
                tf.raw_ops.AssignVariableOp(resource=handle, value=log)
            return outputs if predicts else []

        def turn(member: Any) -> Any:
            for place, value in values.items():
                tf.raw_ops.AssignVariableOp(resource=captures[place], value=value[member])
            own = rows[:, member]
            count = tf.reduce_sum(tf.cast(own[:, 0] >= 0, tf.int32))

            def body(i: Any, kept: list[Any]) -> tuple[Any, list[Any]]:
                pairs = zip(kept, one_batch(own[i]), strict=True)
                return i + 1, [its.write(i, output) for its, output in pairs]

            shapes = (type_.shape[1:] for type_ in self._step.outputs)
            empty = [
                tf.TensorArray(dtype, _BATCHES, element_shape=shape)
                for dtype, shape in zip(types, shapes, strict=False)
            ]
            _, kept = tf.while_loop(lambda i, _: i < count, body, (0, empty), parallel_iterations=1)
            return [self._read(captures, p) for p in self._written], [its.stack() for its in kept]

        signature = [values[place].dtype for place in self._written], types * predicts
        members = tf.range(self._share)
        return tf.map_fn(turn, members, parallel_iterations=1, fn_output_signature=signature)

    def _read(self, captures: list[Any], place: int) -> Any:
        variable = self._step.captures[place]
        assert isinstance(variable, Variable)
        return tf.raw_ops.ReadVariableOp(resource=captures[place], dtype=variable.type.dtype)
