"""Finds out whether the user's code goes by the *static* number of rows, as in `x$shape[[1]]`.

fit() often shows a step that number. A replica has only a share of the rows, so its trace leaves
the number open. If the user's code has looked at a shape, the step is traced again, and that code
alone is shown the number. Should the graph change, the step cannot be split.
"""

from __future__ import annotations

import inspect
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from kerasfleet.backends.tensorflow.graph import queries
from kerasfleet.patching import replaced

_LIBRARIES = ("tensorflow", "keras", "tf_keras", "kerasfleet")


class StaticRows:
    """For one trace. fit() would show the step `rows`, and so does this if it `tells`."""

    def __init__(self, rows: int, tells: bool = False) -> None:
        self.rows = rows
        self.was_asked = False  # whether the user's code has looked at a shape with open rows
        self._tells = tells

    def watching(self, tensor_class: Any) -> AbstractContextManager[None]:
        original = tensor_class.shape.__get__

        def shape(tensor: Any) -> Any:
            own = original(tensor)
            if not own.rank or own[0] is not None or not _is_asked_by_user():
                return own
            self.was_asked = True
            return tf.TensorShape([self.rows, *own[1:]]) if self._tells else own

        return replaced(tensor_class, "shape", property(shape))


def _is_asked_by_user() -> bool:
    """R's code shows as a frame of reticulate's."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    frame = frame.f_back if frame.f_code.co_name == "get_shape" else frame
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def operations_of(function: Any) -> Counter[object]:
    """What a graph computes, without the names, which differ from trace to trace."""
    return Counter(
        (node.op, len(node.input), *(_plain(node.attr[name]) for name in sorted(node.attr)))
        for node in queries.nodes(function.graph.as_graph_def())
    )


def _plain(attribute: Any) -> object:
    is_plain = attribute.WhichOneof("value") in ("tensor", "shape", "i", "f", "b", "type")
    return attribute.SerializeToString() if is_plain else None
