"""One member's course: which rows it takes, when it ends, and which weights it keeps. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.sources.indexed import shuffled

Values = dict[str, Array]


@dataclass(frozen=True)
class Plan:
    """All that decides a member's result, apart from its steps, its first values and the data."""

    training: Array  # the numbers of its rows
    validation: Array
    seed: int
    epochs: int
    batch_size: int
    shuffle: bool
    patience: int | None
    stops_at_nan: bool

    def training_order(self, epoch: int) -> Array:
        rows = self.training
        return rows[shuffled(len(rows), self.seed, epoch)] if self.shuffle else rows


@dataclass(eq=False)
class Member:
    """`values` are its variables after its last finite epoch, and `kept` those after `epoch`."""

    plan: Plan
    values: Values
    kept: Values
    epoch: int = 0  # from 1
    logs: list[Values] = field(default_factory=list)  # of each epoch
    status: str = ""  # once it has ended: "completed", "stopped" or "diverged"
    predictions: list[Array] | None = None  # for its validation rows, once it is finished

    def end_epoch(self, values: Values, logs: Values, is_finite: bool) -> None:
        """With `patience`, it follows Keras's early stopping, which restores the best weights."""
        if self.plan.stops_at_nan and not is_finite:
            self.status = "diverged"
            return
        self.values = values
        self.logs.append(logs)
        epoch, patience = len(self.logs), self.plan.patience
        if patience is None or epoch == 1 or self._loss(epoch) < self._loss(self.epoch):
            self.kept, self.epoch = values, epoch
        elif epoch - self.epoch >= patience:
            self.status = "stopped"
        if not self.status and epoch == self.plan.epochs:
            self.status = "completed"

    def history(self) -> Values:
        """Each log, by epoch."""
        names = self.logs[0] if self.logs else ()
        return {name: np.stack([logs[name] for logs in self.logs]) for name in names}

    def _loss(self, epoch: int) -> float:
        loss = float(self.logs[epoch - 1]["val_loss"])
        return math.inf if math.isnan(loss) else loss


def batch_sizes(rows: int, size: int) -> list[int]:
    """The sizes that the batches of a pass have, in the order in which they first come."""
    return list(filter(None, [size * (rows >= size), rows % size]))


def schedule(orders: Sequence[Array], size: int, members: int) -> Iterator[Array]:
    """The passes of some members over these rows, as runs of batches that have one size.

    Each run is an array by batch, member and row. A last batch that is short is not padded, since
    batch normalisation would see that. It runs apart, while the other members sit out.
    """
    wholes = [len(order) // size * size for order in orders]
    runs = {size: [order[:whole] for order, whole in zip(orders, wholes, strict=True)]}
    for place, (order, whole) in enumerate(zip(orders, wholes, strict=True)):
        if rest := len(order) - whole:
            runs.setdefault(rest, [order[:0]] * len(orders))[place] = order[whole:]
    for rows, parts in runs.items():
        run = np.full((max(map(len, parts)) // rows, members, rows), -1, np.int32)
        for place, part in enumerate(parts):
            run[: len(part) // rows, place] = part.reshape(-1, rows)
        if len(run):
            yield run
