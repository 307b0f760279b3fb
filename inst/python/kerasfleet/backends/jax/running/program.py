"""An exported step as a function of all the devices. It holds nothing of any one model."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.sharding import Mesh

from kerasfleet.arrays import bundles
from kerasfleet.arrays.values import count_values
from kerasfleet.backends.jax.running.staging import Form
from kerasfleet.backends.jax.running.state import Placement, along
from kerasfleet.program.packs import parts_of
from kerasfleet.wire.protocol import LEAST_LOSS_SCALE, Kind, Step, Variable

# A step on small batches runs in a compiled loop, unless its variables have more values than this.
# A single batch takes the loop too, so that results never depend on how batches were bundled.
_SMALL_STATE = 1 << 21


def _is_slow_in_a_loop(exported: Any) -> bool:
    """On a CPU, XLA takes ten times as long for a convolution that is inside a loop."""
    return "cpu" in exported.platforms and "stablehlo.convolution" in exported.mlir_module()


def _are_finite(arrays: list[Any]) -> Any:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()


class ShardedProgram:
    """One call runs up to `capacity` batches, each with arrays like those in `batch`.

    Its first output is a count, which `count_good` completes. The variables are looked at as they
    enter a step, and after the call: XLA might otherwise merge that into the step, and round it
    differently.
    """

    def __init__(self, step: Step, mesh: Mesh, shard: bool) -> None:
        self._mesh = mesh
        self._exported = export.deserialize(bytearray(step.code))
        self._predicts = step.kind is Kind.PREDICT
        variables = [captured for captured in step.captures if isinstance(captured, Variable)]
        self.placements = {v.key: Placement.of(v, mesh, shard) for v in variables}
        self.written = [key for key in self.placements if key in step.writes]
        self.constant = [key for key in self.placements if key not in step.writes]
        watched = step.watched_by_devices
        self._scale = self.written.index(step.scale) if step.scale in watched else None
        self.watched = [place for place, key in enumerate(self.written) if key in watched]
        self.count_good = jax.jit(self._count_good, out_shardings=along(mesh, None))
        inputs = self._exported.in_avals
        self._output_specs = self._exported.out_avals[len(self.written) :]
        self.batch = inputs[len(variables) :]
        # A pack's data is among its variables, but a step reads only a batch of it.
        state = inputs[: parts_of(step)[1]] if step.members else inputs
        loops = count_values(state) <= _SMALL_STATE and not _is_slow_in_a_loop(self._exported)
        batch_size = count_values([*self.batch, *self._output_specs])
        self.capacity = bundles.capacity(batch_size) if loops else 1

    def jitted(self, form: Form) -> Any:
        def run(written: list[Any], constant: list[Any], batches: Any, arrays: list[Any]) -> Any:
            if self.capacity == 1:
                return *self._one_batch(form, written, constant, arrays), batches - 1

            def body(i: Any, carried: Any) -> Any:
                old, earlier, good = carried
                new, outputs = self._one_batch(form, old, constant, [a[i] for a in arrays])
                if self._predicts:
                    pairs = zip(earlier, outputs, strict=True)
                    outputs = [before.at[i].set(output) for before, output in pairs]
                return new, outputs, self._count_good(old, good, i) if self.watched else good

            room = (self.capacity,) if self._predicts else ()
            outputs = [jnp.zeros(room + spec.shape, spec.dtype) for spec in self._output_specs]
            return jax.lax.fori_loop(np.int32(0), batches, body, (written, outputs, np.int32(0)))

        def with_end(*arguments: Any) -> Any:
            """The next call takes the variables over, so another result shows this call's end."""
            written, outputs, good = run(*arguments)
            return written, [good if self.watched else arguments[2] + 1, *outputs]

        shardings = [self.placements[key].sharding for key in self.written]
        placed = shardings, along(self._mesh, None)
        return jax.jit(with_end, donate_argnums=0, out_shardings=placed)

    def _count_good(self, written: list[Any], good: Any, batches: Any) -> Any:
        """How many of so many `batches` were good, if `good` of all but the last were."""
        is_good = (good == batches - 1) & _are_finite([written[place] for place in self.watched])
        if self._scale is not None:
            is_good &= written[self._scale] >= LEAST_LOSS_SCALE
        return jnp.where(is_good, batches, good)

    def _one_batch(
        self, form: Form, written: list[Any], constant: list[Any], arrays: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        kept = dict(zip(self.written + self.constant, written + constant, strict=True))
        values = [placement.unpad(kept[key]) for key, placement in self.placements.items()]
        new, outputs = self._exported.call(values, form.whole_batch(arrays, self._mesh))
        placements = (self.placements[key] for key in self.written)
        return [
            jax.lax.with_sharding_constraint(placement.pad(value), placement.sharding)
            for placement, value in zip(placements, new, strict=True)
        ], outputs
