"""Keeps what a layer adds to a metric in its call(), which Keras's step on JAX would drop.

That step runs the model in one stateless scope and the loss in another, and takes the metrics'
variables from the second alone. Here they are handed from the first to the second.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kerasfleet.r_protocol.errors import ModelError
from kerasfleet.system.patching import replaced


class MetricsInCall:
    """`values` has the value of each metric's variable at the start of the step, by `id()`."""

    def __init__(self, model: Any, keras: Any, values: Mapping[int, Any]) -> None:
        self._model = model
        self._scope_class = keras.StatelessScope
        self._variables = list(model.metrics_variables)
        self._values = {id(variable): values[id(variable)] for variable in self._variables}
        self._in_call = False
        self._call_scope: Any = None  # the scope that the model's stateless_call() has opened
        self._updated: set[int] = set()  # anywhere in the step
        self._waiting: set[int] = set()  # updated in call(), and not yet handed on
        self._lost: set[int] = set()

    @contextlib.contextmanager
    def carrying(self) -> Iterator[None]:
        model, cls = self._model, self._scope_class
        call, compute_loss = model.stateless_call, model.stateless_compute_loss
        enter, add_update = cls.__enter__, cls.add_update

        def calling(*args: Any, **kwargs: Any) -> Any:
            self._in_call, self._call_scope = True, None
            try:
                return call(*args, **kwargs)
            finally:
                self._in_call = False

        def entering(scope: Any) -> Any:
            if self._in_call and self._call_scope is None:
                self._call_scope = scope
                for variable in self._variables:
                    add_update(scope, (variable, self._values[id(variable)]))
            return enter(scope)

        def updating(scope: Any, update: tuple[Any, Any]) -> None:
            self._note(scope, id(update[0]), update[1])
            add_update(scope, update)

        def computing_loss(
            trainable_variables: Any,
            non_trainable_variables: Any,
            metrics_variables: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            metrics = self._handed_on(metrics_variables)
            return compute_loss(
                trainable_variables, non_trainable_variables, metrics, *args, **kwargs
            )

        with (
            replaced(model, "stateless_call", calling),
            replaced(model, "stateless_compute_loss", computing_loss),
            replaced(cls, "__enter__", entering),
            replaced(cls, "add_update", updating),
        ):
            yield

    def refuse_if_lost(self, written: Collection[int]) -> None:
        """`written` has the `id()` of each variable for which the step returned a new value."""
        lost = self._lost | self._waiting | self._updated.difference(written)
        for metric in self._model.metrics:
            if not lost.isdisjoint(map(id, metric.variables)):
                raise ModelError(
                    f"The metric `{metric.name}` is updated where the step does not return its "
                    "state, so on JAX it would stay 0.",
                    "Update it in `compute_metrics()` or `compute_loss()`. A step of your own must "
                    "return the metrics' new variables.",
                )

    def _note(self, scope: Any, variable: int, value: Any) -> None:
        if variable not in self._values:
            return
        self._updated.add(variable)
        if self._in_call and scope is self._call_scope:
            self._values[variable] = value
            self._waiting.add(variable)
        elif self._in_call:  # such as in the body of a loop, from which no value can be taken
            self._lost.add(variable)

    def _handed_on(self, values: Any) -> list[Any]:
        waiting, self._waiting = self._waiting, set()
        pairs = zip(map(id, self._variables), values, strict=False)
        return [self._values[key] if key in waiting else value for key, value in pairs]
