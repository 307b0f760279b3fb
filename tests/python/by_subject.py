"""Runs the ordinary tests that depend on the devices, and prints one table. See tools/test-gpu."""

import sys
from collections import Counter

import pytest

SUBJECTS = {
    "program/test_same_answer.py": "Same answer",
    "program/test_whole_batch.py": "Losses and metrics over the whole batch",
    "trainer/test_xla.py": "XLA",
    "supervisor/test_real_trainer.py::test_a_snapshot_that_is_cut_off_changes_no_bit": "Recovery",
    "trainer/test_bit_for_bit.py": "Determinism through a crash and a resume",
}


class Table:
    def __init__(self):
        self.counts = Counter()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            subject = next(name for tests, name in SUBJECTS.items() if tests in report.nodeid)
            self.counts[subject, report.passed] += 1

    def pytest_unconfigure(self):
        devices = sys.modules["driving"].tf.config.list_logical_devices()
        print("\nDevices:", ", ".join(device.name for device in devices))
        print(f"{'Subject':42} Passed  Failed")
        for name in SUBJECTS.values():
            print(f"{name:42} {self.counts[name, True]:6}  {self.counts[name, False]:6}")


if __name__ == "__main__":
    tests = [f"tests/python/{tests}" for tests in SUBJECTS]
    sys.exit(pytest.main([*tests, *sys.argv[1:]], plugins=[Table()]))
