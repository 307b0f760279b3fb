"""Renames the functions of a graph's library, and what is in them.

TensorFlow makes names from the layers' names and from counters, so they differ between two traces
of one program. They can also change a result's last digits, since the terms of a sum are sorted by
name. So every step is sent with names that go by position alone.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from kerasfleet.backends.tensorflow.private import COLOCATION, UNUSED_BY_TRAINERS

_COLOCATED = b"loc:@"


def rename_by_position(library: Any) -> dict[str, str]:
    """Changes `library` in place. Returns the new name of each function, by its old one."""
    library.function.sort(key=lambda function: _order_of_making(function.signature.name))
    names = {f.signature.name: f"function_{i}" for i, f in enumerate(library.function)}
    del library.gradient[:], library.registered_gradients[:]  # A trainer takes no gradients.
    outputs = {
        (names[function.signature.name], arg.name): f"output_{i}"
        for function in library.function
        for i, arg in enumerate(function.signature.output_arg)
    }
    count = 0
    for function in library.function:
        rename_functions(function, names)
        _rename_contents(function, count, outputs)
        count += len(function.node_def)
    return names


def rename_functions(function: Any, names: Mapping[str, str]) -> None:
    """Renames a function, and those that it refers to."""
    function.signature.name = names[function.signature.name]
    _rename_in_attributes(function.attr, names)
    for node in function.node_def:
        node.op = names.get(node.op, node.op)
        _rename_in_attributes(node.attr, names)


def _rename_in_attributes(attributes: Any, names: Mapping[str, str]) -> None:
    for key, attribute in attributes.items():
        if key in ("forward_function_name", "backward_function_name"):
            attribute.s = names.get(attribute.s.decode(), attribute.s.decode()).encode()
        for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            function.name = names.get(function.name, function.name)


def _order_of_making(name: str) -> tuple[int, str]:
    """TensorFlow puts a serial number at or near the end of a function's name."""
    return int("".join(re.findall(r"\d+", name)[-1:]) or 0), name


def _rename_contents(function: Any, first: int, outputs: Mapping[tuple[str, str], str]) -> None:
    """The operations are numbered from `first` on, so that no two in the library are alike.

    `outputs` has the new name of each function's outputs, by its own new name and their old ones.
    Other functions refer to those too, where an operation's type is itself a function.
    """
    signature = function.signature
    types = {node.name: node.op for node in function.node_def}
    names = {arg.name: f"input_{i}" for i, arg in enumerate(signature.input_arg)}
    names |= {n.name: f"{n.op.lstrip('_')}_{i}" for i, n in enumerate(function.node_def, first)}

    def renamed(source: str) -> str:
        """Takes "input", "operation:output:0", or "^operation" for one that is only waited for."""
        if source[0] == "^":
            return "^" + names[source[1:]]
        name, *rest = source.split(":")
        if rest:
            rest[0] = outputs.get((types.get(name, ""), rest[0]), rest[0])
        return ":".join([names[name], *rest])

    def clean(attributes: Any) -> None:
        for key in UNUSED_BY_TRAINERS:
            if key in attributes:
                del attributes[key]
        if COLOCATION in attributes:  # It may name an operation that is not in the function.
            groups = attributes[COLOCATION].list.s
            old = (group.removeprefix(_COLOCATED).decode() for group in groups)
            new = sorted(names.setdefault(name, f"group_{first}_{len(names)}") for name in old)
            groups[:] = [_COLOCATED + name.encode() for name in new]

    for arg in signature.input_arg:
        arg.name = names[arg.name]
    for of_argument in function.arg_attr.values():
        clean(of_argument.attr)
    for node in function.node_def:
        node.name, sources = names[node.name], list(map(renamed, node.input))
        awaited = sorted(source for source in sources if source[0] == "^")
        node.input[:] = sources[: len(sources) - len(awaited)] + awaited
        node.ClearField("experimental_debug_info")
        clean(node.attr)
    results = [renamed(function.ret[arg.name]) for arg in signature.output_arg]
    function.ret.clear()
    for arg, result in zip(signature.output_arg, results, strict=True):
        arg.name = outputs[signature.name, arg.name]
        function.ret[arg.name] = result
    effects = sorted({names[name] for name in function.control_ret.values()})
    signature.control_output[:] = effects
    function.control_ret.clear()
    function.control_ret.update({name: name for name in effects})
