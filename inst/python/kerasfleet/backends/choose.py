"""Finds a backend by its name, and imports only that one."""

from __future__ import annotations

import gc
import sys
from typing import Any

from kerasfleet.backends.running import Replicas
from kerasfleet.program.backend import Backend
from kerasfleet.program.dialects import dialect_of
from kerasfleet.system.importing import import_late
from kerasfleet.wire.protocol import Start


def backend_of(model: Any) -> Backend:
    """Raises a ModelError if the installed libraries lack what kerasfleet needs of them."""
    dialect = dialect_of(model)
    dialect.check(model)
    name = dialect.keras.backend.backend()
    backend: Backend = import_late(f"backends.{name}.session").Session(model, dialect)
    import_late(f"backends.{name}.running.replicas")  # A trainer on a thread will need it.
    return backend


def open_replicas(start: Start) -> Replicas:
    if not start.in_session:
        # TensorFlow imports Keras and JAX if it can, which would double its start-up time.
        for name in {"keras", "tensorflow", "jax"} - {start.backend}:
            sys.modules[name] = None  # type: ignore[assignment]
        gc.disable()  # The import makes many objects that last, and little garbage.
    module = import_late(f"backends.{start.backend}.running.replicas")
    if not start.in_session:
        gc.freeze()
        gc.enable()
    replicas: Replicas = module.Replicas(start)
    return replicas
