"""The feed's memory: blocks of unnamed files, reused once a snapshot covers their batches."""

from __future__ import annotations

import math
import mmap
import pickle
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from kerasfleet.arrays import bundles
from kerasfleet.arrays.values import ALIGNMENT, Array, PickedRows, aligned_zeros
from kerasfleet.feed.reorder import in_column_order
from kerasfleet.r_protocol.errors import TrainerError
from kerasfleet.r_protocol.requests import Wait
from kerasfleet.r_protocol.routines import Routine
from kerasfleet.system import posix
from kerasfleet.wire.protocol import Block, Cell, Parcel, Rows, Ticket

_SMALLEST_BLOCK = 1 << 22
_BLOCK_UNIT = 1 << 16  # a multiple of every platform's mapping granularity
_MEMORY_BUDGET = 1 << 31  # Batches beyond this go to the disk, if that has room.
_RESERVED_AT_ONCE = 1 << 24  # bytes between two chances to notice Ctrl-C


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Blocks:
    """The feed as either end sees it. A far trainer has no `fds`, and is sent what it needs."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._fds = fds
        self._maps: dict[Block, mmap.mmap] = {}
        self._copies: dict[Block | Parcel, Array] = {}  # of the arrays that come as `Rows`
        self._lacking: Counter[Ticket] = Counter()  # how many rows of each have not come

    def add_rows(self, rows: Rows) -> None:
        (cell,) = rows.of.cells
        if rows.of.block not in self._copies:
            self._lacking[rows.of] = cell.shape[0]
            self._copies[rows.of.block] = aligned_zeros(cell.shape, cell.dtype)
        self._copies[rows.of.block][rows.numbers] = rows.values
        self._lacking[rows.of] -= len(rows.numbers)

    def is_whole(self, ticket: Ticket) -> bool:
        """Whether all rows are here of an array from which some have been picked."""
        return not self._lacking[ticket]

    def memory(self, block: Block) -> mmap.mmap:
        if block not in self._maps:
            self._maps[block] = mmap.mmap(self._fds[block.file], block.size, offset=block.offset)
        return self._maps[block]

    def view(self, block: Block | Parcel, cell: Cell) -> Array:
        """A cell's array, in place unless it is text or has to be picked from another."""
        if (all_data := cell.rows_of) is not None:
            rows = self.view(block, cell.row_numbers())
            picked = PickedRows(self.view(all_data.block, all_data.cells[0]), rows)
            return np.asarray(picked, cell.dtype)
        if isinstance(block, Parcel):
            return block.arrays[cell]
        if block in self._copies:
            return self._copies[block]
        memory = self.memory(block)
        if cell.dtype == "string":
            text: Array = pickle.loads(memory[cell.offset : cell.offset + cell.size])
            return text
        order = "F" if cell.transposed else "C"
        return np.ndarray(cell.shape, cell.dtype, memory, cell.offset, order=order)  # type: ignore[arg-type]

    def close(self) -> None:
        # Dropped, not closed: a tensor may still look into one, and unmaps it when freed.
        self._maps.clear()
        self._copies.clear()
        self._lacking.clear()


class Feed:
    """The session's end. It copies each batch once, casting on the way."""

    def __init__(self) -> None:
        shared = posix.shared_memory_file()
        self._files: list[IO[bytes]] = [shared] if shared else []
        self._files.append(posix.temporary_file())
        self._sizes = [0] * len(self._files)
        self.fds = [file.fileno() for file in self._files]
        self._blocks = Blocks(self.fds)
        self._tickets: Counter[Block] = Counter()
        self._current: Block | None = None
        self._lasting: list[tuple[Array, Ticket]] = []
        self._used = 0
        self.held_bytes = 0

    def lasting_array(
        self, shape: tuple[int, ...], dtype: str, may_spill: bool = False
    ) -> Routine[Array | None]:
        """An empty array that stays until the run ends, for `PickedRows` to be taken from.

        None if shared memory has no room for it, unless it `may_spill` to a disk that has.
        """
        size = math.prod(shape) * np.dtype(dtype).itemsize
        whole = _round_up(size, _BLOCK_UNIT)
        fits = self._is_memory(0) and self._has_room(0, whole)
        if not (fits or may_spill):
            return None
        number = 0 if fits else len(self._files) - 1
        block = Block(number, self._sizes[number], whole)
        for done in range(0, block.size, _RESERVED_AT_ONCE):
            if not self._extend(number, min(_RESERVED_AT_ONCE, block.size - done)):
                self._sizes[number] = self._files[number].truncate(block.offset)
                return None
            yield Wait()
        ticket = Ticket(block, (Cell(0, size, dtype, shape, transposed=False),), size)
        self._lasting.append((self.view(ticket, 0), ticket))
        return self._lasting[-1][0]

    def put(
        self, arrays: Sequence[Array | PickedRows], dtypes: Sequence[str], batches: int = 1
    ) -> Ticket:
        """An array's order in the feed does not depend on how many `batches` it holds."""
        pairs = zip(arrays, dtypes, strict=True)
        parts = [self._plan(array, dtype, batches) for array, dtype in pairs]
        total = sum(_round_up(cell.size, ALIGNMENT) for cell, _ in parts)
        block, offset = self._allocate(total)
        cells = []
        for cell, content in parts:
            cells.append(replace(cell, offset=offset))
            if isinstance(content, bytes):
                self._blocks.memory(block)[offset : offset + cell.size] = content
            else:
                with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
                    np.copyto(self._blocks.view(block, cells[-1]), content, casting="unsafe")
            offset += _round_up(cell.size, ALIGNMENT)
        return Ticket(block, tuple(cells), total)

    def view(self, ticket: Ticket, index: int) -> Array:
        return self._blocks.view(ticket.block, ticket.cells[index])

    def rows_picked(self, ticket: Ticket, index: int) -> Array:
        """The numbers of the rows that a cell picks."""
        return self._blocks.view(ticket.block, ticket.cells[index].row_numbers())

    def is_full(self, snapshot_bytes: int) -> bool:
        """Whether a snapshot is to be taken at any cost, so that the batches can be released.

        To put batches on the disk is cheaper, until they come to several times a snapshot.
        """
        if (spilled := self.held_bytes - _MEMORY_BUDGET) < 0:
            return False
        allowance = 4 * snapshot_bytes - _MEMORY_BUDGET
        return spilled >= allowance or posix.free_bytes(self._files[-1]) < 2 * allowance

    def release(self, ticket: Ticket) -> None:
        assert isinstance(ticket.block, Block)
        self._tickets[ticket.block] -= 1
        self.held_bytes -= ticket.size

    def empty(self) -> None:
        """Gives all memory back, and keeps the files, which a trainer may have open."""
        self._blocks.close()
        self._tickets.clear()
        self._lasting.clear()
        self._sizes, self._current, self.held_bytes = [0] * len(self._files), None, 0
        for file in self._files:
            file.truncate(0)

    def close(self) -> None:
        self._blocks.close()
        self._lasting.clear()
        for file in self._files:
            file.close()

    def _plan(
        self, array: Array | PickedRows, dtype: str, batches: int
    ) -> tuple[Cell, Array | bytes]:
        """An array's cell, but for its offset, and what is to go into it."""
        if isinstance(array, PickedRows):
            all_data = next(ticket for view, ticket in self._lasting if view is array.all_data)
            rows = array.rows.astype(np.int64).tobytes()
            return Cell(0, len(rows), dtype, array.shape, False, all_data), rows
        if dtype == "string":
            text = pickle.dumps(array)
            return Cell(0, len(text), dtype, array.shape, False), text
        size = array.size * np.dtype(dtype).itemsize
        # Reordering a large array is slow, so the session leaves that to the trainer's prefetch.
        transposed = array.size >= bundles.SMALL_BATCH * batches and in_column_order(array)
        return Cell(0, size, dtype, array.shape, transposed), array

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
        size = max(needed, _SMALLEST_BLOCK, sum(block.size for block in self._tickets) // 8)
        size = _round_up(_round_up(size, max(needed, 1)), _BLOCK_UNIT)
        numbers = range(len(self._files))
        for number in reversed(numbers) if self.held_bytes >= _MEMORY_BUDGET else numbers:
            if block := self._extend(number, size):
                return block
        raise TrainerError(
            f"No room for {size / 2**20:.0f} MB of batches in shared memory "
            f"or in {tempfile.gettempdir()}.",
            "Free some space, or point the environment variable TMPDIR at a larger disk.",
        )

    def _is_memory(self, number: int) -> bool:
        return number < len(self._files) - 1

    def _has_room(self, number: int, size: int) -> bool:
        """NCCL needs shared memory too, so at least half of it is left free."""
        wanted = self._sizes[number] + 2 * size
        return not self._is_memory(number) or wanted <= posix.free_bytes(self._files[number])

    def _extend(self, number: int, size: int) -> Block | None:
        """A new block at the end of one of the files, if that has room."""
        if not self._has_room(number, size):
            return None
        try:
            posix.reserve(self._files[number], self._sizes[number], size)
        except OSError:
            return None
        self._sizes[number] += size
        return Block(number, self._sizes[number] - size, size)
