"""Tells whether two exports are the same program.

An export is all that a trainer gets of a step, so nothing that matters is missing from it. A trace
or a lowered module would not do: JAX may keep their constants elsewhere.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any


def key_of(exported: Any) -> bytes | None:
    """Equal for two exports only if they differ in nothing but names and places in the source.

    An export without a key is compiled for itself, which costs time and nothing else.
    """
    try:
        from jax.extend.mlir import ir
        from jax.interpreters.mlir import make_ir_context

        with make_ir_context():
            module = ir.Module.parse(exported.mlir_module())
            text = module.operation.get_asm(enable_debug_info=False, large_elements_limit=None)
        rest = dataclasses.replace(exported, mlir_module_serialized=b"").serialize()
    except Exception:
        return None
    return hashlib.sha256(text.encode() + rest).digest()
