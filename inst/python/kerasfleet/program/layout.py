"""What a model declares about its inputs and outputs, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from kerasfleet.arrays.nesting import is_nested
from kerasfleet.batches.batch import Layout, Port, Ports
from kerasfleet.batches.names import Names
from kerasfleet.program.dialects import Keras3
from kerasfleet.wire.protocol import Kind, TensorType

_NAMES = "kerasfleet_names"  # the attribute of a model, set where Keras does not track it


def fitted_names(model: Any) -> Names:
    """The names of the columns and levels that the model was first fitted on."""
    names: Names = vars(model).get(_NAMES) or Names()
    return names


def keep_fitted_names(model: Any, names: Names) -> None:
    vars(model)[_NAMES] = names


def overrides(model: Any, dialect: Keras3, method: str) -> bool:
    own = getattr(getattr(model, method), "__func__", None)
    return own is not getattr(dialect.keras.Model, method)


def is_of_keras(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in ("keras", "tf_keras")


def _declared(model: Any, *names: str) -> Any:
    for name in names:
        try:
            if (tensors := getattr(model, name)) is not None:
                return tensors
        except (AttributeError, ValueError):
            continue  # A subclassed model declares nothing, nor does one that is not built.
    return []


def _dtype_name(dtype: Any) -> str:
    """Keras 3 has names for types, and Keras 2 has TensorFlow's objects."""
    return dtype if isinstance(dtype, str) else str(dtype.name)


def _ports(
    tensors: Any,
    names: list[str],
    order: Callable[[Any], list[str]],
    optional: Collection[int] = (),
) -> Ports:
    """`optional` has the `id()` of each tensor that may be left out."""
    named = isinstance(tensors, dict)
    if named:
        tensors = {name: tensors[name] for name in order(tensors)}
    flat = list(tensors.values()) if named else tensors if is_nested(tensors) else [tensors]
    if any(map(is_nested, flat)):
        return Ports()
    if named or len(names) != len(flat):
        names = list(tensors) if named else [tensor.name for tensor in flat]
    ports = (
        Port(name, TensorType(_dtype_name(tensor.dtype), (None, *tensor.shape[1:])))
        for name, tensor in zip(names, flat, strict=True)
    )
    pairs = zip(names, flat, strict=True)
    return Ports(tuple(ports), named, frozenset(n for n, tensor in pairs if id(tensor) in optional))


def _without_loss(names: list[str], loss: Any) -> frozenset[str]:
    """The outputs that a list or a dictionary of losses leaves out."""
    if isinstance(loss, list | tuple) and len(loss) == len(names):
        loss = dict(zip(names, loss, strict=True))
    if not isinstance(loss, dict) or not set(loss) <= set(names):
        return frozenset()
    return frozenset(name for name in names if loss.get(name) is None)


def layout_of(model: Any, dialect: Keras3, kind: Kind, narrows: bool) -> Layout:
    names = list(_declared(model, "output_names"))
    outputs = _ports(_declared(model, "output", "outputs"), names, dialect.output_order)
    optional = _without_loss(outputs.names, getattr(model, "loss", None))
    hooks = () if kind is Kind.PREDICT else ("compute_loss", "compute_metrics")
    inputs = (layer for layer in model.layers if isinstance(layer, dialect.keras.layers.InputLayer))
    optional_inputs = {id(layer.output) for layer in inputs if getattr(layer, "optional", False)}
    return Layout(
        _ports(_declared(model, "input", "inputs"), [], dialect.input_order, optional_inputs),
        replace(outputs, optional=optional, short_lists_skip=dialect.short_lists_skip),
        dialect.keras.backend.floatx(),
        custom_step=overrides(model, dialect, f"{kind.value}_step"),
        custom_loss=any(overrides(model, dialect, hook) for hook in hooks),
        custom_call=not is_of_keras(type(model).call),
        narrows=narrows,
        floats_by_class=dialect.floats_by_class,
    )
