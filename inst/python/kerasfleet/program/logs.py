"""A step's logs: where each comes from, and their values in the session."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array


@dataclass(frozen=True)
class MetricLog:
    """A log that is a metric's result. The session works it out from the summed state."""

    metric: Any
    key: str | None = None

    def value(self) -> Any:
        result = self.metric.result()
        return result if self.key is None else result[self.key]


@dataclass(frozen=True)
class LogSources:
    """Each log is a metric's result, or else the step's output with that index."""

    by_name: dict[str, MetricLog | int] = field(default_factory=dict)
    returned: set[str] = field(default_factory=set)  # the names before nested logs are flattened

    def values(self, outputs: Sequence[Array]) -> dict[str, Any]:
        return {
            name: outputs[source] if isinstance(source, int) else source.value()
            for name, source in self.by_name.items()
            if not isinstance(source, int) or source < len(outputs)
        }


def flattened(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of two logs with one name, Keras keeps the one that sorts last."""
    is_nested = any(isinstance(value, Mapping) for value in logs.values())
    for name in sorted(logs) if is_nested else logs:
        yield from (
            flattened(logs[name]) if isinstance(logs[name], Mapping) else [(name, logs[name])]
        )


def of_whole_pass(model: Any, logs: Any) -> Any:
    """At the end of a pass, Keras prefers the metrics' results to what the last step returned."""
    results = model.get_metrics_result()
    return results if isinstance(logs, Mapping) and results.keys() == logs.keys() else logs


def as_numbers(logs: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {name: np.asarray(value) for name, value in flattened(logs)}
    return {name: float(a.item()) if a.size == 1 else a for name, a in arrays.items()}
