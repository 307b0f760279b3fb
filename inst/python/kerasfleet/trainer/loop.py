"""The trainer's main loop: carries out the session's commands in order, and answers each."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from kerasfleet.backends.choose import open_replicas
from kerasfleet.backends.running import Replicas
from kerasfleet.feed.store import Blocks
from kerasfleet.trainer.commands import Commands
from kerasfleet.trainer.inbox import Inbox
from kerasfleet.wire.channel import SocketChannel
from kerasfleet.wire.protocol import STEP_MARK, Done, Failed, Reset, RunStep, Start


def serve(
    channel: SocketChannel,
    fds: Sequence[int],
    side: SocketChannel | None = None,
    on_close: Callable[[], None] = lambda: None,
) -> None:
    """`fds` are the feed's files. `on_close` runs as soon as the session has gone."""
    with contextlib.ExitStack() as stack:
        stack.callback(channel.close)
        blocks = stack.enter_context(contextlib.closing(Blocks(fds)))
        inbox = Inbox(channel, blocks, on_close)
        try:
            if isinstance(start := inbox.take(), Start):
                began = time.perf_counter()
                replicas = stack.enter_context(contextlib.closing(open_replicas(start)))
                channel.send_whole(Done(time.perf_counter() - began))
                _answer_commands(channel, side, inbox, replicas)
        except Exception:
            channel.send_whole(Failed(traceback.format_exc()))
        inbox.wait_for_end()


def _answer_commands(
    channel: SocketChannel, side: SocketChannel | None, inbox: Inbox, replicas: Replicas
) -> None:
    commands, marked_at = Commands(inbox, replicas, side), 0.0
    while not channel.closed and (command := inbox.take()) is not None:
        try:
            if isinstance(command, Reset):
                replicas.clear()
                commands = Commands(inbox, replicas, side)
                channel.send_whole(command)
                continue
            for done in commands.carry_out(command):
                channel.send_whole(replace(done, printed=replicas.printed()))
                del done  # While a snapshot looks into the variables, a step must copy them.
                if side and isinstance(command, RunStep) and time.monotonic() > marked_at + 0.1:
                    marked_at = time.monotonic()
                    with contextlib.suppress(OSError):  # The log's disk may be full.
                        os.write(2, STEP_MARK.encode())
        except Exception as error:
            text = replicas.describe(error) or traceback.format_exc()
            channel.send_whole(Failed(text, replicas.printed()))
            return
        del command
