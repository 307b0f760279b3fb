"""The TensorFlow backend in the session; `program/backend.py` says what each method is for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from kerasfleet.arrays.values import Array
from kerasfleet.backends.tensorflow import private, probing
from kerasfleet.backends.tensorflow.op_libraries import loaded_op_libraries
from kerasfleet.backends.tensorflow.tracing.scopes import strategy_of
from kerasfleet.backends.tensorflow.tracing.tracer import Tracer
from kerasfleet.backends.tensorflow.variables import SessionVariables, first_copy
from kerasfleet.program import keras_private
from kerasfleet.program.backend import Inputs, SessionDevices, Target
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.kept import Kept
from kerasfleet.program.state import State
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.sources.randomness import Shared, of_python
from kerasfleet.wire.protocol import Start, Step, Variable


class Session:
    title = "TensorFlow"
    exact_shapes = narrows = False
    can_keep_to_loopback = False  # TensorFlow's server ignores the address that it is given.
    open_port_risk = "run any code as you, with no password"

    def __init__(self, model: Any, dialect: Keras3) -> None:
        self.variables = SessionVariables(dialect)
        self._model = model
        self._dialect = dialect
        self.builds_first = dialect.builds_first_in_a_scope and strategy_of(model) is not None
        stored = map(dialect.storage, model.weights[:1] if model.built else [])
        private.check([first_copy(v) for v in stored if first_copy(v) is not v])
        with private.outside_any_scope(), self.on_host():
            keras_private.check_tensor_tags(dialect.keras)
        if strategy_of(model) and getattr(model, "optimizer", None):
            keras_private.check_optimizer_strategy(dialect.optimizers_in(model.optimizer)[-1])

    def devices(self) -> SessionDevices:
        gpus: list[str] = []
        part_mb = None
        for card in tf.config.get_visible_devices("GPU"):
            parts = tf.config.get_logical_device_configuration(card) or [None]
            gpus += [_short_name(card.name)] * len(parts)
            part_mb = parts[0].memory_limit if len(parts) > 1 else part_mb
        strategy = strategy_of(self._model)
        return SessionDevices(
            gpus=tuple(gpus),
            scope=tuple(map(_short_name, strategy.extended.worker_devices)) if strategy else (),
            start=Start(
                devices=(),
                backend="tensorflow",
                deterministic=private.is_deterministic(),
                tf32=tf.config.experimental.tensor_float_32_execution_enabled(),
                op_libraries=loaded_op_libraries(),
                part_mb=part_mb,
            ),
            present=lambda: [_short_name(each.name) for each in tf.config.list_logical_devices()],
            determinism=_determinism(),
        )

    def secured(self, start: Start, key: bytes, host: str, folder: str) -> Start:
        return start

    def tracer(self, state: State, target: Target, notices: Notices, exports: Kept[Any]) -> Tracer:
        return Tracer(self._model, self._dialect, state, target, notices, exports)

    def describe(self) -> str:
        facts = {
            "GPUs": bool(tf.config.get_visible_devices("GPU")),
            "determinism": private.is_deterministic(),
            "a strategy": strategy_of(self._model) is not None,
        }
        return " with ".join([f"TensorFlow {tf.__version__}", *filter(facts.get, facts)])

    def digest(self, step: Step) -> str | None:
        return probing.digest(step)

    def member_bytes(self, step: Step) -> int:
        """The members take turns, so only their variables add up."""
        return sum(each.type.nbytes for each in step.captures if isinstance(each, Variable))

    def run_on_host(self, step: Step, inputs: Sequence[Inputs]) -> list[dict[str, Array]]:
        return [probing.run_on_host(step, each) for each in inputs]

    def random_streams(self) -> dict[str, Shared]:
        seeds = private.source_of_operation_seeds()
        return {"tensorflow": of_python(seeds)} if seeds else {}

    def as_tensor(self, array: Array) -> Any:
        return tf.constant(array, tf.string if array.dtype == object else None)

    def gradients(self, loss: Callable[[], Any], variables: Sequence[Any]) -> list[Any]:
        with tf.GradientTape() as tape:
            value = loss()
        found = tape.gradient(value, list(map(self._dialect.storage, variables)))
        return [None if each is None else tf.convert_to_tensor(each) for each in found]

    def on_host(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = tf.device("CPU")
        return scope


def _short_name(name: str) -> str:
    """Shortens TensorFlow's full name of a device to a form such as "GPU:0"."""
    return ":".join(name.split(":")[-2:])


def _determinism() -> Any:
    """Op determinism holds for the whole process, where random operations then need a seed."""
    if private.is_deterministic():
        return contextlib.nullcontext
    return private.determinism if private.has_global_seed() else None
