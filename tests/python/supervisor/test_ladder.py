"""Real processes that fail as trainers on four GPUs are reported to."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from kerasfleet.errors import TrainerError
from kerasfleet.protocol import Start
from kerasfleet.supervisor import hosts
from kerasfleet.supervisor.diagnosis import diagnose
from kerasfleet.supervisor.replay import ReplayLog
from kerasfleet.supervisor.supervisor import Recovery, Supervisor
from kerasfleet.supervisor.watchdog import Watchdog

FAKE = [sys.executable, "-B", str(Path(__file__).with_name("fake_trainer.py"))]


@pytest.fixture
def fail_with(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "script_command", lambda _: FAKE)

    def run(line):
        notes = tmp_path / "notes"
        env = {**os.environ, "FAKE_LOG": line, "FAKE_NOTES": str(notes)}
        env["PYTHONPATH"] = str(Path(hosts.__file__).parents[2])
        start = Start(tuple(f"GPU:{i}" for i in range(4)))
        recovery = Recovery(lambda _, env: hosts.ProcessHost([], env), start, env, max_restarts=5)
        supervisor = Supervisor(recovery, Watchdog(None, 60 if line else 1.5), ReplayLog(print))
        deadline = time.monotonic() + 100
        try:
            while time.monotonic() < deadline:
                if not supervisor.alive:
                    supervisor.launch()
                if failure := supervisor.poll(0.05):
                    supervisor.give_up_on(diagnose(failure))
        except TrainerError as error:
            starts = [tuple(json.loads(row)) for row in notes.read_text().splitlines()]
            return error, supervisor.incidents, starts
        finally:
            supervisor.close()

    return run


def remedies(incidents):
    return [incident.remedy and incident.remedy.value for incident in incidents]


def test_a_stall_climbs_to_one_device(fail_with):
    error, incidents, starts = fail_with("")
    assert remedies(incidents) == ["restart", "no_p2p", "no_nccl", "one_device", "restart", None]
    assert starts[1:5] == [
        (4, True, True, False),
        (4, False, True, False),
        (4, False, False, False),
        (1, False, False, False),
    ]
    assert "no progress" in error.message
    assert "IOMMU" in error.hints[-1]


@pytest.mark.parametrize(
    ("line", "fault", "ladder"),
    [
        ("CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access", "cuda", ["deterministic"]),
        ("failed to query event: CUDA_ERROR_LAUNCH_FAILED", "cuda", ["deterministic"]),
        ("F device_event_mgr.cc:221] Unexpected Event status: 1", "cuda", ["deterministic"]),
        ("NCCL: unhandled system error. Set NCCL_DEBUG=WARN", "nccl", ["no_nccl"]),
        ("NCCL WARN Error: failed to extend /dev/shm/nccl-Ab3 to 9637892", "nccl", ["no_nccl"]),
        ("No OpKernel was registered to support Op 'NcclAllReduce'", "nccl", ["no_nccl"]),
    ],
)
def test_a_fault_gets_the_ladder_of_its_kind(fail_with, line, fault, ladder):
    error, incidents, starts = fail_with(line)
    assert {incident.diagnosis.fault.value for incident in incidents} == {fault}
    assert remedies(incidents)[:3] == ["restart", *ladder, "one_device"]
    assert starts[-1] == (1, True, fault != "nccl", fault == "cuda")
    assert line in error.hints[0]
    assert "cuDNN factory" not in error.hints[0]


@pytest.mark.parametrize(
    "line",
    [
        "OOM when allocating tensor with shape[32,64,512,512] and type float",
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB",
    ],
)
def test_a_lack_of_memory_is_not_retried(fail_with, line):
    error, incidents, _ = fail_with(line)
    assert remedies(incidents) == [None]
    assert "smaller batch" in error.hints[-1]


def test_cudnn_gets_its_own_advice(fail_with):
    error, _, starts = fail_with("Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR")
    assert len(set(starts)) == 1
    assert "cuDNN matches" in error.hints[-1]
