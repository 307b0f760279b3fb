"""How many members a pack has, and that several devices exchange nothing for them."""

import jax
import numpy as np
from jax.sharding import Mesh

from driving import keras
from kerasfleet.backends.choose import backend_of
from kerasfleet.backends.jax.running.devices import AXIS
from kerasfleet.backends.jax.running.program import ShardedProgram
from kerasfleet.backends.jax.running.staging import Form
from kerasfleet.backends.jax.running.state import along
from kerasfleet.batches.batch import Signature
from kerasfleet.program import packs
from kerasfleet.program.backend import Target
from kerasfleet.program.program import Program
from kerasfleet.r_protocol.notices import Notices
from kerasfleet.wire.protocol import Kind, TensorType


def traced_for(length):
    """The model has the same few weights for any `length`, but computes more."""
    layers = [keras.layers.Dense(64), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((length, 2)), *layers])
    model.compile("adam", "mse")
    target = Target(False, False, False, False, "auto", True, for_packs=True)
    program = Program(model, backend_of(model), target, None, Notices())
    types = TensorType("float32", (8, length, 2)), TensorType("float32", (8, 1))
    return program, program.trace_signature(Kind.TRAIN, Signature([0, 1], types))


def test_a_pack_is_divided_by_what_its_step_computes():
    widths = []
    for length in (1, 2_000, 1_000_000):
        program, traced = traced_for(length)
        size = program.backend.member_bytes(traced.step)
        assert size >= 8 * length * 64 * 4
        widths.append([packs.members_per_device(size, on_gpu) for on_gpu in (False, True)])
    assert widths == [[20, 40], [5, 40], [1, 1]]


def test_devices_take_whole_members():
    data = {"x": np.ones((9, 3, 2), "f4"), "y": np.ones((9, 1), "f4")}
    traced, mesh = traced_for(3)[1], Mesh(np.array(jax.devices()[:2]), (AXIS,))
    step = traced.for_pack(packs.packed(traced.step, 4, 8, data))
    program = ShardedProgram(step, mesh, shard=False)
    types = {each.key: each.type for each in step.captures}

    def specs(keys):
        pairs = ((types[key], program.placements[key].sharding) for key in keys)
        return [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=its) for t, its in pairs]

    rows = jax.ShapeDtypeStruct((program.capacity, 4, 8), "int32", sharding=along(mesh, 1))
    arguments = specs(program.written), specs(program.constant), np.int32(1), [rows]
    text = program.jitted(Form((4,), (False,))).lower(*arguments).compile().as_text()
    assert "f32[2,2,64]" in text
    assert not any(name in text for name in ("all-reduce", "all-gather", "all-to-all"))
