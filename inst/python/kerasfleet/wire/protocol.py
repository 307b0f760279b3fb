"""All that the session and the trainer say to each other.

The trainer carries out commands in the order sent, and answers each with `Done`:

    command  meaning                                  Done.result
    Start    take these devices                       -
    Load     add a step, and the variables it brings  -
    Clear    drop all steps and variables             -
    Assign   set variables                            -
    RunStep  run a step on batches from the feed      Predictions, or a Reading
    Read     send what changed                        Reading

`Halt` alone jumps the queue: from then on all `RunStep`s are skipped. After `Failed` the
trainer does nothing more.

A trainer in a process has a second channel, the *side channel*. It may send a snapshot's large
variables there, one `Piece` for each, and go on with its steps meanwhile.

The trainer *watches* the weights, the optimizer's state and the sum of the loss. Once one of them
is not finite, every answer up to a `Clear` is `spoilt`, and a `Read` gets no variables. The trainer
keeps running steps all the same, since the other trainers of a cluster would otherwise hang.

`Reset` makes a trainer as it was after `Start`, for another call, and is sent back as its
own answer. That call begins with the same `Start`, which then does nothing.

A trainer behind a launcher has no feed. Each of its `RunStep`s has a `Parcel` in place of a block.
Before one that picks rows of an array, it gets the `Rows` that it lacks, which have no answer.

The trainer counts the steps of the user's call that have gone into its variables, and each
`Reading` has that number. The session takes its position from there alone.
"""

from __future__ import annotations

import enum
import math
import re
from dataclasses import dataclass

from kerasfleet.arrays.values import Array, Copies, Role

LEAST_LOSS_SCALE = 2.0**-24
"""The least float16. With a smaller scale, even a gradient of 1 is rounded to 0."""

STEP_MARK = "\x1f"
"""A trainer's process writes this into its log after a finished step, at most every 0.1 seconds."""


class Kind(enum.Enum):
    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


class Xla(enum.IntEnum):
    """Whether a step is compiled by XLA, as the model's `jit_compile` asks."""

    OFF = 0
    AUTO = 1  # where it can be
    ON = 2

    def under(self, deterministic_on_gpu: bool) -> Xla:
        """XLA has no deterministic form of some operations on a GPU, such as max pooling."""
        return Xla.OFF if self is Xla.AUTO and deterministic_on_gpu else self


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int | None, ...]

    @property
    def nbytes(self) -> int:
        """A type's name has its bits, also if NumPy lacks it. An open axis counts as one value."""
        bits = re.search(r"\d+", self.dtype)
        values = math.prod(1 if size is None else size for size in self.shape)
        return values * (math.ceil(int(bits[0]) / 8) if bits else 1)


@dataclass(frozen=True)
class Variable:
    """A variable of the program.

    A `per_row` one is updated from a replica's own rows. A replica that has none in a step
    runs a spare row, and what that did to the variable is undone. In a pack's step, the rows of
    the batch and of such a variable are the members.
    """

    key: str
    type: TensorType
    role: Role
    per_row: bool


@dataclass(frozen=True)
class Table:
    keys: Array
    values: Array


@dataclass(frozen=True)
class Constant:
    value: Array


@dataclass(frozen=True)
class Step:
    """One traced step, whose `code` only the backend that wrote it can read.

    It takes a batch's arrays and its `captures`, and changes the variables in `writes`. Steps
    with the same `plan` exchange the same values between replicas.
    """

    number: int
    kind: Kind
    code: bytes
    batch: tuple[TensorType, ...]
    captures: tuple[Variable | Table | Constant, ...]
    writes: frozenset[str]
    plan: str
    xla: Xla = Xla.OFF
    entry: str = ""  # the name of the function to call, if `code` has several
    raw_random: tuple[str, ...] = ()  # its operations that draw what no variable decides
    watched: tuple[str, ...] = ()  # the keys of the variables that must stay finite
    # Whether the devices look at `watched` after each step. Otherwise each `Read` looks.
    watches_each_step: bool = False
    outputs: tuple[TensorType, ...] = ()  # for one batch; they limit what a far trainer may send
    scale: str = ""  # the key of the loss scale, which must not fall below `LEAST_LOSS_SCALE`
    loss: str = ""  # the key of the loss's sum, which each `Read` looks at
    searches_loss: bool = False  # whether the devices look at that sum instead, after each step
    members: int = 0  # if the step is a pack's, how many it trains; see `program/packs.py`

    @property
    def watched_by_devices(self) -> tuple[str, ...]:
        loss = (self.loss,) if self.loss and self.searches_loss else ()
        return (self.watched if self.watches_each_step else ()) + loss


@dataclass(frozen=True)
class Block:
    """A stretch of one of the feed's files, which both ends map."""

    file: int
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Parcel:
    """A batch's arrays themselves, by their cells."""

    arrays: dict[Cell, Array]


@dataclass(frozen=True)
class Cell:
    """Where one array lies in a block. A `transposed` one is in R's column order.

    With `rows_of`, the block has only the numbers of some rows of that ticket's one array.
    """

    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]
    transposed: bool
    rows_of: Ticket | None = None

    def row_numbers(self) -> Cell:
        """The cell of the numbers that the block has, if this cell picks rows."""
        return Cell(self.offset, self.size, "int64", self.shape[:1], transposed=False)


@dataclass(frozen=True)
class Ticket:
    """Where one batch lies in the feed."""

    block: Block | Parcel
    cells: tuple[Cell, ...]
    size: int


@dataclass(frozen=True)
class Start:
    """In a cluster, `peers` has the address of each trainer, and this is number `rank`.

    A GPU that `devices` names more than once is divided into parts of `part_mb` megabytes.
    """

    devices: tuple[str, ...]
    backend: str = "tensorflow"
    nccl: bool = True
    deterministic: bool = False
    shard: bool = False  # whether the variables are divided among the devices
    can_shard: bool = False
    can_preallocate: bool = False
    needs_nccl: bool = False  # whether the backend has no other all-reduce for GPUs
    peers: tuple[str, ...] = ()
    rank: int = 0
    in_session: bool = False  # on a thread, where the devices keep the session's names
    cache_folder: str = ""  # where compiled steps may be kept for the next trainer
    # TensorFlow's settings in the session:
    tf32: bool = True
    op_libraries: tuple[str, ...] = ()
    part_mb: float | None = None
    # JAX's:
    x64: bool = False
    preallocate: bool = False  # whether to take the GPUs' free memory at once, in one piece
    credentials: tuple[tuple[str, str], ...] = ()  # named files, for mutual TLS in a cluster


@dataclass(frozen=True)
class Load:
    step: Step


@dataclass(frozen=True)
class Clear:
    pass


@dataclass(frozen=True)
class Assign:
    """With a whole snapshot, `steps` says how many of the call's steps it holds."""

    values: dict[str, Copies]
    steps: int | None = None


@dataclass(frozen=True)
class RunStep:
    """This worker has `rows` of the batch, and `all_rows` has that number for each worker.

    All runs are `counted`, except those of a fit's validation.
    """

    step: int
    ticket: Ticket
    rows: int
    all_rows: tuple[int, ...]
    counted: bool = False
    batches: int = 1  # above 1 for a bundle; see `Batch`
    left_out: bool = False  # whether the batch is only counted, and not run


@dataclass(frozen=True)
class Read:
    """Asks for a snapshot, or else for the logs and metrics alone.

    With `aside`, more steps follow at once, so the trainer uses the side channel if it can. After
    the `last` snapshot no step follows, so the trainer frees each variable that it has sent.
    """

    snapshot: bool = True
    aside: bool = False
    last: bool = False


@dataclass(frozen=True)
class Rows:
    """The `values` of the rows with these `numbers`, of the one array in the ticket `of`."""

    of: Ticket
    numbers: Array
    values: Array


@dataclass(frozen=True)
class Halt:
    pass


@dataclass(frozen=True)
class Reset:
    number: int  # tells its answer from that of an earlier one


Command = Start | Load | Clear | Assign | RunStep | Read

Predictions = tuple[list[Array], ...]
"""For each output of the model, pieces that hold its rows in order."""

Printed = tuple[tuple[str, str], ...]
"""What steps have printed: "stdout" or "stderr", and the text."""


@dataclass(frozen=True)
class Reading:
    """Variables, and the outputs of the latest step summed over the replicas."""

    values: dict[str, Copies]
    step: int | None
    outputs: tuple[Array, ...]
    steps_held: int = 0


@dataclass(frozen=True)
class Spoilt:
    """The weights are not finite. With `only_loss`, the weights are finite and the loss is not.

    `step` is the first step that made them so, counted from 1. It is None if the trainer found the
    fault only when it was asked for a snapshot.
    """

    step: int | None
    only_loss: bool = False


@dataclass(frozen=True)
class Done:
    """The command took `seconds`. Before it, the trainer had waited for `idle` seconds.

    With `emptied`, the trainer has dropped the compiled code for all but these batches.
    A `Reading` lacks so many `pieces`, which follow on the side channel.
    """

    seconds: float
    result: Reading | Predictions | None = None
    skipped: bool = False
    idle: float = 0.0
    emptied: bool = False
    printed: Printed = ()
    pieces: int = 0
    spoilt: Spoilt | None = None


@dataclass(frozen=True)
class Piece:
    key: str
    copies: Copies


@dataclass(frozen=True)
class Failed:
    text: str
    printed: Printed = ()
