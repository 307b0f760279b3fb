"""What a run has to tell the user. R takes these between its other requests, and shows them."""

from __future__ import annotations

from collections import deque

from kerasfleet.r_protocol.errors import printable
from kerasfleet.r_protocol.requests import Notice, Request, ShowEpoch, ShowPass, ShowProgress


class Notices:
    def __init__(self) -> None:
        self._waiting: deque[Request] = deque()
        self._said: set[str] = set()
        self.is_first_worker = True  # In a cluster, the others leave out what all have in common.

    def take(self) -> Request | None:
        """The oldest that R has not had yet."""
        return self._waiting.popleft() if self._waiting else None

    def post(self, request: Request) -> None:
        self._waiting.append(request)

    def show(self, progress: ShowProgress | ShowEpoch | ShowPass) -> None:
        if self.is_first_worker:
            self.post(progress)

    def inform(self, kind: str, text: str) -> None:
        self.post(Notice("message", kind, printable(text)))

    def inform_for_all(self, kind: str, text: str) -> None:
        """For what is the same on all workers of a cluster."""
        if self.is_first_worker:
            self.inform(kind, text)

    def inform_once(self, kind: str, text: str, topic: str) -> None:
        """Once in this run for each `topic`."""
        if topic not in self._said:
            self._said.add(topic)
            self.inform(kind, text)

    def inform_in_session(self, kind: str, text: str) -> None:
        """Once in R's session for each `kind`."""
        self.post(Notice("message", kind, text, once=True))

    def warn(self, kind: str, text: str) -> None:
        """Once in this run for each `text`."""
        if text not in self._said:
            self._said.add(text)
            self.post(Notice("warning", kind, printable(text)))
