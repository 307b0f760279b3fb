import math

import pytest

from kerasfleet.ending.states import Event, Moments, Phase, State
from kerasfleet.r_protocol.routines import Status


def after(*names):
    state = State()
    for name in names:
        state = state.after(Event[name])
    return state


@pytest.mark.parametrize(
    ("events", "phase", "status"),
    [
        ("DONE DONE DONE", "ENDED", "COMPLETED"),
        ("DONE ERROR", "LEAVING", "FAILED"),
        ("DONE DONE TIME_UP SIGNAL", "LEAVING", "COMPLETED"),
        ("ERROR", "DRAINING", "FAILED"),
        ("ERROR TIME_UP", "HALTING", "FAILED"),
        ("ERROR INTERRUPT", "HALTING", "INTERRUPTED"),
        ("TIME_UP TIME_UP DONE", "SAVING", "STOPPED"),
        ("INTERRUPT INTERRUPT", "SAVING", "INTERRUPTED"),
        ("INTERRUPT SIGNAL SIGNAL", "HALTING", "PREEMPTED"),
        ("SIGNAL OVERDUE ERROR", "LEAVING", "PREEMPTED"),
        ("ALARM PEER_ERROR", "DRAINING", "FAILED"),
        ("ALARM PEER_INTERRUPT DONE", "SAVING", "INTERRUPTED"),
        ("ALARM PEER_TIME_UP", "DRAINING", "STOPPED"),
        ("ALARM PEER_SIGNAL ERROR", "SAVING", "PREEMPTED"),
    ],
)
def test_what_events_lead_to(events, phase, status):
    assert after(*events.split()) == State(Phase[phase], Status[status])


@pytest.mark.parametrize("event", [e for e in Event if e not in (Event.DONE, Event.ERROR)])
def test_nothing_from_outside_cuts_saving_short(event):
    assert after("DONE").after(event).phase is Phase.SAVING


def test_only_a_signal_breaks_into_the_users_code_at_once():
    assert Moments(math.inf, 10, math.inf).events(11) == [Event.TIME_UP]
    assert Moments(math.inf, 10, 10).events(11, in_user_code=True) == []
    assert Moments(10, math.inf, math.inf).events(10, in_user_code=True) == [Event.SIGNAL]
