"""Versions of Keras and TensorFlow that kerasfleet cannot use are refused before any work."""

import pytest
from tensorflow.python.distribute import values_util

from driving import dense, drive, keras, regression, tf
from kerasfleet.program import keras_private


def test_an_older_keras_is_refused(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.9.2")
    error = drive("fit", dense(), regression())["error"]
    assert error["kind"] == "model"
    assert "3.9.2 is too old" in error["message"]


@pytest.mark.parametrize(
    ("name", "remove"),
    [
        ("_moments", lambda patch: patch.delattr(keras.layers.BatchNormalization, "_moments")),
        ("_old_mask", lambda patch: patch.setattr(keras_private, "MASK_TAG", "_old_mask")),
        ("is_saving", lambda patch: patch.delattr(values_util, "is_saving_non_distributed")),
    ],
)
def test_a_missing_private_api_is_named_with_the_versions(name, remove, monkeypatch):
    model = dense()
    remove(monkeypatch)
    outcome = drive("fit", model, regression(), devices=1)
    assert outcome["error"]["kind"] == "model"
    for part in (name, keras.__version__, tf.__version__):
        assert part in outcome["error"]["message"]
    assert not model.optimizer.built
