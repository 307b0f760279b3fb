"""The feed's memory: blocks of unnamed files, reused once a snapshot covers their batches."""

from __future__ import annotations

import mmap
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import IO

import numpy as np

from kerasfleet import posix
from kerasfleet.errors import TrainerError
from kerasfleet.feed.reorder import in_column_order
from kerasfleet.protocol import Block, Cell, Ticket
from kerasfleet.values import ALIGNMENT, Array

_SMALLEST_BLOCK = 1 << 22
_BLOCK_UNIT = 1 << 16  # a multiple of every platform's mapping granularity

# Reordering a large array is slow, so the session leaves that to the trainer's prefetch.
_REORDER_BELOW = 1 << 17


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Blocks:
    """The feed as either end sees it."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._fds = fds
        self._maps: dict[Block, mmap.mmap] = {}

    def memory(self, block: Block) -> mmap.mmap:
        if block not in self._maps:
            self._maps[block] = mmap.mmap(self._fds[block.file], block.size, offset=block.offset)
        return self._maps[block]

    def view(self, block: Block, cell: Cell) -> Array:
        """A cell's array, in place unless it is text."""
        memory = self.memory(block)
        if cell.dtype == "string":
            text: Array = pickle.loads(memory[cell.offset : cell.offset + cell.size])
            return text
        order = "F" if cell.transposed else "C"
        return np.ndarray(cell.shape, cell.dtype, memory, cell.offset, order=order)  # type: ignore[arg-type]

    def close(self) -> None:
        # Dropped, not closed: a tensor may still look into one, and unmaps it when freed.
        self._maps.clear()


class Feed:
    """The session's end. It copies each batch once, casting on the way."""

    def __init__(self) -> None:
        shared = posix.shared_memory_file()
        self._files: list[IO[bytes]] = [shared] if shared else []
        self._files.append(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._sizes = [0] * len(self._files)
        self.fds = [file.fileno() for file in self._files]
        self._blocks = Blocks(self.fds)
        self._tickets: Counter[Block] = Counter()
        self._current: Block | None = None
        self._used = 0
        self.held_bytes = 0

    def put(self, arrays: Sequence[Array], dtypes: Sequence[str], batches: int = 1) -> Ticket:
        """An array's order in the feed does not depend on how many `batches` it holds."""
        texts = {i: pickle.dumps(a) for i, a in enumerate(arrays) if dtypes[i] == "string"}
        sizes = [
            len(texts[i]) if i in texts else array.size * np.dtype(dtypes[i]).itemsize
            for i, array in enumerate(arrays)
        ]
        total = sum(_round_up(size, ALIGNMENT) for size in sizes)
        block, offset = self._allocate(total)
        cells = []
        for i, array in enumerate(arrays):
            is_large = i not in texts and sizes[i] >= _REORDER_BELOW * batches
            transposed = is_large and in_column_order(array)
            cell = Cell(offset, sizes[i], dtypes[i], array.shape, transposed)
            if i in texts:
                self._blocks.memory(block)[offset : offset + cell.size] = texts[i]
            else:
                with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
                    np.copyto(self._blocks.view(block, cell), array, casting="unsafe")
            cells.append(cell)
            offset += _round_up(cell.size, ALIGNMENT)
        return Ticket(block, tuple(cells), total)

    def view(self, ticket: Ticket, index: int) -> Array:
        return self._blocks.view(ticket.block, ticket.cells[index])

    def release(self, ticket: Ticket) -> None:
        self._tickets[ticket.block] -= 1
        self.held_bytes -= ticket.size

    def empty(self) -> None:
        """Gives all memory back, and keeps the files, which a trainer may have open."""
        self._blocks.close()
        self._tickets.clear()
        self._sizes, self._current, self.held_bytes = [0] * len(self._files), None, 0
        for file in self._files:
            file.truncate(0)

    def close(self) -> None:
        self._blocks.close()
        for file in self._files:
            file.close()

    def _allocate(self, size: int) -> tuple[Block, int]:
        if self._current is None or self._used + size > self._current.size:
            free = (b for b, held in self._tickets.items() if not held and b.size >= size)
            self._current = next(free, None) or self._grow(size)
            self._used = 0
        offset, self._used = self._used, self._used + size
        self._tickets[self._current] += 1
        self.held_bytes += size
        return self._current, offset

    def _grow(self, needed: int) -> Block:
        # Blocks grow with the feed, since each mapping costs a file descriptor.
        size = max(needed, _SMALLEST_BLOCK, sum(self._sizes) // 8)
        size = _round_up(_round_up(size, max(needed, 1)), _BLOCK_UNIT)
        for number, file in enumerate(self._files):
            in_memory = number < len(self._files) - 1
            # NCCL needs shared memory too, so at least half of it is left free.
            if in_memory and self._sizes[number] + 2 * size > posix.free_bytes(file):
                continue
            try:
                posix.reserve(file, self._sizes[number], size)
            except OSError:
                continue
            self._sizes[number] += size
            return Block(number, self._sizes[number] - size, size)
        raise TrainerError(
            f"No room for {size / 2**20:.0f} MB of batches in shared memory "
            f"or in {tempfile.gettempdir()}.",
            "Free some space, or point the environment variable TMPDIR at a larger disk.",
        )
