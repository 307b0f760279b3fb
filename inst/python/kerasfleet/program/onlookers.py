"""Whether any code in the session can look at the model's weights while a fit runs.

Each answer lists what is known not to look, so code that is new or unknown counts as looking.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kerasfleet.arrays.values import Role
from kerasfleet.program import compiling
from kerasfleet.program.layout import is_of_keras, overrides
from kerasfleet.program.program import Program

_BLIND = {"CSVLogger", "EarlyStopping", "History", "ProgbarLogger", "TerminateOnNaN"}


def is_blind(callback: Any, program: Program) -> bool:
    """Whether a callback reads only its logs, and changes at most the learning rate."""
    has_own_code = any(name.startswith(("on_", "set_")) for name in vars(callback))
    if has_own_code or not is_of_keras(type(callback)):
        return False
    if type(callback).__name__ == "ReduceLROnPlateau":  # A schedule's rate follows the steps.
        optimizer = getattr(program.model, "optimizer", None)
        return hasattr(
            optimizer and compiling.learning_rate(program.model, program.dialect), "numpy"
        )
    return type(callback).__name__ in _BLIND and not getattr(
        callback, "restore_best_weights", False
    )


def has_plain_metrics(program: Program) -> bool:
    """Whether the metrics are read and reset by Keras's own code, which touches only their sums."""
    model, roles = program.model, program.state.roles
    if any(overrides(model, program.dialect, x) for x in ("reset_metrics", "get_metrics_result")):
        return False
    are_sums = all(role is Role.SUMMED for key, role in roles.items() if key.startswith("metric/"))
    return are_sums and all(is_of_keras(type(metric)) for metric in _within(model.metrics))


def _within(metrics: Any) -> Iterator[Any]:
    for metric in metrics:
        yield metric
        yield from _within(getattr(metric, "metrics", ()))
