"""The JAX backend in the session; `program/backend.py` says what each method is for."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import export

from kerasfleet.arrays.values import Array
from kerasfleet.backends.jax import private
from kerasfleet.backends.jax.credentials import credentials_for
from kerasfleet.backends.jax.labels import guarding_labels
from kerasfleet.backends.jax.packs import bytes_in
from kerasfleet.backends.jax.platforms import local_devices, on_host, unusable_accelerator
from kerasfleet.backends.jax.sameness import key_of
from kerasfleet.backends.jax.tracer import Tracer
from kerasfleet.program.backend import Inputs, SessionDevices, Target
from kerasfleet.program.describing import is_r_function
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.kept import Kept
from kerasfleet.program.state import State
from kerasfleet.r_protocol.errors import ModelError, TrainerError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.sources.randomness import Shared
from kerasfleet.wire.protocol import Start, Step, Variable

_OLDEST_FOR_CLUSTERS = (0, 8, 2)  # the first that lets a trainer leave signals to the session


class SessionVariables:
    def storage(self, variable: Any) -> Any:
        return variable

    def is_summed(self, storage: Any) -> bool:
        return bool(storage.aggregation == "sum" and not storage.trainable)

    def read(self, storage: Any) -> Array:
        return np.asarray(storage.value)

    def write(self, storage: Any, value: Array) -> None:
        """The variable stays on its device, which for an optimizer's slots is the host."""
        with jax.default_device(min(storage.value.devices(), key=lambda device: device.id)):
            storage.assign(jax.device_put(np.asarray(value, storage.value.dtype)))

    def view(self, storage: Any, written: Array) -> Array:
        in_host_memory = all(device.platform == "cpu" for device in storage.value.devices())
        return self.read(storage) if in_host_memory else written


class Session:
    title = "JAX"
    exact_shapes = builds_first = True
    open_port_risk = "read or change the gradients, or stop the fit, with no password"

    def __init__(self, model: Any, dialect: Keras3) -> None:
        self.variables = SessionVariables()
        self._model = model
        self._dialect = dialect
        self.can_keep_to_loopback = private.can_choose_gloo_host()
        self.narrows = jax.dtypes.canonicalize_dtype(np.int64) != np.int64
        if (distribution := dialect.keras.distribution.distribution()) is not None:
            raise ModelError(
                f"Keras's distribution {type(distribution).__name__} is in force, but kerasfleet "
                "divides the work itself.",
                "Leave out set_distribution(), and give `devices`. To divide the weights too, "
                "use `fleet_control(shard = TRUE)`.",
            )
        if importlib.util.find_spec("flatbuffers") is None:
            raise ModelError(
                "JAX needs the Python package flatbuffers to send a step to the trainer.",
                'Install it, or call `reticulate::py_require("flatbuffers")` first.',
            )

    def devices(self) -> SessionDevices:
        unused = unusable_accelerator()
        gpus, cpus = [] if unused else local_devices("GPU"), local_devices("CPU")
        present = [f"GPU:{i}" for i in range(len(gpus))] + [f"CPU:{i}" for i in range(len(cpus))]
        return SessionDevices(
            gpus=tuple(f"GPU:{gpu.local_hardware_id}" for gpu in gpus),
            scope=(),
            start=Start(
                devices=(),
                backend="jax",
                can_shard=True,
                can_preallocate=True,
                needs_nccl=True,
                x64=not self.narrows,
            ),
            present=lambda: present,
            determinism=contextlib.nullcontext,  # It is an option of each compilation.
            unused=unused,
        )

    def secured(self, start: Start, key: bytes, host: str, folder: str) -> Start:
        if jax.__version_info__ < _OLDEST_FOR_CLUSTERS:
            raise TrainerError(
                f"A cluster needs JAX 0.8.2 or later, and this is {jax.__version__}.",
                'Call `reticulate::py_require("jax>=0.8.2")` after `keras3::use_backend("jax")`. '
                "That version needs Python 3.11 or later.",
            )
        return replace(start, credentials=credentials_for(key, host, folder))

    def tracer(self, state: State, target: Target, notices: Notices, exports: Kept[Any]) -> Tracer:
        return Tracer(self._model, self._dialect, state, target, notices, exports)

    def describe(self) -> str:
        settings = jax.config.jax_default_matmul_precision, jax.config.jax_default_prng_impl
        return f"JAX {jax.__version__} on {jax.default_backend()} with {settings}"

    def digest(self, step: Step) -> str | None:
        key = key_of(export.deserialize(bytearray(step.code)))
        return key.hex() if key else None

    def member_bytes(self, step: Step) -> int:
        return bytes_in(export.deserialize(bytearray(step.code)).mlir_module())

    def run_on_host(self, step: Step, inputs: Sequence[Inputs]) -> list[dict[str, Array]]:
        call = export.deserialize(bytearray(step.code)).call
        run = jax.jit(call, compiler_options={"xla_backend_optimization_level": 0})
        keys = [each.key for each in step.captures if isinstance(each, Variable)]
        written = [key for key in keys if key in step.writes]
        results = (run([values[key] for key in keys], list(batch))[0] for values, batch in inputs)
        return [dict(zip(written, map(np.asarray, each), strict=True)) for each in results]

    def random_streams(self) -> dict[str, Shared]:
        return {}

    def as_tensor(self, array: Array) -> Any:
        """JAX has no text, so that comes as a list of Python's strings."""
        if array.dtype != object:
            return jax.numpy.asarray(array)
        text = np.vectorize(bytes.decode, otypes=[object])(array)
        # R would take a list of one string for a single string, which is no batch.
        stays_array = text.size == 1 and is_r_function(self._model.preprocess_samples)
        return text if stays_array else text.tolist()

    def gradients(self, loss: Callable[[], Any], variables: Sequence[Any]) -> list[Any]:
        def loss_at(values: list[Any]) -> Any:
            pairs = list(zip(variables, values, strict=True))
            with self._dialect.keras.StatelessScope(pairs, collect_losses=True):
                return loss()

        with guarding_labels(self._dialect.keras):
            return list(jax.grad(loss_at)([variable.value for variable in variables]))

    def on_host(self) -> AbstractContextManager[object]:
        return on_host()
