"""A small model has a snapshot of each epoch, but is written only when something can look at it."""

from unittest import mock

import pytest

from checkpointed import X, Y, run, trained
from driving import assert_same_weights, dense, keras, kill_trainer, twins
from kerasfleet.engine.mirror import Mirror
from kerasfleet.jobs.passes import Passes


def build():
    return dense(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), metrics=["mae"])


@pytest.mark.guarantee("same answer")
def test_the_results_are_those_of_a_fit_that_is_watched():
    def train(model, *callbacks):
        plateau = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9)
        validation = {"kind": "arrays", "value": [X[:8], Y[:8]], "batch_size": 8}
        given = {"epochs": 5, "validation": validation, "callbacks": [plateau, *callbacks]}
        original = Mirror.update_model
        with mock.patch.object(Mirror, "update_model", autospec=True, side_effect=original) as spy:
            return trained(model, None, **given)["logs"], spy.call_count

    model, watched = twins(build)
    expected, updates = train(watched, keras.callbacks.LambdaCallback())
    assert updates == 10
    assert train(model) == (expected, 3)  # Two are in the first epoch, which traces the validation.
    assert_same_weights(model, watched, tolerance=0)


@pytest.mark.in_full
def test_a_trainer_that_is_lost_for_good_costs_no_finished_epoch(monkeypatch):
    def beginning(passes, this, begin=Passes.begin):
        if this.epoch == 3:
            kill_trainer()
        return begin(passes, this)

    model, reference = twins(build)
    expected = trained(reference, None, epochs=3)
    monkeypatch.setattr(Passes, "begin", beginning)
    outcome = run(model, None, epochs=5, control={"isolation": "process", "max_restarts": 0})
    assert (outcome["status"], outcome["logs"]) == ("failed", expected["logs"])
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        assert ours.tobytes() == theirs.tobytes()
