"""Restarts, replays, pacing and divergence, on a fake host."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_host import FakeRun
from kerasfleet.engine import snapshots
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.supervisor.events import (
    BadLoss,
    BadStep,
    Incident,
    MetricsReady,
    SnapshotReady,
    StepsDone,
    StepSkipped,
)
from kerasfleet.wire.protocol import Failed, Kind

STEPS = 14
some_steps = st.sets(st.integers(1, STEPS), max_size=3)


def one_by_one(bad_steps, bad_losses, on_nan, stops):
    """The reference: a loop that looks after each step. Returns its batches and its findings."""
    trained, found = [], []
    for number in range(1, STEPS + 1):
        if number in bad_steps and on_nan == "stop":
            return trained, [*found, (BadStep, number)]
        if number in bad_steps and on_nan == "skip":
            found.append((StepSkipped, number))
            continue
        trained.append(math.inf if number in bad_steps else number)
        is_first = all(kind is not BadLoss for kind, _ in found)
        if number in bad_losses and is_first and (stops or on_nan != "continue"):
            found.append((BadLoss, number))
            if stops:
                break
    return trained, found


@pytest.mark.guarantee("every batch once")
@settings(max_examples=500)
@given(
    some_steps,
    some_steps,
    st.sampled_from(["stop", "skip", "continue"]),
    st.booleans(),
    st.sampled_from(["CPU:0", "GPU:0"]),
    st.data(),
)
def test_values_that_are_not_finite_are_found_as_by_a_look_after_each_step(
    bad_steps, bad_losses, on_nan, stops, device, data
):
    """The bundles, the trainer's pace and its crashes are random."""
    run = FakeRun((device,), stops, on_nan=on_nan, max_restarts=99)
    while run.submitted < STEPS and not run.driver.divergences.has_stopped:
        if not run.driver.room_for(Kind.TRAIN):
            run.step()
            continue
        run.driver.snapshots.deadline = data.draw(st.sampled_from([math.inf, math.inf, 0]))
        run.submit(data.draw(st.integers(1, min(4, STEPS - run.submitted))), bad_steps, bad_losses)
        run.trainer.closed |= data.draw(st.integers(0, 7)) == 7
        run.step(data.draw(st.integers(0, 3)))
    run.take_snapshot()
    trained, found = one_by_one(bad_steps, bad_losses, on_nan, stops)
    assert run.trained == trained
    events = sorted(run.seen(BadStep, StepSkipped, BadLoss), key=lambda event: event.number)
    assert [(type(event), event.number) for event in events] == found
    assert run.driver.steps_held == run.driver.steps_done == len(trained + run.seen(StepSkipped))
    assert run.host.feed.held_bytes == 0


def test_ten_bad_steps_in_a_row_stop_a_fit_that_skips():
    run = FakeRun(on_nan="skip")
    run.submit(20, bad_steps=range(3, 20))
    run.take_snapshot()
    assert [event.number for event in run.seen(StepSkipped)] == list(range(3, 12))
    assert ([event.number for event in run.seen(BadStep)], run.trained) == ([12], [1, 2])


def test_metrics_come_without_a_snapshot_unless_a_step_was_bad():
    run = FakeRun(on_nan="skip")
    run.submit(3)
    run.driver.snapshots.request_metrics()
    run.settle()
    assert not run.seen(SnapshotReady)
    run.submit(3, bad_steps=[5], bad_losses=[5])
    run.driver.snapshots.request_metrics()
    run.settle()
    assert [event.reading.values["loss"] for event in run.seen(MetricsReady)] == [(3,), (5,)]
    assert run.trained == [1, 2, 3, 4, 6]


@pytest.mark.guarantee("never hangs")
@pytest.mark.parametrize(("fault", "kind"), [("closed", "crash"), ("stalled", "stall")])
def test_a_failed_trainer_is_replaced_and_no_bundle_is_told_of_twice(fault, kind):
    run = FakeRun()
    for _ in range(3):
        run.submit(2)
    run.step(6)  # Four commands set the trainer up.
    setattr(run.trainer, fault, True)
    run.take_snapshot()
    assert [(each.step, each.diagnosis.fault.value) for each in run.seen(Incident)] == [(5, kind)]
    assert (len(run.seen(StepsDone)), run.host.recoveries) == (3, 1)
    assert run.trained == [1, 2, 3, 4, 5, 6]


def test_only_restarts_without_progress_count_towards_the_limit():
    run = FakeRun(max_restarts=1)
    for _ in range(3):
        run.submit()
        run.trainer.closed = True
        run.take_snapshot()
    run.trainer.closed = True
    run.step()
    run.trainer.closed = True
    with pytest.raises(TrainerError, match="crashed at step 4"):
        run.step()
    assert run.trained == [1, 2, 3]


@pytest.mark.parametrize(("answered", "advice"), [(0, "installation"), (4, "labels out of range")])
def test_the_data_is_blamed_for_an_error_only_once_the_trainer_has_started(answered, advice):
    run = FakeRun()
    run.submit()
    run.step(answered)
    run.trainer.exchange = lambda *_: [Failed("OSError: no luck")]
    with pytest.raises(TrainerError, match="raised an error") as raised:
        run.step(0)
    evidence, hint = raised.value.hints
    assert evidence == "no luck"
    assert advice in hint


@pytest.mark.parametrize(("guess", "count"), [(0, 2), (100, 0)])
def test_a_long_log_gets_a_snapshot_only_if_that_is_cheap(guess, count, monkeypatch):
    monkeypatch.setattr(snapshots, "guess_snapshot_seconds", lambda _: guess)
    run = FakeRun()
    for _ in range(2100):
        run.submit()
        run.step()
        run.host.times.last_snapshot = 0
    assert len(run.seen(SnapshotReady)) == count


def test_a_hosts_delay_lets_more_batches_be_on_their_way_in_larger_bundles():
    def bundles(delay):
        run = FakeRun()
        run.host.delay, run.host.times.per_batch[0] = delay, 0.05
        sizes = []
        while room := run.driver.room_for(Kind.TRAIN, 0):
            run.submit(room)
            sizes.append(room)
        return sizes

    assert bundles(0) == [1] * 4
    assert bundles(0.5) == [2] * (4 + 15)  # A bundle has 0.1 s of steps, and 1.5 s are on the way.
