"""What a run has to tell the user. R takes these between requests, and shows them."""

from __future__ import annotations

from collections import deque
from typing import Any


class Notices:
    def __init__(self) -> None:
        self.waiting: deque[dict[str, Any]] = deque()
        self.shows_progress = True
        self._said: set[str] = set()

    def show(self, what: str, **fields: Any) -> None:
        """Tells of progress, which in a cluster only the first worker does."""
        if self.shows_progress:
            self.tell(what, **fields)

    def tell(self, what: str, **fields: Any) -> None:
        self.waiting.append({"what": what, **fields})

    def inform(self, kind: str, text: str) -> None:
        self.tell("message", kind=kind, text=text)

    def inform_once(self, kind: str, text: str, topic: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.inform(kind, text)

    def inform_once_a_session(self, kind: str, text: str) -> None:
        self.tell("message", kind=kind, text=text, once=True)

    def warn(self, kind: str, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.tell("warning", kind=kind, text=text)
