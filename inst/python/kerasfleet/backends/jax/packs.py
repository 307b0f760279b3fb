"""Has one member's step train all the members of a pack at once; see `program/packs.py`."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from kerasfleet.program.packs import parts_of
from kerasfleet.wire.protocol import Kind, Step, TensorType

_RESULT = re.compile(r"tensor<((?:\d+x)*)(\w+)>(?: loc\(.*)?$", re.MULTILINE)


def bytes_in(module: str) -> int:
    """The sum of all the values that a step computes, which is more than it holds at one time."""
    found = _RESULT.findall(module)
    return sum(TensorType(t, tuple(map(int, s.split("x")[:-1]))).nbytes for s, t in found)


def for_all_members(
    trace: Any, written: list[int], step: Step, at_once: bool
) -> Callable[..., Any]:
    """`trace` is of a member's step, which returns its captures at the places `written`.

    Unless they can run `at_once`, the members take turns.
    """
    logs_at, data_at = parts_of(step)

    def member(data: list[Any], arguments: tuple[list[Any], Any]) -> tuple[list[Any], list[Any]]:
        values, rows = arguments
        batch = [array[jnp.maximum(rows, 0)] for array in data]
        results = list(jaxpr_as_fun(trace.jaxpr)(*values[:logs_at], *batch))
        new, outputs = results[: len(written)], results[len(written) :]
        old = [values[place] for place in written] + values[logs_at:]
        new, outputs = (new, outputs) if step.kind is Kind.PREDICT else (new + outputs, [])
        return [jnp.where(rows[0] < 0, *pair) for pair in zip(old, new, strict=True)], outputs

    def pack(values: list[Any], batch: list[Any]) -> Any:
        each, arguments = partial(member, values[data_at:]), (values[:data_at], batch[0])
        return jax.vmap(each)(arguments) if at_once else jax.lax.map(each, arguments)

    return pack
