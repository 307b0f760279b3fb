"""Chooses the variables that a training step must leave finite."""

from __future__ import annotations

from typing import Any

from kerasfleet.program.dialects import Keras3
from kerasfleet.program.state import State
from kerasfleet.protocol import Kind, Step, Variable
from kerasfleet.values import Role, is_finite


def keys_to_watch(step: Step, model: Any, dialect: Keras3, state: State) -> tuple[str, ...]:
    """The weights that the step changes, and that are the same on all replicas.

    One that is not trained may be infinite by design, as a running maximum is at first. Gradients
    that an optimizer accumulates would spoil the weights only some steps later, so they count too.
    """
    if step.kind is not Kind.TRAIN:
        return ()
    trained = {f"model/{i}" for i, weight in enumerate(model.weights) if weight.trainable}
    optimizers = dialect.optimizers_in(model.optimizer)
    accumulates = any(getattr(each, "gradient_accumulation_steps", None) for each in optimizers)

    def must_stay_finite(key: str) -> bool:
        if key.startswith("model/"):
            return key in trained or is_finite(state.known[key])
        return accumulates and key.startswith("optimizer/")

    variables = (each for each in step.captures if isinstance(each, Variable))
    floats = (v.key for v in variables if "float" in v.type.dtype and v.role is Role.SHARED)
    return tuple(key for key in floats if key in step.writes and must_stay_finite(key))
