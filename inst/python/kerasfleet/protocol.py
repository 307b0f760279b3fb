"""All that the session and the trainer say to each other.

The trainer carries out commands in the order sent, and answers each with `Done`:

    command  meaning                                  Done.result
    Start    take these devices                       -
    Load     add a step, and the variables it brings  -
    Clear    drop all steps and variables             -
    Assign   set variables                            -
    Run      run a step on a batch from the feed      predictions, or a Reading
    Read     send what changed                        Reading

Consecutive `Run`s may share one `Done`. `Halt` alone jumps the queue: from then
on all `Run`s are skipped. After `Failed` the trainer does nothing more.

A trainer counts the `counted` runs that its variables hold, and each `Reading` has
that number. The session takes its position from there alone.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from kerasfleet.values import Array, Copies, Role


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


@dataclass(frozen=True)
class Variable:
    """A variable of the program. An idle replica's change to a `per_row` one is undone."""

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
    """One traced step of one replica, as the function `entry` of a graph's library.

    Its inputs are the fields of `program.collectives.Group`, the batch's arrays,
    then `captures`. Steps with the same `plan` run the same collective operations.
    """

    number: int
    kind: Kind
    graph: bytes
    entry: str
    batch: tuple[TensorType, ...]
    captures: tuple[Variable | Table | Constant, ...]
    writes: frozenset[str]
    plan: str
    raw_random: bool
    xla: Xla = Xla.OFF


@dataclass(frozen=True)
class Block:
    """A stretch of one of the feed's files, which both ends map."""

    file: int
    offset: int
    size: int


@dataclass(frozen=True)
class Cell:
    """Where one array lies in a block. A `transposed` one is in R's column order."""

    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]
    transposed: bool


@dataclass(frozen=True)
class Ticket:
    """Where one batch lies in the feed."""

    block: Block
    cells: tuple[Cell, ...]
    size: int


@dataclass(frozen=True)
class Start:
    """In a cluster, `peers` has the address of each trainer, and this is number `rank`."""

    devices: tuple[str, ...]
    nccl: bool = True
    deterministic: bool = False
    peers: tuple[str, ...] = ()
    rank: int = 0
    in_session: bool = False  # on a thread, where the devices keep the session's names
    tf32: bool = True
    op_libraries: tuple[str, ...] = ()


@dataclass(frozen=True)
class Load:
    step: Step


@dataclass(frozen=True)
class Clear:
    pass


@dataclass(frozen=True)
class Assign:
    """`steps` is given with a whole snapshot: the counted runs that it holds."""

    values: dict[str, Copies]
    steps: int | None = None


@dataclass(frozen=True)
class Run:
    """`rows` of the batch count here, out of `total` in all.

    With a `guard`, the trainer skips runs once that variable is not finite, up to a `Read`
    with `resume`. A `counted` run is a step of the user's call, and no validation of a fit.
    """

    step: int
    ticket: Ticket
    rows: int
    total: int
    guard: str | None = None
    counted: bool = False


@dataclass(frozen=True)
class Read:
    """Asks for a snapshot, or else for the logs and metrics alone."""

    snapshot: bool = True
    resume: bool = False


@dataclass(frozen=True)
class Halt:
    pass


Command = Start | Load | Clear | Assign | Run | Read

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
class Done:
    """`count` commands took `seconds`, after the trainer had been `idle` for want of one."""

    count: int
    seconds: float
    result: Reading | tuple[Array, ...] | None = None
    skipped: bool = False
    halted: bool = False
    idle: float = 0.0
    printed: Printed = ()


@dataclass(frozen=True)
class Failed:
    text: str
    printed: Printed = ()
