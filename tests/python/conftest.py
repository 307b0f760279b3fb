"""`KERAS_BACKEND=jax pytest` runs the tests that hold on any backend, and those of JAX.

That run needs only JAX, flatbuffers, Keras, pytest, cryptography and grpcio, and cannot import
TensorFlow.
"""

import gc
import os
import sys
from pathlib import Path

import pytest

import versions

ON_JAX = os.environ.get("KERAS_BACKEND") == "jax"
GUARANTEES = ("never hangs", "same answer", "every batch once", "work is kept", "nothing is left")
ANY_BACKEND = {
    "test_bit_for_bit.py",
    "test_computation.py",
    "test_divergence.py",
    "test_far_trainer.py",
    "test_identity.py",
    "test_large_models.py",
    "test_never_waits.py",
    "test_adapters.py",
    "test_large_state.py",
    "test_pacing.py",
    "test_resuming.py",
    "test_same_answer.py",
    "test_same_program.py",
    "test_short_epochs.py",
    "test_shuffling.py",
    "test_snapshots.py",
    "test_whole_batch.py",
}

# A trace makes very many objects, and with its usual threshold the collector keeps visiting them.
gc.set_threshold(100_000)


class NoTensorflow:
    @staticmethod
    def find_spec(name, *_):
        if name == "tensorflow":
            raise ModuleNotFoundError(name)


if ON_JAX:
    sys.meta_path.insert(0, NoTensorflow)
    os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning"  # for the trainers
else:
    from hypothesis import settings

    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    settings.register_profile(
        "quick", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("quick")


def pytest_configure(config):
    if ON_JAX:
        config.addinivalue_line("filterwarnings", "error::DeprecationWarning")
        # NumPy says this of Keras's own variables.
        config.addinivalue_line("filterwarnings", "ignore:__array__ implementation doesn't accept")


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_"):
        is_shared = collection_path.name in ANY_BACKEND
        for_jax = collection_path.parent == Path(__file__).parent / "jax_backend"
        return not (is_shared or for_jax == ON_JAX) or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for mark in (mark for item in items for mark in item.iter_markers("guarantee")):
        assert mark.args[0] in GUARANTEES, mark
    other = "tensorflow" if ON_JAX else "jax"
    items[:] = [item for item in items if not item.get_closest_marker(other)]
    if os.environ.get("KERASFLEET_SAMPLE") == "true":
        config.hook.pytest_deselected(items=[item for item in items if not is_in_sample(item)])
        items[:] = filter(is_in_sample, items)


def is_in_sample(item):
    """JAX is slow to compile many small models, so it gets only its own tests and marked ones."""
    if item.get_closest_marker("in_full"):
        return False
    is_own = not ON_JAX or item.path.parent.name == "jax_backend"
    return is_own or any(map(item.get_closest_marker, ("guarantee", "on_both", "jax")))


def pytest_sessionfinish(session):
    if versions.complaints():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for line in (versions.summary(), *versions.complaints()):
        terminalreporter.write_line(line)
