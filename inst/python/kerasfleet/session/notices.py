"""What a run has to tell the user. R takes these between requests, and shows them."""

from __future__ import annotations

from collections import deque
from typing import Any


class Notices:
    def __init__(self) -> None:
        self.waiting: deque[dict[str, Any]] = deque()
        self._warned: set[str] = set()

    def tell(self, what: str, **fields: Any) -> None:
        self.waiting.append({"what": what, **fields})

    def inform(self, kind: str, text: str) -> None:
        self.tell("message", kind=kind, text=text)

    def warn(self, kind: str, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.tell("warning", kind=kind, text=text)
