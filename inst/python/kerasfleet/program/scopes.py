"""Tracing a model as if it had no strategy, even if it was built in the scope of one."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import values_util

from kerasfleet.program.dialects import Keras3
from kerasfleet.program.patching import Depth, replaced

_VARIABLE_ARGUMENTS = set(inspect.signature(tf.Variable.__init__).parameters)


@contextlib.contextmanager
def outside_any_scope() -> Iterator[None]:
    """Sets aside a strategy whose scope the user's call is in."""
    graph = tf.compat.v1.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


def strategy_of(model: Any) -> Any:
    """The strategy in whose scope the model was built, or None."""
    with outside_any_scope():
        strategy = model.distribute_strategy
        return None if strategy is tf.distribute.get_strategy() else strategy


class ModelScope:
    def __init__(self, model: Any, dialect: Keras3) -> None:
        self._strategy = strategy_of(model)
        self._dialect = dialect
        self._creating = Depth()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Inside this, a mirrored variable acts as its first copy, as when it is saved."""
        with (
            replaced(values_util, "is_saving_non_distributed", lambda: not self._creating),
            tf.variable_creator_scope(self._create_variable),
        ):
            yield

    @contextlib.contextmanager
    def plain_optimizer(self, optimizer: Any) -> Iterator[None]:
        with self._optimizer_under(optimizer, tf.distribute.get_strategy()):
            yield

    def build_optimizer(self, optimizer: Any, variables: list[Any]) -> None:
        """Gives an optimizer slots that a later keras3::fit() can use too."""
        with self._eagerly(), self._optimizer_under(optimizer, tf.distribute.get_strategy()):
            self._dialect.build_optimizer(optimizer, variables)

    @contextlib.contextmanager
    def _optimizer_under(self, optimizer: Any, strategy: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self._dialect.optimizers_in(optimizer):
                stack.enter_context(replaced(part, "_distribution_strategy", strategy))
            yield

    @contextlib.contextmanager
    def _eagerly(self) -> Iterator[None]:
        scope = self._strategy.scope if self._strategy else contextlib.nullcontext
        with self._creating, tf.init_scope(), outside_any_scope(), scope():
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
