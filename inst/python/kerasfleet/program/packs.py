"""The steps of a *pack*: several fits, its *members*, whose traces are equal.

A pack's step takes the variables of one member's step, each with a new first axis for the members.
Then it takes one such variable for each log, and last the whole of the data, as variables too. Its
batch has only the numbers of each member's rows. A member whose numbers are -1 sits the step out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kerasfleet.arrays.values import Array, Role
from kerasfleet.wire.protocol import Kind, Step, TensorType, Variable

# By whether the device is a GPU: how many members it gets, if they take at most so many bytes. The
# usual numbers of folds fill these. A CPU gains little from large members side by side, and would
# compute for the empty places too.
_WIDTHS = {
    False: ((20, 1 << 25), (10, 1 << 25), (5, 1 << 28)),
    True: tuple((width, 1 << 31) for width in (40, 20, 10, 5, 2)),
}
_LOG = "log/"


def members_per_device(member_bytes: int, on_gpu: bool) -> int:
    """It does not depend on the call's other members, so neither does a member's rounding."""
    return next((width for width, most in _WIDTHS[on_gpu] if width * member_bytes <= most), 1)


def stacked(key: str, type_: TensorType, members: int) -> Variable:
    """Packs run one after another, so those with like variables share them."""
    type_ = TensorType(type_.dtype, (members, *type_.shape))
    return Variable(f"{key} {type_.dtype}{list(type_.shape)}", type_, Role.SHARED, per_row=True)


def log_variables(step: Step, members: int) -> list[Variable]:
    """Where a pack keeps the outputs of each member's latest `step`."""
    outputs = () if step.kind is Kind.PREDICT else step.outputs
    return [stacked(f"{_LOG}{step.kind.value}/{i}", t, members) for i, t in enumerate(outputs)]


def parts_of(step: Step) -> tuple[int, int]:
    """Where the logs begin among the captures of a pack's step, and where the data does."""
    variables = [each for each in step.captures if isinstance(each, Variable)]
    data_at = len(step.captures) - sum(not each.per_row for each in variables)
    return data_at - sum(each.key.startswith(_LOG) for each in variables), data_at


def packed(step: Step, members: int, rows: int, data: Mapping[str, Array]) -> Step:
    """The pack's form of one member's step, for batches of so many `rows`, with the same code."""
    own = [
        stacked(each.key, each.type, members) if isinstance(each, Variable) else each
        for each in step.captures
    ]
    logs = log_variables(step, members)
    pairs = zip(step.captures, own, strict=True)
    written = [new for old, new in pairs if isinstance(old, Variable) and old.key in step.writes]
    wholes = (
        Variable(key, TensorType(type_.dtype, array.shape), Role.SHARED, per_row=False)
        for (key, array), type_ in zip(data.items(), step.batch, strict=True)
    )
    predictions: Sequence[TensorType] = step.outputs if step.kind is Kind.PREDICT else ()
    return replace(
        step,
        members=members,
        batch=(TensorType("int32", (members, rows)),),
        captures=(*own, *logs, *wholes),
        writes=frozenset(each.key for each in (*written, *logs) if isinstance(each, Variable)),
        outputs=tuple(TensorType(t.dtype, (members, rows, *t.shape[1:])) for t in predictions),
    )
