"""Which of a model's weights were *set*, by training or loading, and not merely drawn at random.

Keras's initializers draw the same values whenever they are called. So a weight of a built-in layer
was set if its initializer now draws other values. Of any other weight that cannot be told.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, digest
from kerasfleet.program import keras_private
from kerasfleet.program.layout import is_of_keras
from kerasfleet.program.program import Program
from kerasfleet.program.reports import placed_layers

_SAMPLE = 4096  # values of a weight that are compared with a new draw
_ON_A_CHECKPOINT = "kerasfleet_on_a_checkpoint"  # an attribute of a History


def judged_weights(program: Program) -> Iterator[tuple[str, Any, Any]]:
    """A label, the variable and the initializer of each weight that can be told to be set."""
    for place, layer in placed_layers(program.model, program.dialect):
        inner = {id(w) for each in keras_private.inner_layers(layer) for w in each.weights}
        own = [weight for weight in layer.weights if id(weight) not in inner]
        for weight in own if is_of_keras(type(layer).build) else ():
            name = re.sub(r".*/|:\d+$", "", weight.name)
            initializer = getattr(layer, f"{re.sub('_kernel$', '', name)}_initializer", None)
            # A mere call of the model can change moving statistics.
            is_other = name.startswith("moving") or (name == "bias" and _forgets(layer))
            seed = getattr(initializer, "seed", None)
            if is_of_keras(type(initializer)) and isinstance(seed, int | None) and not is_other:
                yield f"`{name}` of layer {place} ({type(layer).__name__})", weight, initializer


def value_of(weight: Any, program: Program) -> Array:
    variables = program.backend.variables
    return variables.read(variables.storage(weight))


def checksum(value: Array) -> str:
    return digest(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)


def was_set(value: Array, initializer: Any, program: Program) -> bool:
    def draw() -> Array:
        with program.backend.on_host(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras 2 warns that it draws the same again.
            return _sample(np.asarray(initializer(value.shape, dtype=value.dtype.name)))

    if value.dtype.kind in "iub" or not value.size:  # a quantised weight
        return False
    own, drawn = _sample(value), draw()
    if np.ptp(drawn) == 0:
        return not np.array_equal(own, drawn)
    # A layer may have scaled the draw, and a GPU rounds it otherwise.
    scaled = drawn * (own @ drawn) / (drawn @ drawn)
    tolerance = (1e-5 if value.dtype.itemsize > 2 else 2e-2) * np.abs(own).max()
    is_drawn = own.any() and np.abs(own - scaled).max() <= tolerance
    return not is_drawn and np.array_equal(drawn, draw())


def note_checkpoint(history: Any) -> None:
    """A fit with a checkpoint gives the same weights each time, since it is then loaded."""
    setattr(history, _ON_A_CHECKPOINT, True)


def earlier_training(program: Program) -> str:
    """The fits without a checkpoint that this session has last made of the model and its parts."""
    layers = program.dialect.layers(program.model)
    histories = [vars(layer).get("history") for layer in layers]
    return ", ".join(
        f"{len(history.epoch)} epochs of {(history.params or {}).get('steps')} steps"
        for history in histories
        if getattr(history, "epoch", None) and not hasattr(history, _ON_A_CHECKPOINT)
    )


def _forgets(layer: Any) -> bool:
    """An LSTM puts ones into its bias, whatever the initializer."""
    return bool(getattr(layer, "unit_forget_bias", False))


def _sample(value: Array) -> Array:
    return np.asarray(value.flat[:: value.size // _SAMPLE | 1], np.float64)
