"""Tracing a model as if it had no strategy, even if it was built in the scope of one."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.graph.patching import is_hooked
from kerasfleet.backends.tensorflow.host_views import borrow
from kerasfleet.batches.batch import Signature, pack
from kerasfleet.program import keras_private
from kerasfleet.program.building import untouched_zeros
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.layout import overrides
from kerasfleet.system.patching import Depth, replaced

_VARIABLE_ARGUMENTS = set(inspect.signature(tf.Variable.__init__).parameters)
_HOST = "/device:CPU:0"


def strategy_of(model: Any) -> Any:
    """The strategy in whose scope the model was built, or None."""
    with private.outside_any_scope():
        strategy = model.distribute_strategy
        return None if strategy is tf.distribute.get_strategy() else strategy


def build_in_scope(model: Any, dialect: Keras3, signature: Signature | None) -> None:
    """Builds a model of a strategy as fit() does; with no signature, its optimizer alone.

    A step of the user's own may train other weights, so it is left to build the optimizer.
    """
    optimizer = None if overrides(model, dialect, "train_step") else model.optimizer
    with private.outside_any_scope(), strategy_of(model).scope():
        if signature is not None:
            batch = [dialect.keras.KerasTensor(t.shape, t.dtype) for t in signature.types]
            with replaced(model, "optimizer", optimizer):
                keras_private.build_for(model, pack(signature.structure, batch))
        elif optimizer is not None:
            dialect.build_optimizer(optimizer, model.trainable_variables)


def _move(variables: list[Any], device: str) -> None:
    """Moves variables to a device. A function that has captured one would miss the move."""
    with tf.init_scope(), private.outside_any_scope(), tf.device(device):
        for variable in variables:
            if variable.handle.device != device:
                private.take_storage(variable, tf.Variable(variable.numpy(), trainable=False))


def _move_on_first_call(optimizer: Any, method: str, slots: list[Any], device: str) -> None:
    """XLA cannot reach a variable on another device, so a plain fit() needs its slots back."""

    def move_and_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_hooked(type(self), method):  # Then this is no trace of ours, of any model.
            vars(self).pop(method, None)
            _move(slots, device)
        return getattr(type(self), method)(self, *args, **kwargs)

    plain = tf.autograph.experimental.do_not_convert(move_and_call)
    vars(optimizer)[method] = types.MethodType(plain, optimizer)


class ModelScope:
    def __init__(self, model: Any, dialect: Keras3) -> None:
        self._strategy = strategy_of(model)
        self._dialect = dialect
        self._creating = Depth()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Inside this, a mirrored variable acts as its first copy, as when it is saved."""
        with (
            private.first_copies_only(when=lambda: not self._creating),
            tf.variable_creator_scope(self._create_variable),
        ):
            yield

    @contextlib.contextmanager
    def plain_optimizer(self, optimizer: Any) -> Iterator[None]:
        with self._optimizer_under(optimizer, tf.distribute.get_strategy()):
            yield

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        """Gives an optimizer slots that a later keras3::fit() can use too.

        The trainer has its own, so these wait on the host until the session applies the optimizer.
        Moving them off a GPU afterwards would be no use: TensorFlow keeps the memory that it frees.
        """
        slots: list[Any] = []

        def on_host(next_creator: Any, **arguments: Any) -> Any:
            with tf.device(_HOST):
                slots.append(next_creator(**arguments))
            return slots[-1]

        with self._eagerly(), self._optimizer_under(optimizer, tf.distribute.get_strategy()):
            home = self._device_of(variables)
            placed = tf.variable_creator_scope(on_host) if home else contextlib.nullcontext()
            with placed, untouched_zeros(self._dialect, borrow):
                self._dialect.build_optimizer(optimizer, variables)
        if home and slots:
            # A step reads a loss scale before it applies the optimizer.
            _move([slot for slot in slots if not slot.shape.rank], home)
            for name in {name for _, name in self._dialect.apply_methods()}:
                _move_on_first_call(optimizer, name, slots, home)

    def _device_of(self, variables: list[Any]) -> str | None:
        """The one device that holds these, unless it is the host or they are mirrored."""
        devices = set() if self._strategy else {variable.handle.device for variable in variables}
        device = devices.pop() if len(devices) == 1 else _HOST
        return None if device.endswith(_HOST) else device

    @contextlib.contextmanager
    def _optimizer_under(self, optimizer: Any, strategy: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self._dialect.optimizers_in(optimizer):
                stack.enter_context(keras_private.optimizer_under(part, strategy))
            yield

    @contextlib.contextmanager
    def _eagerly(self) -> Iterator[None]:
        scope = self._strategy.scope if self._strategy else contextlib.nullcontext
        with self._creating, tf.init_scope(), private.outside_any_scope(), scope():
            yield

    def _create_variable(self, next_creator: Any, **arguments: Any) -> Any:
        """Makes variables at once. If tf.function made them, it would trace twice."""
        value = arguments["initial_value"]
        if tf.is_symbolic_tensor(value):
            value = tf.get_static_value(value)
            if value is None:
                return next_creator(**arguments)
        known = {name: v for name, v in arguments.items() if name in _VARIABLE_ARGUMENTS}
        with self._eagerly():
            return tf.Variable(**{**known, "initial_value": value})
