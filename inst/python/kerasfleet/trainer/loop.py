"""The trainer's main loop: carries out the session's commands in order, and answers each."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from kerasfleet.backends.choose import open_replicas
from kerasfleet.backends.running import Replicas
from kerasfleet.channel import Channel
from kerasfleet.feed.store import Blocks
from kerasfleet.protocol import Done, Failed, Reset, Start
from kerasfleet.trainer.commands import Commands
from kerasfleet.trainer.inbox import Inbox


def serve(
    channel: Channel, fds: Sequence[int], on_close: Callable[[], None] = lambda: None
) -> None:
    """`fds` are the feed's files. `on_close` runs as soon as the session has gone."""
    with contextlib.ExitStack() as stack:
        stack.callback(channel.close)
        blocks = stack.enter_context(contextlib.closing(Blocks(fds)))
        inbox = Inbox(channel, blocks, on_close)
        try:
            if isinstance(start := inbox.take(), Start):
                began = time.monotonic()
                replicas = stack.enter_context(contextlib.closing(open_replicas(start)))
                _send(channel, Done(time.monotonic() - began))
                _answer_commands(channel, inbox, replicas)
        except Exception:
            _send(channel, Failed(traceback.format_exc()))
        inbox.wait_for_end()


def _answer_commands(channel: Channel, inbox: Inbox, replicas: Replicas) -> None:
    commands, free_at = Commands(inbox, replicas), time.monotonic()
    while not channel.closed and (command := inbox.take()) is not None:
        idle, times_emptied = time.monotonic() - free_at, replicas.times_emptied
        try:
            if isinstance(command, Reset):
                replicas.clear()
                commands = Commands(inbox, replicas)
                _send(channel, command)
                continue
            done = commands.carry_out(command)
        except Exception as error:
            text = replicas.describe(error) or traceback.format_exc()
            _send(channel, Failed(text, replicas.printed()))
            return
        emptied = replicas.times_emptied > times_emptied
        _send(channel, replace(done, idle=idle, emptied=emptied, printed=replicas.printed()))
        del command, done  # While a snapshot looks into the variables, a step must copy them.
        free_at = time.monotonic()


def _send(channel: Channel, answer: Done | Failed | Reset) -> None:
    channel.send(answer)
    while not channel.flush(1) and not channel.closed:
        pass  # The session reads whenever R lets it. If the session ends, the channel closes.
