"""Small batches from Python travel in bundles, and are still trained one by one."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from driving import as_dataset, assert_same_weights, dense, drive, one_device, regression, twins
from kerasfleet.batches.batch import Batch
from kerasfleet.engine.driver import Driver
from kerasfleet.jobs.bundler import Bundler
from kerasfleet.sources.tf_data.bulk import BulkReader
from kerasfleet.wire.protocol import TensorType

ROWS = [3 if number in (70, 71, 130) else 4 for number in range(200)]


@pytest.fixture(autouse=True)
def bundles(monkeypatch):
    """Has bundles of up to 16 asked for however slow the machine is, and lists their sizes."""
    sizes, room_for, submit = [], Driver.room_for, Driver.submit

    def noting(driver, step, batch, *others):
        sizes.append(batch.count)
        return submit(driver, step, batch, *others)

    monkeypatch.setattr(Driver, "room_for", lambda driver, kind: room_for(driver, kind) and 16)
    monkeypatch.setattr(Driver, "submit", noting)
    monkeypatch.setattr("kerasfleet.arrays.bundles.most_to_hold", lambda _: 16)
    monkeypatch.setattr("kerasfleet.arrays.bundles.DRAWING_SECONDS", 60)
    return sizes


def train(model, dataset, steps=None, **arguments):
    data = {"kind": "dataset", "value": dataset, "steps": steps}
    return drive("fit", model, [], data=data, devices=2, **arguments)


@pytest.mark.in_full
def test_epochs_end_and_start_over_where_those_of_fit_do(bundles):
    known = as_dataset(regression(ROWS))
    unknown = known.filter(lambda *_: True)
    for dataset, steps in ((known, None), (unknown, None), (known.repeat(), 75), (known, 100)):
        bundles.clear()
        model, reference = twins(dense)
        outcome = train(model, dataset, steps, epochs=3)
        reference.fit(
            known.repeat(), steps_per_epoch=steps or 200, epochs=3, shuffle=False, verbose=0
        )
        assert outcome["steps"] == outcome["drawn"][0] == 3 * (steps or 200)
        assert max(bundles) == 16
        assert_same_weights(model, reference, 1e-4)


def test_a_fault_within_a_bundle_names_its_batch_and_keeps_those_before_it(bundles):
    batches = regression([4] * 40)
    _, reference = twins(dense)
    one_device(reference, batches[:25])
    batches[25][0][2, 1] = np.nan
    with_nan = as_dataset(batches)
    failing = with_nan.map(lambda x, y: (tf.debugging.check_numerics(x, "Broken"), y))
    for dataset, text in ((with_nan, "Batch 26 of the"), (failing, "failed at batch 26")):
        bundles.clear()
        model, _ = twins(dense)
        outcome = train(model, dataset)
        assert text in outcome["error"]["message"]
        assert bundles == [16, 9]
        assert_same_weights(model, reference)


def test_an_iterator_may_fill_the_same_arrays_again_and_then_fail(bundles):
    batches = regression([4] * 25)

    def refilling():
        x, y = map(np.copy, batches[0])
        for x[:], y[:] in batches:
            yield x, y
        raise OSError("No more files.")

    model, reference = twins(dense)
    outcome = drive("fit", model, refilling(), devices=2)
    one_device(reference, batches)
    assert "failed at batch 26" in outcome["error"]["message"]
    assert bundles == [16, 9]
    assert_same_weights(model, reference)


def test_a_dataset_that_is_read_in_bulk_keeps_each_batchs_names_shapes_and_text():
    lengths = [3, 1, 4, 4, 2]
    batches = [({"b": np.ones((2, n), "f4") * n, "a": np.array([b"x" * n] * n)},) for n in lengths]
    spec = ({"b": tf.TensorSpec((2, None)), "a": tf.TensorSpec((None,), tf.string)},)
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
    reader, iterator = BulkReader(spec), iter(dataset)
    *read, end = *reader.read(iterator, 3), *reader.read(iterator, 3)
    assert end is None
    for (ours,), (theirs,) in zip(read, batches, strict=True):
        assert {name: leaf["value"].tolist() for name, leaf in ours.items()} == {
            name: array.tolist() for name, array in theirs.items()
        }


def test_a_bundle_that_was_put_back_comes_in_no_larger_parts_than_are_asked_for():
    def take(most):
        with pytest.raises(StopIteration) as end:
            next(bundler.take(0, most))
        return end.value.value.count, end.value.value.arrays[0].tolist()

    bundler = Bundler(mock.Mock(), 0, None)
    bundler.put_back(Batch(0, (np.arange(10),), (TensorType("int64", (None,)),), count=5))
    assert [take(most) for most in (1, 2, 9)] == [(1, [0, 1]), (2, [2, 3, 4, 5]), (2, [6, 7, 8, 9])]
