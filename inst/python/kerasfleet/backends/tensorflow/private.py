"""Every private API of TensorFlow that kerasfleet uses.

`check` looks for them before a run begins. So a release of TensorFlow that renames one gives a
clear error, and never a wrong result.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from kerasfleet.program.keras_private import require
from kerasfleet.system.patching import replaced

_IN_MODULES = {
    "distribute.values_util": ["is_saving_non_distributed"],
    "eager.context": ["context", "global_seed"],
    "eager.polymorphic_function.concrete_function": ["ConcreteFunction"],
    "framework.auto_control_deps_utils": ["READ_ONLY_RESOURCE_INPUTS_ATTR"],
    "framework.config": ["disable_op_determinism", "is_op_determinism_enabled"],
    "framework.op_def_registry": ["get"],
    "framework.ops": ["_gradient_registry", "get_gradient_function"],
    "ops.nn_ops": ["config"],
}
# The functions that record one random operation each. All of tf.random calls them.
_NOISE = {
    "ops.gen_random_ops": """random_standard_normal random_uniform random_uniform_int
        truncated_normal""",
    "ops.gen_stateless_random_ops": "stateless_multinomial stateless_random_binomial",
    "ops.gen_stateless_random_ops_v2": """stateless_random_gamma_v3 stateless_random_normal_v2
        stateless_random_uniform_int_v2 stateless_random_uniform_v2
        stateless_truncated_normal_v2""",
}
# The attributes in which an operation keeps the graphs that it runs.
_GRAPHS = {
    "Case": ["_branch_graphs"],
    "If": ["_true_graph", "_false_graph"],
    "While": ["_cond_graph", "_body_graph"],
}

COLOCATION = "_class"
"""The attribute that names the operations on whose device another must run."""

UNUSED_BY_TRAINERS = ("_user_specified_name", "_gradient_op_type")
"""Attributes that hold names, and matter only to Python or to the taking of gradients."""

_require = functools.partial(require, library="TensorFlow")


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"tensorflow.python.{name}")
    except ImportError:
        return _require(None, f"tensorflow.python.{name}")


def check(mirrored_copies: list[Any]) -> None:
    """`mirrored_copies` are copies of the model's mirrored variables, if it has any."""
    for module, names in _IN_MODULES.items():
        for name in names:
            _require(_module(module), name)
    _require(_module("ops.nn_ops").config, "is_op_determinism_enabled")
    for name in ("add_function_def", "remove_function"):
        _require(_module("eager.context").context(), name)
    _require(_module("eager.polymorphic_function.concrete_function").ConcreteFunction, "_call_flat")
    _require(_module("framework.ops")._gradient_registry, "_registry")
    for name in ("_distribution_strategy_stack", "_variable_creator_stack", "_get_function"):
        _require(tf.compat.v1.get_default_graph(), name)
    _require(tf.function(lambda: None), "_attributes")
    watched_variables(_require(tf.__internal__, "FuncGraph")("probe"))
    with outside_any_scope(), tf.device("CPU:0"):
        _require(tf.Variable(0.0), "_handle")
    for copy in mirrored_copies:
        _require(copy.handle, "_distributed_container")


# Determinism


def is_deterministic() -> bool:
    return bool(_module("framework.config").is_op_determinism_enabled())


def has_global_seed() -> bool:
    return _module("eager.context").global_seed() is not None


def source_of_operation_seeds() -> Any:
    """Once there is a global seed, this `random.Random` seeds each eager random operation."""
    return getattr(_module("eager.context").context(), "_rng", None) if has_global_seed() else None


@contextlib.contextmanager
def determinism() -> Iterator[None]:
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        _module("framework.config").disable_op_determinism()


def deterministic_cross_entropies() -> AbstractContextManager[None]:
    """Has only these traced as under op determinism, which refuses unseeded random operations."""
    told = SimpleNamespace(is_op_determinism_enabled=lambda: True)
    return replaced(_module("ops.nn_ops"), "config", told)


# Functions and graphs


def add_function(definition: Any) -> None:
    _module("eager.context").context().add_function_def(definition)


def remove_function(name: str) -> None:
    _module("eager.context").context().remove_function(name)


def call_with_tensors(function: Any, inputs: list[Any]) -> Any:
    """Calls a concrete function. A plain call would check each of a large model's variables."""
    return function._call_flat(inputs, function.captured_inputs)


def definition_of_operation(op_type: str) -> Any:
    """None for a type that TensorFlow does not know."""
    return _module("framework.op_def_registry").get(op_type)


def has_other_implementations(function: Any) -> bool:
    """Whether TensorFlow may swap a tf.function for another: cuDNN, for Keras 2's LSTM and GRU."""
    return "api_implements" in _require(function, "_attributes")


def noise_functions() -> list[tuple[Any, str]]:
    """A module and a name for each. A step that draws through any other is not split."""
    pairs = ((_module(module), name) for module, names in _NOISE.items() for name in names.split())
    return [(module, name) for module, name in pairs if hasattr(module, name)]


def inner_graphs(op: Any) -> list[Any]:
    """A loop's condition and body, the branches of a choice, or a called function.

    There are none where they cannot be had.
    """
    if op.type.endswith("PartitionedCall"):
        function = op.graph._get_function(op.get_attr("f").name)
        graphs = [getattr(function, "graph", None)]
    elif names := _GRAPHS.get(op.type.removeprefix("Stateless")):
        graphs = tf.nest.flatten([getattr(op, name, None) for name in names])
    else:
        return []
    return [] if None in graphs else graphs


def custom_gradient_of(op: Any) -> str | None:
    """The name under which tf.custom_gradient() has registered an operation's gradient."""
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return None
    name: str = op.get_attr("_gradient_op_type").decode()
    return name if name.startswith("CustomGradient") else None


def gradient_function(op: Any) -> Any:
    return _module("framework.ops").get_gradient_function(op)


def forget_custom_gradients(graph: Any) -> None:
    """TensorFlow would keep each for good, and with it the whole graph.

    Those of called functions stay, since another step may call these too.
    """
    for op in graph.get_operations():
        if name := custom_gradient_of(op):
            _module("framework.ops")._gradient_registry._registry.pop(name, None)
        for inner in () if op.type.endswith("PartitionedCall") else inner_graphs(op):
            forget_custom_gradients(inner)


def watched_variables(graph: Any) -> Any:
    return _require(graph, "_watched_variables")


def read_only_inputs(call: Any) -> set[int]:
    """The places of the variables that a call of a function does not write to."""
    name = _module("framework.auto_control_deps_utils").READ_ONLY_RESOURCE_INPUTS_ATTR
    try:
        return set(call.get_attr(name))
    except ValueError:
        return set()


# Strategies and variables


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


def first_copies_only(when: Callable[[], bool]) -> AbstractContextManager[None]:
    """Has a mirrored variable act as its first copy, as it does while it is saved."""
    return replaced(_module("distribute.values_util"), "is_saving_non_distributed", when)


def container_of(variable: Any) -> Any:
    """The mirrored variable that this is a copy of, or None."""
    reference = getattr(variable.handle, "_distributed_container", None)
    return reference() if reference else None


def take_storage(variable: Any, other: Any) -> None:
    """Makes `variable` refer to the memory of `other`."""
    variable._handle = other.handle
