"""Exports a model's own step for one device and a whole batch.

On JAX, Keras's step is a pure function of the variables and the batch, and nothing here changes
its arithmetic. So however the trainer divides it, it computes what one device would.

An exported step takes a list with the values of its captures, and a list with the batch's
arrays. It returns the new values of the captures that it writes, and then its outputs.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from kerasfleet.backends.jax.kernels import (
    as_on_far_gpu,
    without_cudnn_lstm,
    without_flash_attention,
)
from kerasfleet.backends.jax.labels import guarding_labels
from kerasfleet.backends.jax.metrics_in_call import MetricsInCall
from kerasfleet.backends.jax.packs import for_all_members
from kerasfleet.backends.jax.platforms import on_host
from kerasfleet.backends.jax.sameness import key_of
from kerasfleet.batches.batch import Batch, Signature, pack
from kerasfleet.batches.labels import Labels
from kerasfleet.program import keras_private
from kerasfleet.program.backend import Draft, Target, Traced
from kerasfleet.program.building import untouched_zeros
from kerasfleet.program.dialects import Keras3
from kerasfleet.program.kept import Kept
from kerasfleet.program.labels import noting_labels
from kerasfleet.program.layout import overrides
from kerasfleet.program.logs import LogSources, flattened, of_whole_pass
from kerasfleet.program.state import State
from kerasfleet.r_protocol.errors import BatchError, LauncherError, ModelError
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.system.patching import replaced
from kerasfleet.wire.protocol import Kind, Step, TensorType, Variable, Xla

_MANY_SHAPES = 8
_MUCH_MEMORY = 1 << 30  # bytes
_ANY_SIZE = 4  # stands for an open axis in the trials by which `blame` finds an error's cause
_HOST_CALLBACK = re.compile(r"\b(\w+_callback|debug_print)\[")
_CUSTOM_CALL = re.compile(r'custom_call @"?([^"(]+)')


@dataclass
class _Notes:
    """What is seen while a step is traced."""

    written: list[int] = field(default_factory=list)  # the places of the variables it changes
    labels: set[Labels] = field(default_factory=set)
    logs: LogSources = field(default_factory=LogSources)
    prediction: Any = None  # the tree of what `predict_step` returns
    seed_generators: list[Any] = field(default_factory=list)
    score_bytes: list[int] = field(default_factory=list)  # that flash attention would have saved


@dataclass(frozen=True)
class _Export:
    """The fields are as in `Step`."""

    code: bytes
    results: tuple[TensorType, ...]  # the variables that the step writes, and then its outputs


class Tracer:
    def __init__(
        self,
        model: Any,
        dialect: Keras3,
        state: State,
        target: Target,
        notices: Notices,
        exports: Kept[_Export],
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._state = state
        self._target = target
        self._platform = "cuda" if target.gpu else "cpu"
        self._notices = notices
        self._exports = exports
        self._counts: Counter[Kind] = Counter()

    def signature_for(self, kind: Kind, batch: Batch, fixed_rows: int | None) -> Signature:
        pairs = zip(batch.types, batch.shapes, strict=True)
        return Signature(batch.structure, tuple(TensorType(t.dtype, shape) for t, shape in pairs))

    def trace(self, kind: Kind, signature: Signature) -> Draft:
        if "string" in signature.dtypes:
            raise BatchError(
                "It holds text, which a step on the JAX backend cannot take.",
                "Turn it into numbers first: in the generator, with dataset_map(), or in a "
                "`preprocess_samples()` method of the model.",
            )
        batch = [_spec(type_) for type_ in signature.types]
        self.build(kind, signature)
        groups = self._variables_of(kind)
        variables = list({id(v): v for group in groups for v in group}.values())
        notes = _Notes()
        step = jax.jit(partial(self._step, kind, signature, groups, variables, notes))
        specs = [jax.ShapeDtypeStruct(v.shape, v.value.dtype) for v in variables], batch
        with self._noting_seed_generators(notes), self._kernels(notes):
            trace = step.trace(*specs)  # JAX keeps it, so the export runs the model's code no more.
            exported = self._export_once(step, specs, trace)
        traced = partial(self._traced, kind, signature, variables, notes, exported)
        for_pack = partial(self._for_pack, trace, notes.written)
        return Draft(lambda number: replace(traced(number), for_pack=for_pack))

    def _for_pack(self, trace: Any, written: list[int], step: Step) -> Step:
        """Uses the very trace that was compared. The model's code might now give another."""
        variables = [each.type for each in step.captures if isinstance(each, Variable)]
        specs = list(map(_spec, variables)), list(map(_spec, step.batch))

        def code(at_once: bool) -> bytes:
            pack = jax.jit(for_all_members(trace, written, step, at_once))
            with self._kernels(_Notes()):
                return bytes(self._exported(pack, specs, pack.trace(*specs)).serialize())

        try:
            return replace(step, code=code(at_once=True))
        except Exception:  # Not every kernel has a form for several members, as cuDNN's LSTM lacks.
            return replace(step, code=code(at_once=False))

    def build(self, kind: Kind, signature: Signature | None) -> None:
        """Makes the variables as Keras's own methods do, but in the host's memory."""
        model, keras = self._model, self._dialect.keras
        batch = list(map(_spec, signature.types)) if signature else []
        zeros = untouched_zeros(self._dialect, jax.device_put)
        with on_host(), zeros, without_cudnn_lstm(model, self._dialect), without_flash_attention():
            if signature is None:
                if kind is not Kind.PREDICT and model.optimizer and not model.optimizer.built:
                    model.optimizer.build(model.trainable_variables)
            elif kind is not Kind.PREDICT:
                keras_private.build_for(model, pack(signature.structure, batch))
            elif not all(layer.built for layer in self._dialect.layers(model)):
                data = pack(signature.structure, [jnp.zeros(a.shape, a.dtype) for a in batch])
                with keras.StatelessScope():
                    model(keras.utils.unpack_x_y_sample_weight(data)[0])

    def _variables_of(self, kind: Kind) -> list[list[Any]]:
        """In the form of the `state` that Keras's step takes."""
        model = self._model
        groups = [model.trainable_variables, model.non_trainable_variables]
        if kind is Kind.TRAIN:
            groups.append(model.optimizer.variables)
        if kind is not Kind.PREDICT:
            groups.append(model.metrics_variables)
        return list(map(list, groups))

    def _step(
        self,
        kind: Kind,
        signature: Signature,
        groups: list[list[Any]],
        variables: list[Any],
        notes: _Notes,
        values: list[Any],
        batch: list[Any],
    ) -> tuple[list[Any], list[Any]]:
        places = {id(variable): place for place, variable in enumerate(variables)}
        state = tuple([values[places[id(v)]] for v in group] for group in groups)
        step = getattr(self._model, name := f"{kind.value}_step")
        # As in any argument of a compiled function, names are sorted.
        data = jax.tree.map(lambda array: array, pack(signature.structure, batch))
        metrics = None
        if kind is Kind.PREDICT:  # `predict_step` returns only the untrainable variables.
            result, not_trainable = step(state, data)
            new_state = state[0], not_trainable
        else:
            by_id = {key: values[place] for key, place in places.items()}
            metrics = MetricsInCall(self._model, self._dialect.keras, by_id)
            by_array = {id(array): index for index, array in enumerate(batch)}
            noting = noting_labels(self._dialect.keras, lambda y: by_array.get(id(y)), notes.labels)
            with metrics.carrying(), noting:
                result, new_state = step(state, data)
        new = {
            places[id(variable)]: value
            for group, group_values in zip(groups, new_state, strict=True)
            for variable, value in zip(group, group_values, strict=True)
        }
        notes.written = [place for place in sorted(new) if new[place] is not values[place]]
        if metrics is not None:
            metrics.refuse_if_lost({id(variables[place]) for place in notes.written})
            if self._target.for_packs and overrides(self._model, self._dialect, name):
                pairs = [(variables[place], value) for place, value in new.items()]
                with self._dialect.keras.StatelessScope(pairs):
                    result = of_whole_pass(self._model, result)
        written = [
            jnp.asarray(new[place], values[place].dtype).reshape(values[place].shape)
            for place in notes.written
        ]
        return written, (_predictions if kind is Kind.PREDICT else _logs)(result, notes)

    @contextlib.contextmanager
    def _kernels(self, notes: _Notes) -> Iterator[None]:
        on_one_gpu = self._target.gpu and not self._target.several_replicas
        with contextlib.ExitStack() as stack:
            if self._target.stops_at_nan:
                stack.enter_context(guarding_labels(self._dialect.keras))
            if self._target.gpu and self._target.ask_machine and not self._target.other_release:
                stack.enter_context(as_on_far_gpu(self._target.ask_machine))
            if not on_one_gpu:
                stack.enter_context(without_cudnn_lstm(self._model, self._dialect))
            if not (on_one_gpu or (self._target.gpu and self._target.flash_attention)):
                stack.enter_context(without_flash_attention(notes.score_bytes.append))
            yield

    def _noting_seed_generators(self, notes: _Notes) -> Any:
        cls = self._dialect.keras.random.SeedGenerator
        original = cls.next

        def noting(generator: Any, *args: Any, **kwargs: Any) -> Any:
            notes.seed_generators.append(generator)
            return original(generator, *args, **kwargs)

        return replaced(cls, "next", noting)

    def _export_once(self, step: Any, specs: tuple[Any, ...], trace: Any) -> _Export:
        """Returns an earlier export of the same program, since the trainer has compiled that."""
        target = self._target
        exported = self._exported(step, specs, trace)
        program = key_of(exported)
        if (found := self._exports.find((program, target))) is not None:
            return found
        results = tuple(TensorType(its.dtype.name, its.shape) for its in exported.out_avals)
        made = _Export(bytes(exported.serialize()), results)
        if program is not None:
            self._exports.add((program, target), made, len(made.code))
            self._exports.trim()
        return made

    def _exported(self, step: Any, specs: tuple[Any, ...], trace: Any) -> Any:
        attempt = partial(export.export, step, platforms=[self._platform])
        try:
            return attempt()(*specs)
        except (NotImplementedError, ValueError):
            if callback := _HOST_CALLBACK.search(str(trace.jaxpr)):
                raise ModelError(
                    f"The model calls R or Python through a host callback (`{callback[1]}`), and "
                    "the trainer cannot call back into the session.",
                    "Write that part with op_*() functions, or move it into the generator.",
                ) from None
        # JAX refuses to export kernels that a later release may lack.
        if self._target.other_release:
            text = "The step uses kernels that only this session's release of JAX is sure to have."
            raise LauncherError(text, self._target.other_release)
        text = trace.lower(lowering_platforms=(self._platform,)).as_text()
        allowed = map(export.DisabledSafetyCheck.custom_call, set(_CUSTOM_CALL.findall(text)))
        return attempt(disabled_checks=list(allowed))(*specs)

    def _traced(
        self,
        kind: Kind,
        signature: Signature,
        variables: list[Any],
        notes: _Notes,
        exported: _Export,
        number: int,
    ) -> Traced:
        captures = []
        for variable in variables:
            key, type_ = self._state.add(variable), TensorType(variable.dtype, variable.shape)
            captures.append(Variable(key, type_, self._state.roles[key], per_row=False))
        writes = frozenset(captures[place].key for place in notes.written)
        plan = repr((signature.types, sorted(writes), list(notes.logs.by_name)))
        self._counts[kind] += 1
        if self._counts[kind] > _MANY_SHAPES:
            self._notices.inform_once(
                "shapes",
                f"The batches have had more than {_MANY_SHAPES} different shapes, and JAX compiles "
                "the step again for each. Padding them to a few sizes will be faster.",
                topic="shapes",
            )
        if self._target.gpu and (scores := sum(notes.score_bytes)) >= _MUCH_MEMORY:
            self._notices.inform_once(
                "attention",
                "Flash attention cannot be divided among GPUs, so plain attention is used. Its "
                f"scores take about {scores / 2**30:.1f} GB over all of them. If memory is short, "
                '`fleet_control(remedies = "flash_attention")` has each GPU compute the whole '
                "batch's attention instead.",
                topic="attention",
            )
        step = Step(number, kind, exported.code, signature.types, tuple(captures), writes, plan)
        step = replace(step, outputs=exported.results[len(notes.written) :])
        pack_predictions: Callable[..., Any] = partial(jax.tree.unflatten, notes.prediction)
        return Traced(
            step=replace(step, xla=Xla.ON),
            signature=signature,
            logs=notes.logs,
            pack_predictions=pack_predictions,
            loss_tracker=self._loss_tracker(kind),
            seed_generators=notes.seed_generators,
            labels=frozenset(notes.labels),
        )

    def _loss_tracker(self, kind: Kind) -> Any:
        """A step of the user's own may log any value as its loss."""
        if overrides(self._model, self._dialect, f"{kind.value}_step"):
            return None
        return next((metric for metric in self._model.metrics if metric.name == "loss"), None)


def _spec(type_: TensorType) -> Any:
    """Unless JAX is set to 64 bits, it takes 64-bit arrays as 32-bit ones."""
    shape = [_ANY_SIZE if size is None else size for size in type_.shape]
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(np.dtype(type_.dtype)))


def _logs(result: Any, notes: _Notes) -> list[Any]:
    logs = result if isinstance(result, Mapping) else {}
    flat = dict(flattened(logs))
    notes.logs = LogSources({name: place for place, name in enumerate(flat)}, set(logs))
    return [jnp.asarray(value, float) for value in flat.values()]


def _predictions(result: Any, notes: _Notes) -> list[Any]:
    outputs, notes.prediction = jax.tree.flatten(result)
    if not all(map(jnp.ndim, outputs)):
        raise ModelError(
            "The model has a scalar output, which cannot be joined by rows.",
            "Make it an array with one row for each row of the input.",
        )
    return list(outputs)
