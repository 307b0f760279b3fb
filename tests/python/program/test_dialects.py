import keras

from driving import dense, drive, regression


def test_an_older_keras_is_refused(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.9.2")
    error = drive("fit", dense(), regression())["error"]
    assert error["kind"] == "model"
    assert "3.9.2 is too old" in error["message"]
