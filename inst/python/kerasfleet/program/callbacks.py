"""Runs Keras callbacks in the session, unchanged, against the user's model."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from kerasfleet.program import keras_private
from kerasfleet.program.layout import is_of_keras
from kerasfleet.r_protocol.errors import ArgumentError, CallbackError
from kerasfleet.r_protocol.requests import Call
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.wire.protocol import Kind

_WRITERS = ("CSVLogger", "ModelCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")


def check_callbacks(callbacks: Sequence[Any], builtin: Any) -> None:
    for callback in callbacks:
        if not isinstance(callback, builtin.Callback):
            raise ArgumentError(
                f"`callbacks` has a {type(callback).__name__}, which is no callback of the "
                "model's version of Keras.",
                "A class made by Callback() must be called, to give an instance.",
            )
        if isinstance(callback, builtin.BackupAndRestore):
            raise ArgumentError(
                "callback_backup_and_restore() only works with fit().",
                'Use `checkpoint = "folder"` instead, which also resumes in mid-epoch.',
            )


def _overrides(callback: Any, hook: str, classes: Sequence[Any]) -> bool:
    """Whether the callback has a `hook` that it has not inherited from any of `classes`."""
    own = getattr(getattr(callback, hook), "__func__", None)
    return all(own is not getattr(cls, hook) for cls in classes)


class Callbacks:
    """`builtin` is the module keras.callbacks."""

    def __init__(self, callbacks: Sequence[Any], builtin: Any) -> None:
        check_callbacks(callbacks, builtin)
        keras_private.check_callbacks(callbacks, builtin)
        self.all = list(callbacks)
        self.builtin = builtin
        self.of_user = [
            c
            for c in callbacks
            if not is_of_keras(type(c)) or isinstance(c, builtin.LambdaCallback)
        ]
        self.seconds = 0.0  # time spent in the callbacks, or on sending what they have changed
        self.watches_for_nan = any(isinstance(c, builtin.TerminateOnNaN) for c in callbacks)
        self.lock_step = {kind.value for kind in Kind if self._has_batch_hooks(kind)}
        self.hooks = {hook for hook in dir(builtin.Callback) if self._overridden(hook)}
        self.hooks |= {hook.replace("on_batch", "on_train_batch") for hook in self.hooks}
        self._in_training: list[Any] = []  # the callbacks that may have files open

    def needs(self) -> tuple[list[str], list[str]]:
        lock_step = self.lock_step | ({Kind.TRAIN.value} if self.watches_for_nan else set())
        return sorted(lock_step), sorted(self.hooks)

    def join(self, needs: Sequence[tuple[list[str], list[str]]], first: bool) -> None:
        """Pauses wherever any worker's callbacks need it, and leaves files to the first."""
        for lock_step, hooks in needs:
            self.lock_step.update(lock_step)
            self.hooks.update(hooks)
        writers = tuple(getattr(self.builtin, name) for name in _WRITERS)
        self.all = [callback for callback in self.all if first or not isinstance(callback, writers)]

    def attach(self, model: Any, params: dict[str, Any]) -> Routine[None]:
        self._in_training = list(self.all)
        for hook, value in (("set_model", model), ("set_params", params)):
            for callback in self.all:
                yield from self.call(callback, hook, value)

    def call(self, callback: Any, hook: str, *args: Any) -> Routine[None]:
        name = f"`{hook}` of callback {type(callback).__name__}"
        began = time.monotonic()
        try:
            yield Call(partial(getattr(callback, hook), *args), name)
        except Exception as error:
            raise CallbackError(f"{name} failed.") from error
        finally:
            self.seconds += time.monotonic() - began
        if hook == "on_train_end":
            self._in_training = [other for other in self._in_training if other is not callback]

    def may_prepare_source(self, hook: str) -> bool:
        """Whether code of the user's runs in `hook`."""
        return any(_overrides(callback, hook, [self.builtin.Callback]) for callback in self.of_user)

    def key_of(self, callback: Any) -> str:
        """What finds the same callback in another run of the script."""
        name = type(callback).__name__
        alike = [id(other) for other in self.all if type(other).__name__ == name]
        return f"{name}-{alike.index(id(callback)) + 1}"

    def _overridden(self, hook: str) -> bool:
        base = [self.builtin.Callback]
        return hook.startswith("on_") and any(_overrides(c, hook, base) for c in self.all)

    def _has_batch_hooks(self, kind: Kind) -> bool:
        """Whether any must see every step. The trainer then waits after each: "lock-step"."""
        hooks = [f"on_{kind.value}_batch_{end}" for end in ("begin", "end")]
        hooks += ["on_batch_begin", "on_batch_end"] if kind is Kind.TRAIN else []
        return any(self._needs(callback, hook) for callback in self.all for hook in hooks)

    @property
    def csv_loggers(self) -> dict[str, Any]:
        return {self.key_of(c): c for c in self.all if isinstance(c, self.builtin.CSVLogger)}

    @property
    def appends_to_a_log(self) -> bool:
        return any(logger.append for logger in self.csv_loggers.values())

    def close_files(self) -> None:
        """After an early ending, where Keras would call no hook and leave these open.

        A subclass's own `on_train_end` is not called, since the training has not finished.
        """
        writers = (self.builtin.CSVLogger, self.builtin.TensorBoard)
        for callback in self._in_training:
            if writer := next((cls for cls in writers if isinstance(callback, cls)), None):
                try:
                    writer.on_train_end(callback)
                except (AttributeError, IndexError):
                    continue  # The callback had not opened its files.

    def _needs(self, callback: Any, hook: str) -> bool:
        builtin = self.builtin
        harmless = [builtin.Callback, builtin.ProgbarLogger, builtin.TerminateOnNaN]
        if getattr(callback, "save_freq", None) == "epoch":
            harmless.append(builtin.ModelCheckpoint)
        profiles = isinstance(callback, builtin.TensorBoard) and keras_private.profiles(callback)
        if getattr(callback, "update_freq", None) == "epoch" and not profiles:
            harmless.append(builtin.TensorBoard)
        return _overrides(callback, hook, harmless)
