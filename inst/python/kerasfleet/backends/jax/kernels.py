"""Which of a GPU's special kernels a step may use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax

from kerasfleet.backends.jax import private
from kerasfleet.program.dialects import Keras3
from kerasfleet.system.patching import replaced


@contextlib.contextmanager
def as_on_far_gpu(ask: Callable[..., Any]) -> Iterator[None]:
    """Has Keras and JAX pick their kernels as in a session on the machine that `ask` reaches.

    Where a question finds no answer, Keras takes the error for the lack of that kernel.
    """

    def answer(name: str, *arguments: object) -> Any:
        stack.callback(jax.clear_caches)  # The next trace may be for another machine.
        return ask(name, *arguments)

    with contextlib.ExitStack() as stack:
        for module, name in private.questions_to_cudnn():
            stack.enter_context(replaced(module, name, partial(answer, name)))
        if private.can_export_lstm_without_cuda():
            stack.enter_context(replaced(jax, "default_backend", lambda: "gpu"))
        yield


@contextlib.contextmanager
def without_cudnn_lstm(model: Any, dialect: Keras3) -> Iterator[None]:
    """Keras picks cuDNN by the session's devices. XLA can neither split that nor run it on CPUs."""
    with contextlib.ExitStack() as stack:
        for layer in dialect.layers(model) if jax.default_backend() == "gpu" else ():
            if isinstance(layer, dialect.keras.layers.LSTM):
                stack.enter_context(replaced(layer, "use_cudnn", False))
        yield


def without_flash_attention(note: Callable[[int], object] = lambda _: None) -> Any:
    """The same holds for cuDNN's attention. `note` gets the bytes of the scores that are kept."""
    original = jax.nn.dot_product_attention

    def plain(query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("implementation") == "cudnn":
            kwargs["implementation"] = "xla"
            note(4 * query.size // query.shape[-1] * key.shape[-3])
        return original(query, key, *args, **kwargs)

    return replaced(jax.nn, "dot_product_attention", plain)
