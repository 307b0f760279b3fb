"""Holds a run's present state in the table of `states.py`. Only events change that state."""

from __future__ import annotations

import traceback
from dataclasses import replace

from kerasfleet.ending.states import Event, State
from kerasfleet.r_protocol.errors import FleetError, TrainerError
from kerasfleet.system.shortages import shortage_behind


class Ending:
    def __init__(self) -> None:
        self._state = State()

    @property
    def state(self) -> State:
        return self._state

    def take(self, event: Event, error: FleetError | None = None, reason: str = "") -> None:
        self._state = self._state.after(event, error, reason)

    def fail(self, cause: Exception) -> None:
        """Takes any exception as an error that R can raise."""
        cause = shortage_behind(cause) or cause
        if not isinstance(cause, FleetError):
            unforeseen = TrainerError(
                "kerasfleet met an error that it did not foresee.",
                "Please report this, with the output of fleet_doctor().",
            )
            unforeseen.__cause__, cause = cause, unforeseen
        traceback.clear_frames(cause.__traceback__)
        self.take(Event.ERROR, cause, f"{cause.message} {cause.__cause__ or ''}".strip())

    def close(self) -> State:
        """Hands the last state over. Its error may hold R's memory, which R's thread must free."""
        state, self._state = self._state, replace(self._state, error=None)
        return state
