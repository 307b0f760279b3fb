"""The phases of a run's ending, and the events that move it on. No I/O, no clock.

A run that ends early first brings the model to the last step that can be had. After an
error it *drains*: the batches before the error are still trained. When told to stop it
*halts*: only the step in flight is finished. If told again, or if that fails or takes too
long, it makes do with the last snapshot. Every run then saves, and nothing cuts that short.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.r_protocol.routines import Status


class Phase(enum.Enum):
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    HALTING = enum.auto()
    SAVING = enum.auto()
    LEAVING = enum.auto()  # waits until the other workers have saved too
    ENDED = enum.auto()


class Event(enum.Enum):
    DONE = "the phase's own work is done"
    STOPPED = "a callback, or the end of the data, has stopped the job"
    ERROR = "an error was raised"
    INTERRUPT = "the user has pressed Ctrl-C"
    TIME_UP = "the time limit has passed"
    SIGNAL = "a scheduler has sent a signal"
    OVERDUE = "the time that such a signal leaves for a step has passed"
    ALARM = "another worker has ended"
    # Once that worker's reason is known, one of these follows. They change only the status.
    PEER_ERROR = "that worker has failed, or is lost"
    PEER_INTERRUPT = "that worker was interrupted"
    PEER_TIME_UP = "that worker has reached its time limit"
    PEER_SIGNAL = "that worker has got a scheduler's signal"


# For each phase: the next phase after an event. Any event that is not listed changes nothing.
_NEXT_PHASE = {
    Phase.RUNNING: {
        Event.DONE: Phase.SAVING,
        Event.STOPPED: Phase.SAVING,
        Event.ERROR: Phase.DRAINING,
        Event.ALARM: Phase.DRAINING,
        Event.INTERRUPT: Phase.HALTING,
        Event.TIME_UP: Phase.HALTING,
        Event.SIGNAL: Phase.HALTING,
    },
    Phase.DRAINING: {
        Event.DONE: Phase.SAVING,
        Event.ERROR: Phase.SAVING,
        Event.INTERRUPT: Phase.HALTING,
        Event.TIME_UP: Phase.HALTING,
        Event.SIGNAL: Phase.HALTING,
    },
    Phase.HALTING: {
        Event.DONE: Phase.SAVING,
        Event.ERROR: Phase.SAVING,
        Event.INTERRUPT: Phase.SAVING,
        Event.OVERDUE: Phase.SAVING,
    },
    Phase.SAVING: {Event.DONE: Phase.LEAVING, Event.ERROR: Phase.LEAVING},
    Phase.LEAVING: {
        Event.DONE: Phase.ENDED,
        Event.INTERRUPT: Phase.ENDED,
        Event.OVERDUE: Phase.ENDED,
    },
    Phase.ENDED: {},
}

# The status that each event stands for. The one that comes last in this table is reported.
_STATUSES = {
    Event.DONE: Status.COMPLETED,
    Event.STOPPED: Status.STOPPED,
    Event.TIME_UP: Status.STOPPED,
    Event.ERROR: Status.FAILED,
    Event.INTERRUPT: Status.INTERRUPTED,
    Event.SIGNAL: Status.PREEMPTED,
}
_PRECEDENCE = [None, *_STATUSES.values()]

PEER_EVENTS = {
    Status.FAILED: Event.PEER_ERROR,
    Status.INTERRUPTED: Event.PEER_INTERRUPT,
    Status.STOPPED: Event.PEER_TIME_UP,
    Status.PREEMPTED: Event.PEER_SIGNAL,
}
_STATUSES |= {event: status for status, event in PEER_EVENTS.items()}


@dataclass(frozen=True)
class State:
    """`status` is None while the run goes on, or until another worker's reason is known."""

    phase: Phase = Phase.RUNNING
    status: Status | None = None
    error: FleetError | None = None  # the first one that the core holds; R raises its own errors
    reason: str = ""  # the first error of either in words, for the other workers

    @property
    def winds_down(self) -> bool:
        return self.phase in (Phase.DRAINING, Phase.HALTING)

    def after(self, event: Event, error: FleetError | None = None, reason: str = "") -> State:
        phase = _NEXT_PHASE[self.phase].get(event, self.phase)
        status = max(self.status, self._status_of(event), key=_PRECEDENCE.index)
        return State(phase, status, self.error or error, self.reason or reason)

    def _status_of(self, event: Event) -> Status | None:
        if event is Event.DONE and self.phase is not Phase.RUNNING:
            return None
        if event is Event.TIME_UP and self.phase is not Phase.RUNNING:
            return None
        is_over = self.phase in (Phase.LEAVING, Phase.ENDED)
        return None if is_over else _STATUSES.get(event)


STEP_SECONDS = 6.0  # from a signal, for the step in flight; the rest of 10 s is the checkpoint's
USER_CODE_SECONDS = 2.0  # for a generator or callback to return, when no signal presses


@dataclass(frozen=True)
class Moments:
    """When each cause from outside came, or will come. Infinity stands for never."""

    signal: float
    time_limit: float
    alarm: float

    def events(self, now: float, in_user_code: bool = False) -> list[Event]:
        """The events that hold by `now`. With `in_user_code`, only those that break it off."""
        moments = {
            Event.SIGNAL: self.signal,
            Event.OVERDUE: self.signal + STEP_SECONDS,
            Event.TIME_UP: self.time_limit + USER_CODE_SECONDS * in_user_code,
            Event.ALARM: self.alarm + USER_CODE_SECONDS,
        }
        return [event for event, moment in moments.items() if now >= moment]
