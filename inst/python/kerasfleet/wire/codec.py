"""Messages for the network: JSON and the bytes of arrays, so that reading one runs no code."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np


class Plain:
    """Tuples arrive as lists. A message may also hold dataclasses of the given `records`."""

    def __init__(self, records: Sequence[type] = ()) -> None:
        self._records = {record.__name__: record for record in records}

    def encode(self, message: Any) -> Sequence[memoryview]:
        frames: list[memoryview] = []

        def stand_in(value: Any) -> Any:
            if type(value).__name__ in self._records:
                return {".record": type(value).__name__, **vars(value)}
            if not isinstance(value, np.ndarray):
                return value.item()  # one of NumPy's scalars
            if value.dtype == object:
                return {".text": [item.hex() for item in value.flat], "shape": value.shape}
            frames.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return {".frame": len(frames), "dtype": value.dtype.name, "shape": value.shape}

        return [memoryview(json.dumps(message, default=stand_in).encode()), *frames]

    def decode(self, frames: Sequence[memoryview]) -> Any:
        def restore(value: dict[str, Any]) -> Any:
            if ".record" in value:
                return self._records[value.pop(".record")](**value)
            if ".text" in value:
                items = [bytes.fromhex(item) for item in value[".text"]]
                return np.array(items, object).reshape(value["shape"])
            if ".frame" in value:
                return np.frombuffer(frames[value[".frame"]], value["dtype"]).reshape(
                    value["shape"]
                )
            return value

        return json.loads(bytes(frames[0]), object_hook=restore)
