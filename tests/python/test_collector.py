"""Python's collector frees nothing off R's thread, and is otherwise as the user has it."""

import gc
import threading

import pytest

from kerasfleet.system import collector


@pytest.fixture(autouse=True)
def usual_threshold():
    """conftest.py raises the threshold, but a user's session has Python's own."""
    raised = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*raised)


class Garbage:
    """Notes the thread that frees it."""

    def __init__(self, freed_on):
        self.freed_on, self.itself = freed_on, self

    def __del__(self):
        self.freed_on.append(threading.get_ident())


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


def settings():
    return gc.isenabled(), gc.get_threshold(), gc.get_debug(), list(gc.callbacks)


def test_what_another_thread_would_collect_is_collected_on_this_one(monkeypatch):
    monkeypatch.setattr(collector, "_PAUSE_FACTOR", 0)  # The pause grows with the whole heap.
    monkeypatch.setattr(collector._PROTECTOR, "_due_at", 0.0)
    freed_on, before = [], settings()
    with collector.protecting():
        with collector.protecting():  # as for a run inside another
            pass
        for made in (5000, 10000):
            on_a_thread(lambda: [Garbage(freed_on) and None for _ in range(5000)] + [gc.collect()])
            collector.catch_up()
            assert len(freed_on) == made
    assert set(freed_on) == {threading.get_ident()}
    assert settings() == before


@pytest.mark.parametrize("is_frozen", [False, True])
def test_objects_are_frozen_afterwards_only_if_the_user_had_frozen_them(is_frozen):
    mine = [[]]
    if is_frozen:
        gc.freeze()
    try:
        with collector.protecting():
            on_a_thread(gc.collect)
        assert any(each is mine for each in gc.get_objects()) != is_frozen
    finally:
        gc.unfreeze()


def test_a_collector_that_the_user_has_turned_off_is_not_run(monkeypatch):
    monkeypatch.setattr(collector._PROTECTOR, "_due_at", 0.0)
    freed_on = []
    with collector.protecting():
        on_a_thread(gc.collect)
        gc.disable()
        try:
            Garbage(freed_on)
            collector.catch_up()
            assert freed_on == []
        finally:
            gc.enable()


def test_the_garbage_of_a_busy_thread_does_not_pile_up():
    freed_on, before = [], settings()
    with collector.protecting():
        collector.catch_up()
        for made in range(2000, 40001, 2000):
            on_a_thread(lambda: [Garbage(freed_on) and None for _ in range(2000)])
            collector.catch_up()
            assert len(freed_on) == made
        collector.restore_threshold()
        assert gc.get_threshold() == before[1]
        collector.catch_up()
    assert set(freed_on) == {threading.get_ident()}
    assert settings() == before
