"""How a far trainer's messages are written, so that reading them runs no code in the session."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kerasfleet.wire.channel import Pickled
from kerasfleet.wire.codec import Plain
from kerasfleet.wire.protocol import Done, Failed, Piece, Reading, Reset, Spoilt

MOST_TEXT = 1 << 17  # characters of an error, and of what steps have printed to one stream
ANSWERS = Plain([Done, Failed, Piece, Reading, Reset, Spoilt])


class TrainersCodec(Pickled):
    """The trainer runs the session's code in any case, so it reads the session's pickles."""

    def encode(self, message: Any) -> Sequence[memoryview]:
        if isinstance(message, Done | Failed):
            printed = tuple((stream, text[-MOST_TEXT:]) for stream, text in message.printed)
            message = replace(message, printed=printed)
        if isinstance(message, Failed):
            message = replace(message, text=message.text[-MOST_TEXT:])
        return ANSWERS.encode(message)
