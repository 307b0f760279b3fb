"""Runs the ordinary tests that depend on the devices, and prints one table. See tools/test-gpu."""

import os
import sys
from collections import Counter

import pytest

ON_JAX = os.environ.get("KERAS_BACKEND") == "jax"
SUBJECTS = {
    "program/test_same_answer.py": "Same answer",
    "program/test_whole_batch.py": "Losses and metrics over the whole batch",
    "trainer/test_bit_for_bit.py": "Determinism through a crash and a resume",
}
if ON_JAX:
    SUBJECTS["jax_backend/test_no_exceptions.py"] = "Dropout, statistics and coupled rows"
    SUBJECTS["jax_backend/test_sharding.py"] = "Shards and recovery"
else:
    SUBJECTS["trainer/test_xla.py"] = "XLA"
    SUBJECTS["supervisor/test_real_trainer.py::test_a_snapshot_that_is_cut_off_changes_no_bit"] = (
        "Recovery"
    )


class Table:
    def __init__(self):
        self.counts = Counter()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            subject = next(name for tests, name in SUBJECTS.items() if tests in report.nodeid)
            self.counts[subject, report.outcome] += 1

    def pytest_unconfigure(self):
        if ON_JAX:
            devices = map(str, sys.modules["jax"].devices())
        else:
            devices = (d.name for d in sys.modules["tensorflow"].config.list_logical_devices())
        print("\nDevices:", ", ".join(devices))
        print(f"{'Subject':42} Passed  Failed Skipped")
        for name in SUBJECTS.values():
            counts = (self.counts[name, outcome] for outcome in ("passed", "failed", "skipped"))
            print(f"{name:41}", *(f"{count:7}" for count in counts))


if __name__ == "__main__":
    tests = [f"tests/python/{tests}" for tests in SUBJECTS]
    sys.exit(pytest.main([*tests, *sys.argv[1:]], plugins=[Table()]))
