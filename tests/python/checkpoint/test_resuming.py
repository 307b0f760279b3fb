"""A checkpoint resumes its own fit, at the same row, and refuses another."""

import numpy as np
import pytest

from checkpointed import SGD, Adam, X, Y, at_epoch_end, contents, fail, run, trained
from driving import assert_same_weights, dense, keras, twins


def rate(model):
    return pytest.approx(float(model.optimizer.learning_rate))


def frozen():
    model = dense()
    model.layers[1].trainable = False
    return model


def test_another_fit_is_refused_and_nothing_is_touched(tmp_path):
    def huber(delta=1.0, **compiling):
        return dense(loss=keras.losses.Huber(delta), **compiling)

    trained(huber(), tmp_path)
    before, other_y, partly_frozen = contents(tmp_path), Y.copy(), huber()
    other_y[17, 1] += 1
    partly_frozen.layers[1].trainable = False
    for model, arrays, text in [
        (dense(), (X, Y), "is now mean_squared_error"),
        (huber(2.0), (X, Y), "delta = 2"),
        (huber(loss_weights=[3.0]), (X, Y), "with the weights 3"),
        (huber(optimizer="adam"), (X, Y), "was SGD, and is now Adam"),
        (partly_frozen, (X, Y), "`weights[[1]]` was trainable"),
        (huber(), (X[:20], Y[:20]), "(20, 4)"),
        (huber(), (X, other_y), "other values"),
    ]:
        weights = model.get_weights()
        assert text in run(model, tmp_path, arrays, epochs=2)["error"]["message"]
        np.testing.assert_equal(model.get_weights(), weights)
        assert contents(tmp_path) == before
    same_values = np.asfortranarray(X, "float64"), Y
    assert trained(huber(), tmp_path, same_values, epochs=2, devices=2)["steps"] == 3


def test_always_takes_the_weights_and_says_what_it_left(tmp_path):
    first, second, third = dense(), dense(optimizer=Adam(0.01), loss="mae"), dense()
    trained(first, tmp_path)
    reference = dense(optimizer=Adam(0.01), loss="mae")
    reference.set_weights(first.get_weights())
    reference.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    outcome = trained(second, tmp_path, resume="always", epochs=2)
    assert "Not restored: the optimizer's state; the running metrics." in str(outcome["messages"])
    assert_same_weights(second, reference)

    third.compile("sgd", "sparse_categorical_crossentropy")  # It rejects the stored batches.
    labels = X, np.arange(24) % 2
    trained(third, tmp_path, labels, resume="always", epochs=2)
    np.testing.assert_equal(third.get_weights(), second.get_weights())
    assert trained(third, tmp_path, labels, resume="always", epochs=3)["steps"] == 3
    wider = dense(keras.layers.Dense(3))
    assert "another model" in run(wider, tmp_path, resume="always")["error"]["message"]


def test_never_keeps_the_old_files_out_of_reach_until_there_is_a_new_one(tmp_path):
    trained(dense(), tmp_path, epochs=2)
    old = sorted(contents(tmp_path).values())
    failing = keras.callbacks.LambdaCallback(on_train_begin=lambda _: fail())
    assert run(dense(), tmp_path, resume="never", callbacks=[failing])["status"] == "failed"
    assert sorted(contents(tmp_path).values()) == old
    assert trained(dense(), tmp_path)["steps"] == 3
    assert list(contents(tmp_path)) == ["checkpoint-000001.zip"]


def test_a_changed_rate_wins_and_a_lowered_one_is_restored(tmp_path):
    model = dense()
    lowering = at_epoch_end(0, lambda: model.optimizer.learning_rate.assign(0.02))
    trained(model, tmp_path, callbacks=[lowering])
    for epochs, again in [(2, model), (3, dense())]:
        assert len(trained(again, tmp_path, epochs=epochs)["messages"]) == 1
        assert rate(again) == 0.02
    schedule = keras.optimizers.schedules.ExponentialDecay(0.004, 10, 1.0)
    for epochs, new, value in [(4, 0.001, 0.001), (5, schedule, 0.004), (6, 0.003, 0.003)]:
        changed = dense(optimizer=SGD(new, 0.9))
        assert "learning rate was" in trained(changed, tmp_path, epochs=epochs)["messages"][0]
        assert rate(changed) == value
        assert int(changed.optimizer.iterations) == 3 * epochs


@pytest.mark.parametrize("failing_epoch", [0, 1])
def test_the_same_model_resumes_after_a_callback_has_rebuilt_it(failing_epoch, tmp_path):
    def unfreezing(model):
        def unfreeze():
            model.layers[1].trainable = True
            model.compile(Adam(0.01), "mae")
            model.make_train_function(force=True)

        return at_epoch_end(0, unfreeze)

    model, reference = twins(frozen)
    callbacks = [unfreezing(model), at_epoch_end(failing_epoch, fail)]
    assert run(model, tmp_path, epochs=2, callbacks=callbacks)["status"] == "failed"
    for epochs in (2, 3):
        trained(model, tmp_path, epochs=epochs, callbacks=callbacks[:1])
    # In two calls, since fit() on JAX cannot go on after a callback has compiled the model.
    reference.fit(X, Y, 8, 1, verbose=0, shuffle=False)
    unfreezing(reference).on_epoch_end(0, {})
    reference.fit(X, Y, 8, 2, verbose=0, shuffle=False)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("with_steps", [False, True])
def test_other_batch_sizes_train_each_row_once(with_steps, tmp_path):
    rows = np.arange(60, dtype="int32")[:, None], np.full((60, 1), 1000.0)
    for size, last in [(6, 2), (10, 3), (3, None)]:
        # Each row has a weight, which goes up by one whenever the row is trained.
        table = keras.layers.Embedding(60, 1, embeddings_initializer="zeros")
        model = keras.Sequential([keras.Input((1,), dtype="int32"), table, keras.layers.Flatten()])
        model.compile(SGD(1.0), keras.losses.MeanAbsoluteError(reduction="sum"))
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, _, last=last: step == last and fail()
        )
        data = {"batch_size": size, "shuffle": True, "steps": 60 // size if with_steps else None}
        outcome = run(model, tmp_path, rows, data=data, epochs=2, callbacks=[stop] * bool(last))
    assert (outcome["status"], outcome["warnings"]) == ("completed", [])
    np.testing.assert_allclose(model.get_weights()[0], 2)
