"""Keeps trainers between the calls inside a with_fleet()."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from kerasfleet.feed.store import Feed
from kerasfleet.launcher.launcher import Launcher, Route
from kerasfleet.program.kept import Kept
from kerasfleet.supervisor.host import Trainer
from kerasfleet.wire.protocol import Failed, Reset

_ANSWER_SECONDS = 5.0  # for a kept trainer to show that it is neither dead nor frozen


class Berth:
    """What one call leaves to the next: a feed, and perhaps an idle trainer and its launcher."""

    def __init__(self, temporary_folder: str | None) -> None:
        self._resources = contextlib.ExitStack()
        self.feed = self._resources.enter_context(contextlib.closing(Feed()))
        self._temporary_folder = temporary_folder
        self._cache_folder = ""
        self._kept: Trainer | None = None
        self._launched: object = None  # how the latest trainer was started
        self._launcher: Launcher | None = None
        self._resets = itertools.count()

    def cache_folder(self) -> str:
        """Where trainers may keep compiled steps, or "" if there is no room."""
        if not self._cache_folder:
            with contextlib.suppress(OSError):
                folder = tempfile.TemporaryDirectory(prefix="compiled", dir=self._temporary_folder)
                self._cache_folder = self._resources.enter_context(folder)
        return self._cache_folder

    def launcher_for(self, route: Route) -> Launcher:
        """A launcher outlasts its trainers, so that a job keeps its place on the far machine."""
        if self._launcher is None or self._launcher.route != route:
            self._end_launcher()
            self._launcher = Launcher(route)
        self._launcher.route = route
        return self._launcher

    def trainer_for(self, how: object, launch: Callable[[], Trainer]) -> Trainer:
        """The kept trainer, if it answers and its `how` is equal. Otherwise a new one."""
        kept = self._kept
        if kept is not None and self._launched == how and self._answers(kept):
            self._kept = None
            return kept
        self._end_kept()
        self._launched = how
        return launch()

    def keep(self, trainer: Trainer) -> None:
        """Takes a trainer that has no batch to run, and has it drop the model at once."""
        self._kept = trainer
        trainer.channel.send(Reset(next(self._resets)))
        if not trainer.channel.flush(_ANSWER_SECONDS):
            self._end_kept()

    def close(self) -> None:
        self._end_launcher()
        self._end_kept()
        self.feed.close()  # First, since it takes file descriptors to remove a folder.
        self._resources.close()

    def _end_launcher(self) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher is not None:
            self._end_kept()
            launcher.close()

    def _end_kept(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept.close()

    def _answers(self, trainer: Trainer) -> bool:
        reset, deadline = Reset(next(self._resets)), time.monotonic() + _ANSWER_SECONDS
        trainer.channel.send(reset)
        while not trainer.channel.closed and (left := deadline - time.monotonic()) > 0:
            for message in trainer.channel.exchange(left):
                if isinstance(message, Failed):
                    return False
                if isinstance(message, Reset) and message == reset:
                    return True
        return False


class Fleet:
    """The berths that are not in use. A call inside another's callback gets one of its own."""

    def __init__(self) -> None:
        self.exports: Kept[Any] = Kept()  # what the session's backend has made of traces
        self._free: list[Berth] = []

    @contextlib.contextmanager
    def berth(self, temporary_folder: str | None) -> Iterator[Berth]:
        berth = self._free.pop() if self._free else Berth(temporary_folder)
        try:
            yield berth
        finally:
            try:
                berth.feed.empty()
                self._free.append(berth)
            except OSError:  # Windows cannot shrink a file that a stalled thread still has mapped.
                berth.close()

    def close(self) -> None:
        self.exports.empty()
        while self._free:
            self._free.pop().close()
