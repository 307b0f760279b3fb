"""A run's present state in the table of `states.py`, and the reasons that go with it."""

from __future__ import annotations

import traceback
from dataclasses import replace

from kerasfleet.ending.states import Event, Phase, State
from kerasfleet.errors import FleetError, TrainerError
from kerasfleet.routines import Status
from kerasfleet.shortages import shortage_behind


class Ending:
    def __init__(self) -> None:
        self._state = State()
        self._error: FleetError | None = None
        self._reason = ""

    @property
    def phase(self) -> Phase:
        return self._state.phase

    @property
    def winds_down(self) -> bool:
        return self._state.winds_down

    @property
    def status(self) -> Status | None:
        return self._state.status

    @property
    def error(self) -> FleetError | None:
        """The first, unless R holds that one."""
        return self._error

    @property
    def reason(self) -> str:
        """The first error in words, for the other workers."""
        return self._reason

    def take(self, event: Event) -> None:
        self._state = self._state.after(event)

    def fail(self, cause: Exception) -> None:
        cause = shortage_behind(cause) or cause
        if not isinstance(cause, FleetError):
            unforeseen = TrainerError(
                "kerasfleet met an error that it did not foresee.",
                "Please report this, with the output of fleet_doctor().",
            )
            unforeseen.__cause__, cause = cause, unforeseen
        traceback.clear_frames(cause.__traceback__)
        self._error = self._error or cause
        self.fail_in_r(f"{cause.message} {cause.__cause__ or ''}".strip())

    def fail_in_r(self, reason: str) -> None:
        """For an error that R holds, and will raise itself."""
        self._reason = self._reason or reason
        self.take(Event.ERROR)

    def adopt(self, status: Status, error: FleetError | None) -> None:
        """Ends as another worker has."""
        self._state, self._error = replace(self._state, status=status), error

    def forget_error(self) -> None:
        """An error may hold R's memory, which only R's own thread may free."""
        self._error = None
