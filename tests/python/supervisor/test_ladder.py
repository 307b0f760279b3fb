"""Trainers that fail as trainers on four GPUs are reported to: fake ones, and real processes."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import pytest

from fake_host import FakeRun
from kerasfleet.hosts import near
from kerasfleet.hosts.fleet import Berth
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.supervisor.diagnosis import diagnose
from kerasfleet.supervisor.events import Incident
from kerasfleet.supervisor.supervisor import Placement, Supervisor
from kerasfleet.supervisor.watchdog import Watchdog
from kerasfleet.wire.protocol import Start

FAKE = [sys.executable, "-B", str(Path(__file__).with_name("fake_trainer.py"))]
GPUS = tuple(f"GPU:{i}" for i in range(4))
HARMLESS = "E0000 cuda_dnn.cc:8579] Unable to register cuDNN factory"


def fail_with(line):
    """Each trainer prints `line` and dies, or else stalls. Also returns how each was started."""
    run = FakeRun(GPUS)
    for _ in range(20):
        run.trainer.printed = f"{HARMLESS}\n{line}"
        run.trainer.closed, run.trainer.stalled = bool(line), not line
        try:
            run.step()
        except TrainerError as error:
            run.events += run.driver.take_events()
            starts = [
                (len(t.start.devices), not t.env, t.start.nccl, t.start.deterministic)
                for t in run.host.trainers
            ]
            return error, run.seen(Incident), starts
    raise AssertionError("The restarts have no end.")


@pytest.mark.guarantee("never hangs")
@pytest.mark.parametrize(("line", "restarts"), [("", 2), ("CUDA_ERROR_ILLEGAL_ADDRESS", 5)])
def test_real_processes_meet_the_same(line, restarts, tmp_path, monkeypatch):
    monkeypatch.setattr(near, "script_command", lambda _: FAKE)
    env = {**os.environ, "FAKE_LOG": line, "FAKE_NOTES": str(tmp_path / "notes")}
    env["PYTHONPATH"] = str(Path(near.__file__).parents[2])
    incidents, deadline = [], time.monotonic() + 100
    with contextlib.closing(Berth(None)) as berth:
        placement = Placement(near.ProcessHost(berth), Start(GPUS), env, restarts)
        supervisor = Supervisor(placement, Watchdog(None, 60 if line else 1.5))
        with contextlib.closing(supervisor):
            while len(incidents) <= restarts and time.monotonic() < deadline:
                if not supervisor.alive:
                    supervisor.launch()
                if failure := supervisor.poll(0.05)[1]:
                    incidents.append(supervisor.give_up_on(diagnose(failure)))
    starts = [tuple(json.loads(row)) for row in (tmp_path / "notes").read_text().splitlines()]
    _, expected, expected_starts = fail_with(line)
    assert remedies(incidents) == [*remedies(expected)[:restarts], None]
    assert starts == expected_starts[: restarts + 1]
    assert line in supervisor.error_for(incidents[-1]).hints[0]


def remedies(incidents):
    return [incident.remedy and incident.remedy.value for incident in incidents]


def test_a_stall_climbs_to_one_device():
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


NCCL = ["no_p2p", "no_nccl"]


@pytest.mark.parametrize(
    ("line", "fault", "ladder"),
    [
        ("CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access", "cuda", ["deterministic"]),
        ("failed to query event: CUDA_ERROR_LAUNCH_FAILED", "cuda", ["deterministic"]),
        ("F device_event_mgr.cc:221] Unexpected Event status: 1", "cuda", ["deterministic"]),
        ("NCCL: unhandled system error. Set NCCL_DEBUG=WARN", "nccl", NCCL),
        ("NCCL WARN Error: failed to extend /dev/shm/nccl-Ab3 to 9637892", "nccl", NCCL),
        ("No OpKernel was registered to support Op 'NcclAllReduce'", "nccl", NCCL),
    ],
)
def test_a_fault_gets_the_ladder_of_its_kind(line, fault, ladder):
    error, incidents, starts = fail_with(line)
    assert {incident.diagnosis.fault.value for incident in incidents} == {fault}
    assert remedies(incidents)[: len(ladder) + 2] == ["restart", *ladder, "one_device"]
    assert starts[-1] == (1, fault != "nccl", fault != "nccl", fault == "cuda")
    assert line in error.hints[0]
    assert "cuDNN factory" not in error.hints[0]


@pytest.mark.parametrize(
    "line",
    [
        "OOM when allocating tensor with shape[32,64,512,512] and type float",
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB",
    ],
)
def test_a_lack_of_memory_is_not_retried(line):
    error, incidents, _ = fail_with(line)
    assert remedies(incidents) == [None]
    assert "smaller batch" in error.hints[-1]


def test_cudnn_gets_its_own_advice():
    error, _, starts = fail_with("Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR")
    assert len(set(starts)) == 1
    assert "cuDNN matches" in error.hints[-1]
