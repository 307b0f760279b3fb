"""Chooses the variables that a training step must leave finite."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kerasfleet.arrays.values import Role, is_finite
from kerasfleet.program.backend import Traced
from kerasfleet.program.state import State
from kerasfleet.wire.protocol import Kind, Step, Variable


def loss_scale_of(model: Any) -> Any:
    """The variable, or None. Keras 2 has none by this name, and never lowers its scale below 1."""
    return getattr(model.optimizer, "dynamic_scale", None)


def with_watched_variables(traced: Traced, model: Any, state: State) -> Step:
    """The step, with the keys of all that the trainer can watch for values that are not finite."""
    if traced.step.kind is not Kind.TRAIN:
        return traced.step
    variables = loss_scale_of(model), getattr(traced.loss_tracker, "total", None)
    scale, loss = ("" if its is None else state.key_of(its) for its in variables)
    watched = _keys_to_watch(traced.step, model, state)
    return replace(traced.step, watched=watched, scale=scale, loss=loss)


def _keys_to_watch(step: Step, model: Any, state: State) -> tuple[str, ...]:
    """The training state that the step changes, and that is the same on all replicas.

    A variable that is not trained may be infinite by design, as a running maximum is at first.
    """
    trained = {f"model/{i}" for i, weight in enumerate(model.weights) if weight.trainable}

    def must_stay_finite(key: str) -> bool:
        if key in trained or key.startswith("optimizer/"):
            return True
        return not key.startswith("metric/") and is_finite(state.known[key])

    variables = (each for each in step.captures if isinstance(each, Variable))
    floats = (v.key for v in variables if "float" in v.type.dtype and v.role is Role.SHARED)
    return tuple(key for key in floats if key in step.writes and must_stay_finite(key))
