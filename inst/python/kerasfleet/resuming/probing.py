"""Finds out what a model computes, by tracing its steps and running them on made-up values.

The traces are for one CPU and a few rows, so that neither the devices nor the batch size count.
The model's variables are not touched.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kerasfleet.arrays.values import Array, count_values, digest
from kerasfleet.batches.batch import Signature
from kerasfleet.checkpoint.computation import LEAST_SIZE, Computation, Effect, Probe
from kerasfleet.program import compiling, keras_private
from kerasfleet.program.backend import Target, Traced
from kerasfleet.program.layout import is_of_keras
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.system.patching import replaced
from kerasfleet.wire.protocol import Kind, TensorType, Variable

# A run holds several copies of the weights in the session, so a larger model is only traced.
_MOST_WEIGHTS = 1 << 24
_MOST_IN_A_BATCH = 1 << 20
_ROWS = 4
_SCHEDULE_STEPS = (0, 1, 2, 5, *(3**power for power in range(2, 14)))
_NAMES = {Kind.TRAIN: "training step", Kind.TEST: "validation step"}
_ONE_CPU = Target(
    several_replicas=False,
    gpu=False,
    deterministic=False,
    seeded=False,
    step_reduction="auto",
    sync_batch_norm=True,
)


class Prober:
    """`r_packages` has the versions of the R packages that a trace passes through."""

    def __init__(self, program: Program, validates: bool, r_packages: str) -> None:
        self._program, self._model, self._dialect = program, program.model, program.dialect
        self._kinds = [Kind.TRAIN, Kind.TEST] if validates else [Kind.TRAIN]
        self._r_packages = r_packages

    def libraries(self) -> str:
        """All else that can change the trace of an unchanged script."""
        layers = self._dialect.layers(self._model)
        classes = {cls for part in (*layers, self._model.optimizer) for cls in type(part).__mro__}
        names = {"numpy", *(str(cls.__module__).partition(".")[0] for cls in classes)}
        versions = {name: getattr(sys.modules.get(name), "__version__", "") for name in names}
        parts = [f"{name} {version}" for name, version in sorted(versions.items()) if version]
        return ", ".join([self._program.backend.describe(), *parts, self._r_packages])

    def compute(self, stored: Computation | None, r_code: Callable[[], str]) -> Computation:
        """Takes the batch of the `stored` record, and runs no step whose digest decides."""
        rate = compiling.learning_rate(self._model, self._dialect)
        is_schedule = not hasattr(rate, "numpy") and callable(rate)
        has_own_schedule = is_schedule and not is_of_keras(type(rate))
        # A rate has a variable and a schedule has none, so the two never have the same trace.
        kind_of_rate = "own schedule" if has_own_schedule else "schedule" if is_schedule else "rate"
        libraries = f"{self.libraries()}, {kind_of_rate}"
        known = stored.probes if stored and stored.libraries == libraries else {}
        probes: dict[str, Probe] = {}
        with warnings.catch_warnings(), self._program.backend.on_host():
            warnings.simplefilter("ignore")
            for signature in [Signature.from_json(stored.batch)] if stored else self._signatures():
                for kind in self._kinds:
                    name = _NAMES[kind]
                    with contextlib.suppress(Exception):  # The model may need all of its rows.
                        probe = self._probe(kind, signature, has_own_schedule, known.get(name))
                        probes[name] = probe
                if _NAMES[Kind.TRAIN] in probes:
                    break
            if has_own_schedule:
                probes["learning rate schedule"] = self._probe_schedule(rate)
        probes.setdefault(_NAMES[Kind.TRAIN], Probe("none"))
        return Computation(libraries, signature.to_json(), probes, r_code())

    def _signatures(self) -> list[Signature]:
        """The form of the fit's first batch, with a few rows and then with all of them."""
        program = self._program
        first = next(each.signature for each in program.steps if each.step.kind is Kind.TRAIN)
        closed = [type_.shape for type_ in first.closed().types]
        shapes = program.first_shapes or closed
        exact = replace(first, types=tuple(map(TensorType, first.dtypes, shapes)))
        return [exact.with_rows(_ROWS), exact]

    def _probe(
        self, kind: Kind, signature: Signature, has_own_schedule: bool, known: Probe | None
    ) -> Probe:
        with contextlib.nullcontext() if has_own_schedule else self._at_fixed_rate():
            program, traced = self._trace(kind, signature)
        constants = self._constant_variables(program, traced)
        code = program.backend.digest(traced.step)
        values = b"".join(value.tobytes() for value in constants.values())
        exact = code and f"{code}{digest(values)}"
        if known and known.digest and exact:
            return replace(known, digest=exact)
        if count_values(self._model.weights) > _MOST_WEIGHTS:
            return Probe(exact)
        if count_values(signature.types) > _MOST_IN_A_BATCH:
            return Probe(exact)
        try:
            if has_own_schedule or traced.seed_generators or traced.step.raw_random:
                with self._at_fixed_rate(), self._without_noise():
                    program, traced = self._trace(kind, signature)
            return Probe(exact, *self._run(program, traced, signature))
        except Exception:  # A step need not accept made-up values.
            return Probe(exact)

    def _probe_schedule(self, schedule: Any) -> Probe:
        """The training step's digest covers the schedule too."""
        one = self._program.backend.as_tensor(np.array(1, np.int32))
        try:
            rates = {str(step): float(schedule(one * step)) for step in _SCHEDULE_STEPS}
        except Exception:
            return Probe(None)
        largest = max(map(abs, rates.values())) or 1
        return Probe(None, {step: (rate / largest,) * 2 for step, rate in rates.items()})

    def _trace(self, kind: Kind, signature: Signature) -> tuple[Program, Traced]:
        program = Program(self._model, self._program.backend, _ONE_CPU, None, Notices())
        return program, program.trace_signature(kind, signature)

    def _at_fixed_rate(self) -> contextlib.AbstractContextManager[None]:
        """Another of Keras's rates may hold for the steps that are left, so it does not count."""
        return keras_private.without_schedule(
            self._dialect.optimizers_in(self._model.optimizer)[-1], 0.1
        )

    @contextlib.contextmanager
    def _without_noise(self) -> Iterator[None]:
        """Each backend, and perhaps each release, draws other numbers from the same seed."""

        def level(draw: Callable[..., Any], low: str, high: str) -> Callable[..., Any]:
            def steady(*args: Any, **kwargs: Any) -> Any:
                given = inspect.signature(draw).bind(*args, **kwargs)
                given.apply_defaults()
                noise = draw(*args, **kwargs)
                return noise * 0 + given.arguments[low] + given.arguments[high] / 2

            return steady

        keras = self._dialect.keras
        with contextlib.ExitStack() as stack:
            for layer in self._dialect.layers(self._model):
                is_kerass = is_of_keras(type(layer).call) and not isinstance(layer, keras.Model)
                if is_kerass and "training" in inspect.signature(layer.call).parameters:
                    stack.enter_context(replaced(layer, "call", _not_training(layer.call)))
            draws = {"normal": ("mean", "stddev"), "uniform": ("minval", "maxval")}
            for name, limits in draws.items() if hasattr(keras, "random") else ():
                steady = level(getattr(keras.random, name), *limits)
                stack.enter_context(replaced(keras.random, name, steady))
            yield

    def _constant_variables(self, program: Program, traced: Traced) -> dict[str, Array]:
        """The variables that hold a setting: no step changes them, and no initializer drew them."""
        frozen = {
            id(weight)
            for layer in self._dialect.layers(self._model)
            if not layer.trainable
            for weight in layer.weights
        }
        settings = {
            f"model/{i}"
            for i, weight in enumerate(self._model.weights)
            if not (weight.trainable or id(weight) in frozen)
        }
        keys = [key for key in traced.keys if key in settings or key.startswith("other/")]
        moving = {
            key for each in self._program.steps for key in each.step.writes if key in settings
        }
        keys = [key for key in keys if key not in traced.step.writes | moving]
        values = {key: value for key, (value,) in program.state.read(keys).items()}
        return {
            key: value
            for key, value in values.items()
            if value.dtype.kind == "f" and (key not in settings or np.unique(value).size == 1)
        }

    def _run(
        self, program: Program, traced: Traced, signature: Signature
    ) -> tuple[dict[str, Effect], float]:
        """The effects and their blur, as `Probe` has them."""
        rate = compiling.learning_rate(self._model, self._dialect)
        rate_key = program.state.key_of(rate) if hasattr(rate, "numpy") else None
        variables = [each for each in traced.step.captures if isinstance(each, Variable)]
        names = {each.key: _without_rate(each.key, rate_key) for each in variables}
        values = {each.key: _made_up_variable(names[each.key], each.type) for each in variables}
        values |= self._constant_variables(program, traced)
        batch = [made_up_array(f"batch/{i}", type_) for i, type_ in enumerate(signature.types)]
        dtypes = {str(layer.compute_dtype) for layer in self._dialect.layers(self._model)}
        rounding = 2**-7 if "bfloat16" in dtypes else 2**-10 if "float16" in dtypes else 2**-22
        seeds = {k: v + 1 for k, v in values.items() if v.dtype.kind in "iu" and v.shape == (2,)}
        nudged = [(a * (1 + rounding)).astype(a.dtype) if a.dtype.kind == "f" else a for a in batch]
        first, second = program.backend.run_on_host(
            traced.step, [(values, batch), (values | seeds, nudged)]
        )
        effects, blur = {}, 0.0
        for key in (k for k in first if values[k].dtype.kind in "fV" and "other/" not in k):
            new, again = (np.asarray(each[key], np.float64) for each in (first, second))
            with np.errstate(all="ignore"):
                change = new - values[key].astype(np.float64)
                weights = _uniform("weights", change.shape)
                size = _root_mean_square(change)
                effects[names[key]] = float(np.sum(change * weights) / np.sum(weights)), size
                blur = float(np.fmax(blur, _root_mean_square(again - new) / (size + LEAST_SIZE)))
        return effects, blur


def _not_training(call: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(call)(
        lambda *args, **kwargs: call(*args, **kwargs | {"training": False})
    )


def _without_rate(key: str, rate_key: str | None) -> str:
    """The key that a variable would have if the optimizer had a schedule in place of its rate."""
    (group, _, place), (its_group, _, its_place) = key.partition("/"), str(rate_key).partition("/")
    if key == rate_key:
        return "rate"
    return (
        f"{group}/{int(place) - 1}" if group == its_group and int(place) > int(its_place) else key
    )


def _uniform(name: str, shape: Sequence[int]) -> Array:
    """From 0.25 to 0.75. NumPy never changes what `RandomState` draws."""
    return np.asarray(np.random.RandomState(zlib.crc32(name.encode())).uniform(0.25, 0.75, shape))


def _made_up_variable(name: str, type_: TensorType) -> Array:
    """Vectors are positive, since one may be a variance. So is an optimizer's state."""
    shape = [size or 0 for size in type_.shape]
    if "float" not in type_.dtype or name.startswith("metric/"):
        return np.zeros(shape, type_.dtype)
    values = _uniform(name, shape)
    if name.startswith("optimizer/") and shape:
        values = values / 100
    elif len(shape) > 1:
        values = (values - 0.5) * 7 / math.sqrt(math.prod(shape[:-1]) or 1)
    return np.asarray(values, type_.dtype)


def made_up_array(name: str, type_: TensorType) -> Array:
    """Its values are valid as ids, as labels and as probabilities."""
    values = _uniform(name, [size or 0 for size in type_.shape])
    if type_.dtype == "string":
        return np.where(values > 0.5, b"a", b"b").astype(object)
    return np.asarray(values * 1.8 - 0.4 if "float" in type_.dtype else values > 0.4, type_.dtype)


def _root_mean_square(values: Array) -> float:
    return math.sqrt(np.sum(np.square(values)) / max(1, values.size))
