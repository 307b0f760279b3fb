"""Reaches the far machine, again if the link is lost, and starts trainers there."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kerasfleet.far.children import slurm_step
from kerasfleet.far.packets import KEPT_TEXT, MOST_BYTES, Stream, control
from kerasfleet.launcher import explaining
from kerasfleet.launcher.connection import Connection
from kerasfleet.launcher.machine import Machine
from kerasfleet.launcher.trainer import far_variables
from kerasfleet.r_protocol.errors import LauncherError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import SLICE, Routine

_NOTICEABLE_SECONDS = 5.0
_PROMPT_SECONDS = 1.0  # for which a question must stand, to be taken for one
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # between tries
_MOST_FILLER = 1 << 25
_LONGEST_SET_UP = 4 * 3600.0  # uv itself gives up on a download that stands still.
_ANSWER_SECONDS = 60.0


@dataclass(frozen=True)
class Route:
    """A link is kept for later calls with an equal route. `patience` is as in `Connection`."""

    command: tuple[str, ...]
    backend: str
    patience: float
    startup_timeout: float = field(compare=False)
    env: Mapping[str, str] = field(compare=False)
    name: str = field(compare=False)  # for messages
    sets_up: bool = field(compare=False)  # whether the command provides the far Python

    def failure(self, what: str, output: str) -> LauncherError:
        return explaining.failure(self.name, self.command, what, output)


class Launcher:
    """`connect` sets the `connection`, the `machine`, and the link's round trip as `delay`."""

    connection: Connection
    machine: Machine

    def __init__(self, route: Route) -> None:
        self.route = route
        self.delay = 0.0
        self._is_open = False
        self._answers: dict[str, str] = {}  # by question

    def connect(self, notices: Notices) -> Routine[None]:
        """Does nothing if the link stands."""
        if self._is_open and not self.connection.loss():
            return
        self.close()
        route = self.route
        self.connection, self._is_open = Connection(route.command, route.env, route.patience), True
        try:
            yield from self._await_python(notices)
            yield from self._survey()
            if self.machine.tasks > 1 and self.machine.step != slurm_step(route.env):
                text = f"The launcher's job has {self.machine.tasks} tasks, and only one is used. "
                notices.inform("launcher", text + "launcher_slurm() asks for one, with all GPUs.")
        except BaseException:
            self.close()
            raise

    def reconnect(self, notices: Notices) -> Routine[None]:
        """Connects again. If the cause may pass, it keeps trying for the `startup_timeout`."""
        pause, spent = _FIRST_PAUSE, 0.0
        while True:
            began = time.monotonic()
            try:
                return (yield from self.connect(notices))
            except LauncherError as error:
                spent += min(time.monotonic() - began, _LONGEST_PAUSE) + pause  # but not a queue's
                if not error.may_pass or spent > self.route.startup_timeout:
                    raise
                text = f"{error.message} Trying again, for up to {self.route.startup_timeout:g} s."
                notices.inform_once("incident", text, topic="reconnecting")
            for _ in range(math.ceil(pause / SLICE)):
                time.sleep(SLICE)
                yield Wait()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def bandwidth(self, is_upward: bool) -> Routine[float]:
        """In bytes per second, from a transfer that takes half a second or more."""
        size = MOST_BYTES
        while True:
            filler = [os.urandom(size)] if is_upward else []
            began = time.perf_counter()
            self.connection.send(Stream.FILLER, 0, filler)
            yield from self._round_trip(filler=0 if is_upward else size)
            seconds = time.perf_counter() - began
            if seconds - self.delay > 0.5 or size >= _MOST_FILLER:
                return size / max(seconds - self.delay, seconds / 2)
            size *= 2

    def ask(self, *question: object) -> Any:
        """Puts a trace's question to the far JAX; see `backends/jax/private.py`."""
        connection, text = self.connection, json.dumps(question)
        if text not in self._answers:
            order = control("ask", question=text, **far_variables(self.route.env))
            with connection.news:
                connection.answers.clear()
                connection.send(Stream.CONTROL, 0, [order])
                connection.news.wait_for(
                    lambda: connection.answers or connection.is_lost, _ANSWER_SECONDS
                )
                self._answers[text] = "".join(connection.answers)
        if not self._answers[text]:
            raise RuntimeError(f"{self.machine.name} gave no answer to {text}.")
        return json.loads(self._answers[text])

    def close(self) -> None:
        self._answers.clear()
        if self._is_open:
            self._is_open = False
            self.connection.close()

    def _await_python(self, notices: Notices) -> Routine[None]:
        connection, route, began = self.connection, self.route, time.monotonic()
        output, changed_at, has_told = "", began, False
        set_up_until, shown = began + _LONGEST_SET_UP, 0
        while True:
            with connection.news:
                is_greeted = connection.news.wait_for(lambda: connection.is_greeted, SLICE)
            loss, now = connection.loss(), time.monotonic()
            if (latest := connection.output()) != output:
                output, changed_at = latest, now
            progress, is_installing = explaining.installation(output)
            for line in progress[shown:]:
                notices.inform("installing", line)
            shown = len(progress)
            if is_greeted:
                return
            if is_installing and now < set_up_until:
                began = now
            if loss or (explaining.is_stuck(output) and now > changed_at + _PROMPT_SECONDS):
                raise route.failure(f"{loss} before Python had started", output)
            is_queued = explaining.may_be_queued(route.command, output)
            if now > began + route.startup_timeout and not is_queued:
                what = (
                    f"started no Python within the `startup_timeout` of {route.startup_timeout:g} s"
                )
                raise route.failure(what, output)
            if not has_told and (
                explaining.says_queued(output) or now > began + _NOTICEABLE_SECONDS
            ):
                has_told, words = True, explaining.last_words(output, 1)
                text = f"Waiting for {route.name} to start Python."
                notices.inform("launcher", f"{text} It says: {words}" if words else text)
            yield Wait()

    def _survey(self) -> Routine[None]:
        route, survey = self.route, bytearray()

        def take(data: bytes) -> None:
            if len(survey) + len(data) > KEPT_TEXT:
                raise ValueError("too long a survey")
            survey.extend(data)

        child = self.connection.start(
            route.backend, {Stream.MAIN: take}, **far_variables(route.env)
        )
        self.delay = math.inf
        for _ in range(4):
            self.delay = min(self.delay, (yield from self._round_trip()))
        yield from self._until(lambda: child.ending is not None, f"import {route.backend}")
        log = explaining.last_words(child.log.decode(errors="replace"))
        try:
            self.machine = Machine.from_survey(route.backend, bytes(survey), log, route.sets_up)
        except (ValueError, TypeError, AttributeError):
            raise LauncherError(
                f"The launcher's Python {child.ending} as it imported {route.backend}.",
                log or "It said nothing.",
            ) from None
        self.machine.check()

    def _round_trip(self, **wishes: int) -> Routine[float]:
        began, count = time.perf_counter(), self.connection.ping(**wishes)
        yield from self._until(lambda: self.connection.pongs >= count, "answer")
        return time.perf_counter() - began

    def _until(self, is_ready: Callable[[], bool], what: str) -> Routine[None]:
        connection, route = self.connection, self.route
        for _ in range(math.ceil(route.startup_timeout / SLICE)):
            with connection.news:
                if connection.news.wait_for(is_ready, SLICE):
                    return
            if loss := connection.loss():
                raise route.failure(loss, connection.output())
            yield Wait()
        raise LauncherError(
            f"The launcher's Python did not {what} within {route.startup_timeout:g} s.",
            "If it is really this slow, raise `startup_timeout` in fleet_control().",
        )
