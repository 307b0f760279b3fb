"""What R asks about its own process."""

from __future__ import annotations

import sys
import threading
from pathlib import Path


def is_fork_without_jax_threads() -> bool:
    """Whether Keras is on JAX, and JAX was started in a process of which this is a fork.

    A fork has none of its parent's threads, so JAX would wait for them for ever.
    """
    keras = sys.modules.get("keras")
    is_fork = threading.main_thread().native_id != threading.get_native_id()
    if not is_fork or keras is None or keras.backend.backend() != "jax":
        return False
    sys.modules["jax"].devices()  # If the parent had not started JAX, its threads now start here.
    # Only Linux lists the threads. On other systems, every such fork is refused.
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return not any("XLA" in name for name in names)
