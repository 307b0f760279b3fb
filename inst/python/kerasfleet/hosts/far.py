"""The host behind a launcher. It alone knows that a link has a delay, and can be made again."""

from __future__ import annotations

from collections.abc import Mapping

from kerasfleet.arrays.values import Array
from kerasfleet.hosts.fleet import Berth
from kerasfleet.launcher.launcher import Launcher
from kerasfleet.launcher.trainer import FarTrainer
from kerasfleet.r_protocol.errors import LauncherError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.supervisor.host import Host, Trainer
from kerasfleet.supervisor.timekeeper import NOTICEABLE_SECONDS, Timekeeper
from kerasfleet.wire.protocol import Command, Done, Start


class FarHost(Host):
    """The `launcher` is connected. With `has_later_epochs`, the run will use its arrays again."""

    cheap_snapshot_bytes = 0

    def __init__(
        self, berth: Berth, launcher: Launcher, has_later_epochs: bool, notices: Notices
    ) -> None:
        super().__init__(berth.feed)
        self.times = _LinkTimekeeper()
        self.delay, machine = launcher.delay, launcher.machine
        self.other_release = "" if machine.version == machine.own_version else machine.fix
        self.ask_machine = launcher.ask
        self._berth = berth
        self._launcher = launcher
        self._has_later_epochs = has_later_epochs
        self._notices = notices

    def launch(self, start: Start, env: Mapping[str, str]) -> Trainer:
        launcher = self._launcher
        return self._berth.trainer_for(
            (start, env, launcher), lambda: FarTrainer(launcher.connection, self.feed, env)
        )

    def recover(self) -> Routine[None]:
        try:
            yield from self._launcher.reconnect(self._notices)
        except LauncherError as error:
            text = "The link to the trainer's machine was lost, and could not be made again."
            raise LauncherError(text, error.message, *error.hints) from None
        self.delay = self._launcher.delay

    def keep(self, trainer: Trainer) -> None:
        self._berth.keep(trainer)

    def lasting_array(
        self, shape: tuple[int, ...], dtype: str, helps_nearby: bool
    ) -> Routine[Array | None]:
        """A far trainer keeps any array that a later epoch would send again."""
        if self._has_later_epochs:
            return self.feed.lasting_array(shape, dtype, may_spill=True)
        return super().lasting_array(shape, dtype, helps_nearby)


class _LinkTimekeeper(Timekeeper):
    """Whenever both the session and the trainer wait, they wait for the link."""

    def __init__(self) -> None:
        super().__init__()
        self._link = 0.0
        self._waited = 0.0  # by the session, for the answers that come next
        self._was_answered = False

    def waited_for_answers(self, seconds: float) -> None:
        self._waited = seconds + (0 if self._was_answered else self._waited)
        self._was_answered = False

    def waited_for_snapshot(self, seconds: float) -> None:
        self._link += seconds

    def count(
        self, command: Command, done: Done, receiving: float, is_warm: bool, is_startup: bool
    ) -> None:
        super().count(command, done, receiving, is_warm, is_startup)
        self._was_answered = True
        if is_warm:
            both = min(done.idle, self._waited)
            self._waited -= both
            self._link += both + receiving
            self.snapshots -= receiving

    def causes_of_idling(self) -> dict[str, float]:
        return {"link": self._link}

    def advice(self) -> str:
        if self._link <= max(NOTICEABLE_SECONDS, self.computing / 4):
            return ""
        return (
            f"The link has held the devices back for {self._link:.1f} s, and they have computed "
            f'for {self.computing:.1f} s. `vignette("launcher")` says what helps.'
        )
