"""Which of a GPU's special kernels a step may use."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kerasfleet.program.dialects import Keras3
from kerasfleet.system.patching import replaced

# Under determinism, XLA makes a scatter whose indices may repeat into a loop over them. The
# gradients of an embedding and of max pooling are such scatters. A convolution loses its tuning.
_SLOW_IF_DETERMINISTIC = re.compile(
    r'stablehlo\.(select_and_scatter|convolution|scatter"(?!.*unique_indices = true))'
)


def is_slow_if_deterministic(exported: Any) -> bool:
    return bool(_SLOW_IF_DETERMINISTIC.search(exported.mlir_module()))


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
