"""Notices a callback that rebuilds the model's steps, and does that again for a resumed fit.

A resumed script builds the model as it was at the start, and the moment for the callback has
passed. So its hook is called again, with the same arguments. Should it do nothing this time,
because it went by variables of its own, the model is compiled from its stored settings. These
may name only what Keras has, or what the model has already.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kerasfleet.checkpoint.record import Moment, Rebuild
from kerasfleet.program import compiling
from kerasfleet.program.callbacks import Callbacks
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import CheckpointError
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.wire.protocol import Kind


class Rebuilds:
    def __init__(self, program: Program, callbacks: Callbacks, kind: Kind) -> None:
        self.history: list[Rebuild] = []
        self._program = program
        self._callbacks = callbacks
        self._kinds = [kind, Kind.TEST] if kind is Kind.TRAIN else [kind]
        self._functions = compiling.step_functions(program.model, self._kinds)
        self._compilation = self._program.dialect.compilation(program.model)
        self._trainable = compiling.trainable_flags(program.model, program.dialect)
        self._needs_trace = False

    def note_changes(self, callback: Any, hook: str, args: Sequence[Any]) -> None:
        """Call after each hook of each callback."""
        compilation = self._compilation
        if self._catch_up():
            self._needs_trace = True
            recompiled = self._compilation is not compilation
            self.history.append(
                Rebuild(
                    self._callbacks.key_of(callback),
                    Moment.of(hook),
                    json.dumps(args, default=lambda value: np.asarray(value).tolist()),
                    bool(self._program.steps),
                    self._trainable,
                    compiling.compile_settings(self._program.model) if recompiled else None,
                )
            )

    def take(self) -> bool:
        """Whether the steps have to be traced again."""
        needs_trace, self._needs_trace = self._needs_trace, False
        return needs_trace and bool(self._program.steps)

    def start_from(self, history: Sequence[Rebuild]) -> None:
        """Takes the model as it now is for the result of `history`."""
        self._catch_up()
        self.history = list(history)

    def repeat(
        self, history: Sequence[Rebuild], trace: Callable[[], Routine[None]]
    ) -> Routine[None]:
        """`trace` traces the steps of the model as it is at that moment."""
        model, dialect = self._program.model, self._program.dialect
        for rebuild in history:
            if rebuild.moment is Moment.TRAIN_BEGIN:
                continue  # A resumed fit calls it anyway.
            if rebuild.traced:
                yield from trace()
            for callback in self._callbacks.all:
                if self._callbacks.key_of(callback) == rebuild.callback:
                    args = json.loads(rebuild.arguments)
                    yield from self._callbacks.call(callback, rebuild.moment.hook, *args)
            compiling.set_trainable_flags(model, dialect, rebuild.trainable)
            if rebuild.compiled is not None and dialect.compilation(model) is self._compilation:
                self._compile(rebuild)
            self._catch_up()
        self.history = list(history)

    def _compile(self, rebuild: Rebuild) -> None:
        model, dialect = self._program.model, self._program.dialect
        try:
            compiling.compile_again(model, dialect, rebuild.compiled or "")
            if dialect.compilation(model) is self._compilation:
                raise ValueError("The model has a compile() method of its own.")
        except Exception as error:
            raise CheckpointError(
                f"Before the checkpoint, `{rebuild.moment.hook}` of a callback compiled the model "
                "again. It does not do so now, and Keras cannot restore those settings.",
                "Give the same callback, and have it decide by the epoch's number and logs.",
            ) from error

    def _catch_up(self) -> bool:
        """Takes the model as it now is. Returns whether its next trace would differ."""
        model, dialect = self._program.model, self._program.dialect
        before, self._functions = self._functions, compiling.step_functions(model, self._kinds)
        changed = any(a is not b for a, b in zip(before, self._functions, strict=True))
        if changed or not self._program.steps:  # Until the first trace, freezing is enough.
            flags, self._trainable = self._trainable, compiling.trainable_flags(model, dialect)
            self._compilation = dialect.compilation(model)
            return changed or flags != self._trainable
        return False
