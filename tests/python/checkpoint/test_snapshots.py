"""Where a snapshot is kept within an epoch, and what its time is put down to."""

import os
import time

import numpy as np
import pytest

from driving import assert_same_weights, dense, fit, kill_trainer, one_device, regression, twins
from kerasfleet.engine import snapshots
from kerasfleet.jobs import tally


@pytest.mark.in_full
@pytest.mark.parametrize(("is_large", "seed"), [(False, None), (True, 1), (True, None)])
def test_what_a_generator_sees_of_the_model_within_an_epoch(is_large, seed, monkeypatch, tmp_path):
    if is_large:
        monkeypatch.setattr(tally, "_LARGE_BYTES", 0)
    model, reference = twins(dense)
    batches, steps_seen = regression([6] * 30), set()

    def watching():
        for number, batch in enumerate(batches):
            steps_seen.add(int(np.asarray(model.optimizer.iterations)))
            if number == 20:
                kill_trainer()
            yield batch

    control = {"isolation": "process", "checkpoint_every": 1e-3, "prefetch": 2}
    outcome = fit(model, watching(), 1, seed=seed, control=control, checkpoint=str(tmp_path))
    assert len(outcome["incidents"]) == 1
    assert (len(steps_seen) > 1) == (is_large and seed is None)
    assert outcome["logs"] == [pytest.approx(one_device(reference, batches), rel=1e-5)]
    assert_same_weights(model, reference)


def test_a_slow_disk_counts_as_snapshots_and_not_as_input(monkeypatch, tmp_path):
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda _: syncs.append(time.sleep(0.3)))
    value = [{".kind": "python", "value": part} for part in regression()[0]]
    data = {"kind": "arrays", "value": value}
    outcome = fit(dense(), [], 1, data=data, epochs=5, checkpoint=str(tmp_path))
    assert outcome["timing"]["snapshots"] >= 0.3 * len(syncs) > 0
    assert outcome["messages"] == []


@pytest.mark.parametrize(("guess", "is_early"), [(0, True), (100, False)])
def test_the_first_snapshot_waits_if_it_is_likely_to_cost_much(guess, is_early, monkeypatch):
    sizes = set()
    monkeypatch.setattr(tally, "_LARGE_BYTES", 0)  # So the model shows each snapshot.
    monkeypatch.setattr(snapshots, "guess_snapshot_seconds", lambda size: sizes.add(size) or guess)
    model, steps_seen = dense(), set()

    def watching():
        for batch in regression([1 << 18]) * 12:  # 6 MB each
            steps_seen.add(int(np.asarray(model.optimizer.iterations)))
            yield batch

    fit(model, watching(), 1, control={"prefetch": 1})
    assert (len(steps_seen) > 1) == is_early
    assert min(sizes) >= 2 * 4 * model.count_params()  # The weights and their momentum.
