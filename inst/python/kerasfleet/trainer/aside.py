"""Sends a snapshot's large variables on the side channel, from a thread, while steps go on."""

from __future__ import annotations

import threading
import traceback

from kerasfleet.backends.running import Held
from kerasfleet.wire.channel import Channel
from kerasfleet.wire.protocol import Failed, Piece


def send_aside(channel: Channel, held: Held) -> None:
    """The session asks for no other snapshot in this way until it has all of this one."""
    threading.Thread(target=_send, args=(channel, held), daemon=True).start()


def _send(channel: Channel, held: Held) -> None:
    try:
        while held:  # One variable at a time is in the host's memory, and each is then freed.
            key = next(iter(held))
            channel.send_whole(Piece(key, held.pop(key)()))
    except Exception:
        channel.send_whole(Failed(traceback.format_exc()))
