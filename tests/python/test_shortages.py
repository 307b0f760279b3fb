"""What the machine lacks is named as the cause."""

import tempfile

import pytest

from kerasfleet.ending.ending import Ending
from kerasfleet.supervisor.diagnosis import Failure, Fault, diagnose


def error_after(function):
    ending = Ending()
    with pytest.raises(FileNotFoundError) as raised:
        function()
    ending.fail(raised.value)
    return ending.state.error


def test_a_lost_temporary_folder_is_told_from_any_other_missing_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "lost"))
    error = error_after(tempfile.TemporaryFile)
    assert (error.kind, str(tmp_path / "lost") in error.message) == ("temporary_folder", True)
    assert "did not foresee" in error_after((tmp_path / "other").read_text).message


def test_a_trainer_that_lacks_mappings_or_descriptors_does_not_blame_the_labels():
    log = "E1229 11:03:10 execution_engine.cc:54] LLVM compilation error: Cannot allocate memory"
    error = "JaxRuntimeError: INTERNAL: Failed to materialize symbols: { (<xla_jit_dylib_0>) }"
    assert diagnose(Failure("raised an error", log, error=error)).fault is Fault.MAPPINGS
    error = "OSError: [Errno 24] Too many open files"
    assert diagnose(Failure("raised an error", error=error)).fault is Fault.DESCRIPTORS
