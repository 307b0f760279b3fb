"""Finds out whether the user's code goes by a *static* size, as in `x$shape[[1]]`.

fit() often shows a step sizes that a trace here leaves open. A replica has only a share of the
rows. So if the user's code has looked at a shape with open rows, the step is traced again, and
that code alone is shown their number. Should the graph change, the step cannot be split.
"""

from __future__ import annotations

import inspect
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.system import collector
from kerasfleet.system.patching import replaced

_LIBRARIES = ("tensorflow", "keras", "tf_keras", "kerasfleet")
# Given an open length, this layer of Keras 3.15 takes the number of rows for it.
_NEEDS_LENGTH = ".time_distributed"


class ShapeWatch:
    """Serves one trace. If it `tells`, the step is shown the number of `rows`, as by fit()."""

    def __init__(self, rows: int | None = None, tells: bool = False) -> None:
        self.rows = rows
        self.saw_open_rows = False  # whether the user's code has looked at such a shape
        self.saw_open_length = False  # the same for any other axis
        self._tells = tells

    def watching(self, tensor_class: Any) -> AbstractContextManager[None]:
        original = tensor_class.shape.__get__

        def shape(tensor: Any) -> Any:
            own = original(tensor)
            asker = _asking_module()
            is_user = asker == collector.__name__ or asker.partition(".")[0] not in _LIBRARIES
            if not (own.rank and (is_user or asker.endswith(_NEEDS_LENGTH))):
                return own
            rows, *lengths = own
            self.saw_open_length |= None in lengths
            if not is_user:
                return own
            self.saw_open_rows |= rows is None
            return tf.TensorShape([self.rows, *lengths]) if self._tells and rows is None else own

        return replaced(tensor_class, "shape", property(shape))


def _asking_module() -> str:
    """R's code shows as the frame that has called R."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    frame = frame.f_back if frame.f_code.co_name == "get_shape" else frame
    return str(frame.f_globals.get("__name__", ""))


def operations_of(function: Any) -> Counter[object]:
    """What a graph computes, without the names, which differ from trace to trace."""
    return Counter(
        (node.op, len(node.input), *(_plain(node.attr[name]) for name in sorted(node.attr)))
        for node in queries.nodes(function.graph.as_graph_def())
    )


def _plain(attribute: Any) -> object:
    is_plain = attribute.WhichOneof("value") in ("tensor", "shape", "i", "f", "b", "type")
    return attribute.SerializeToString() if is_plain else None
