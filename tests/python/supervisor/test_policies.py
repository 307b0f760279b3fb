from types import SimpleNamespace

import pytest

from kerasfleet.arrays.values import Role
from kerasfleet.hosts.devices import choose_devices
from kerasfleet.r_protocol.errors import ArgumentError
from kerasfleet.supervisor.diagnosis import Failure, Fault, diagnose
from kerasfleet.supervisor.pacing import snapshot_due
from kerasfleet.supervisor.remedies import Remedy, next_remedy
from kerasfleet.supervisor.watchdog import Watchdog
from kerasfleet.wire.protocol import (
    Block,
    Cell,
    Load,
    Read,
    RunStep,
    Start,
    TensorType,
    Ticket,
    Variable,
    Xla,
)


def run(step=0, size=100):
    return RunStep(step, Ticket(Block(0, 0, size), (), size), 1, (1,))


def warmed(*seconds, step_timeout=None):
    watchdog = Watchdog(step_timeout, startup_timeout=900)
    for taken in (500, *seconds):
        watchdog.finished(run(), taken)
    return watchdog


def test_the_step_timeout_is_learned_after_the_first_call_and_has_a_floor():
    assert warmed().limit(run()) == 900
    assert warmed(0.01).limit(run()) == 30
    assert warmed(2, 8, 1).limit(run()) == 80
    assert warmed(8).limit(run(size=300)) == 240
    assert warmed(8, step_timeout=5).limit(run()) == 5


def test_a_first_call_has_the_startup_timeout_again_after_a_restart():
    watchdog = warmed(1, step_timeout=5)
    assert watchdog.limit(run(step=1)) == 900
    watchdog.restarted()
    assert watchdog.limit(run()) == 900


def test_a_large_snapshot_gets_more_time():
    watchdog = warmed(1, step_timeout=5)
    large = Variable("model/0", TensorType("float32", (10**9,)), Role.SHARED, False)
    watchdog.finished(Load(SimpleNamespace(captures=[large], xla=Xla.OFF)), 0)
    assert watchdog.limit(Read()) > 200


def test_a_suspension_hardly_counts_as_silence():
    watchdog = warmed(1)
    watchdog.waited(3600)
    assert watchdog.silence < 1


def test_snapshots_are_rare():
    assert snapshot_due(1 << 25, 10, seconds=5, cost=0.1)
    assert not snapshot_due(1 << 25, 10, seconds=1, cost=0.1)


def test_a_warning_about_memory_does_not_hide_a_stall():
    log = "ran out of memory trying to allocate 2GiB. The caller indicates this is not a failure"
    assert diagnose(Failure("stalled", log, stalled=True)).fault is Fault.STALL


def test_remedies_for_nccl_are_passed_over_on_cpus():
    assert next_remedy(Fault.STALL, True, (), Start(("CPU:0", "CPU:1"))) is Remedy.ONE_DEVICE
    assert next_remedy(Fault.ERROR, False, (), Start(("CPU:0",))) is None


def test_devices_come_from_the_argument_the_scope_or_the_machine():
    assert choose_devices(None, (), 0) == ("CPU:0",)
    assert choose_devices(None, (), 2) == ("GPU:0", "GPU:1")
    assert choose_devices(None, ["GPU:1"], 2) == ("GPU:1",)
    assert choose_devices(2, ["GPU:3"], 4) == ("GPU:0", "GPU:1")
    with pytest.raises(ArgumentError, match="sees 2 GPU"):
        choose_devices(3, (), 2)


def test_compiling_for_a_new_shape_is_no_stall():
    def of_rows(rows):
        return RunStep(
            0, Ticket(Block(0, 0, 9), (Cell(0, 9, "uint8", (rows,), False),), 9), rows, (rows,)
        )

    watchdog = Watchdog(5, startup_timeout=900)
    watchdog.finished(Load(SimpleNamespace(number=0, captures=(), xla=Xla.ON)), 0)
    watchdog.finished(of_rows(8), 100)
    assert (watchdog.limit(of_rows(8)), watchdog.limit(of_rows(7))) == (5, 900)
