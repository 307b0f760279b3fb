"""Makes the models of fit_together()'s members again, and predicts with them in the session."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array
from kerasfleet.backends.choose import backend_of
from kerasfleet.batches.batch import pack
from kerasfleet.batches.checks import values_of
from kerasfleet.batches.conform import Conformer
from kerasfleet.batches.names import Names, Naming
from kerasfleet.bridge.keras_settings import imported_keras
from kerasfleet.program.backend import Target
from kerasfleet.program.layout import fitted_names, keep_fitted_names
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.errors import FleetError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.resuming.outputs import gives_outputs
from kerasfleet.sources.reader import Reader
from kerasfleet.wire.protocol import Kind

_VALUES_AT_ONCE = 1 << 18  # of the inputs; so a large table needs little memory


def model_of_design(design: str) -> Any:
    return imported_keras().saving.deserialize_keras_object(json.loads(design), safe_mode=True)


def give_member(model: Any, member: Mapping[str, Any], design: Mapping[str, str]) -> bool:
    """Sets the model's weights. Returns whether it then computes what the member did."""
    if not model.built and (shapes := json.loads(design["shapes"])):
        model.build_from_config(shapes)
    if sum(_bytes_of(weight) for weight in model.weights) != len(member["weights"]):
        return False
    _set_weights(model, member["weights"])
    keep_fitted_names(model, Names(**json.loads(design["names"])))
    outputs = member["outputs"]
    return gives_outputs(model, None if outputs is None else np.ravel(outputs))


def predict_members(model: Any, weights: Sequence[bytes], values: Sequence[Any]) -> dict[str, Any]:
    """The sum of the predictions with each of the `weights` as `value`, or else the `error`."""
    notices, target = Notices(), Target(False, False, False, False, "auto", True)
    program = Program(model, backend_of(model), target, None, notices)
    layout = program.layout(Kind.PREDICT)

    def inform(label: str, text: str) -> None:
        notices.inform_once("names", f"In the prediction data: {text}", label)

    naming = Naming(layout, fitted_names(model).copy(), False, inform, lambda *_: None)
    reader = Reader("prediction", Conformer(layout, None, notices.warn, naming), True)
    try:
        data = reader.all_data(values)
        signature = program.trace_for(Kind.PREDICT, data.take(slice(32))).signature
    except FleetError as error:
        return {"error": error.describe()}
    data, tree, parts = program.as_taken(Kind.PREDICT, data), program.dialect.keras.tree, []
    model.run_eagerly = True  # To compile each model would take longer than to predict.
    rows = max(32, _VALUES_AT_ONCE * data.rows // max(1, data.size))
    for start in range(0, data.rows, rows):
        pairs = zip(data.take(slice(start, start + rows)).arrays, signature.dtypes, strict=True)
        arrays = [array if t == "string" else np.asarray(array, t) for array, t in pairs]
        batch = pack(signature.structure, list(map(program.backend.as_tensor, arrays)))
        x, total = program.dialect.keras.utils.unpack_x_y_sample_weight(batch)[0], None
        for its in weights:
            _set_weights(model, its)
            found = tree.map_structure(_as_doubles, model.predict_on_batch(x))
            total = found if total is None else tree.map_structure(np.add, total, found)
        parts.append(total)
    value = tree.map_structure(lambda *pieces: np.concatenate(pieces), *parts)
    return {"value": value, "notices": [its.for_r() for its in iter(notices.take, None)]}


def _as_doubles(array: Array) -> Array:
    return values_of(array).astype(np.float64)


def _bytes_of(weight: Any) -> int:
    return int(math.prod(weight.shape) * np.dtype(weight.dtype).itemsize)


def _set_weights(model: Any, data: bytes) -> None:
    start = 0
    for weight in model.weights:
        part, start = data[start : start + _bytes_of(weight)], start + _bytes_of(weight)
        weight.assign(np.frombuffer(part, weight.dtype).reshape(weight.shape))
