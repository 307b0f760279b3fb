"""Reads the session's messages on a thread, so that batches queue up while a step runs."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable

from kerasfleet.feed.runs import RunQueue
from kerasfleet.feed.store import Blocks
from kerasfleet.wire.channel import Channel
from kerasfleet.wire.protocol import Command, Halt, Load, Reset, Rows, RunStep


class Inbox:
    """Each `RunStep` also goes into the `RunQueue` of its step, from which it is prefetched."""

    def __init__(self, channel: Channel, blocks: Blocks, on_close: Callable[[], None]) -> None:
        self._channel = channel
        self._blocks = blocks
        self._on_close = on_close
        self._commands: queue.SimpleQueue[Command | Reset | Exception | None] = queue.SimpleQueue()
        self._unclaimed: deque[RunQueue] = deque()  # one for each step that is yet to be loaded
        self.halted = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="kerasfleet-inbox", daemon=True)
        self._thread.start()

    @property
    def is_empty(self) -> bool:
        return self._commands.empty()

    def take(self) -> Command | Reset | None:
        """Waits for the next command. None means that the session has gone."""
        if isinstance(command := self._commands.get(), Exception):
            raise command  # The thread that reads the messages has met it.
        return command

    def claim_queue(self) -> RunQueue:
        """The queue for the step that is now being loaded."""
        return self._unclaimed.popleft()

    def wait_for_end(self) -> None:
        while self._thread.is_alive():
            self._thread.join(1)  # The thread ends with the session's end of the channel.

    def _listen(self) -> None:
        every: weakref.WeakSet[RunQueue] = weakref.WeakSet()
        try:
            self._sort_messages(every)
            self._on_close()
        except Exception as error:
            self._commands.put(error)
        for runs in list(every):
            runs.close()
        self._commands.put(None)

    def _sort_messages(self, every: weakref.WeakSet[RunQueue]) -> None:
        by_step: dict[int, RunQueue] = {}
        while not self._channel.closed:
            messages = deque(self._channel.receive(1))
            while messages:
                message = messages.popleft()
                match message:
                    case Halt():
                        self.halted.set()
                        continue
                    case Rows():
                        self._blocks.add_rows(message)
                        continue
                    case Reset():
                        self.halted.clear()
                        by_step.clear()
                        self._blocks.close()
                    case Load(step):
                        by_step[step.number] = RunQueue(self._blocks)
                        self._unclaimed.append(by_step[step.number])
                        every.add(by_step[step.number])
                    case RunStep():
                        by_step[message.step].put(message)
                self._commands.put(message)
                del message  # A message may hold the whole of a large model.
