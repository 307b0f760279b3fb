"""Where arrays go on after a checkpoint, and how they are recognised."""

import random
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from kerasfleet.batches.batch import Batch
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.checkpoint.record import Position, Stage
from kerasfleet.r_protocol.settings import Data
from kerasfleet.sources.arrays import Arrays
from kerasfleet.sources.fingerprint import fingerprint
from kerasfleet.wire.protocol import TensorType

ROWS = 53


class AsTheyAre:
    preprocesses = False


def result_of(routine):
    try:
        while True:
            next(routine)
    except StopIteration as end:
        return end.value


def no_room(*_):
    yield from ()


def arrays(array, size=None, steps=None, dtype="float32"):
    whole = Batch([0], (array,), (TensorType(dtype, (None,)),))
    data = Data("arrays", steps=steps, batch_size=size, shuffle=True)
    return Arrays(SimpleNamespace(batch=lambda: whole), data, steps, AsTheyAre(), no_room)


def run(position, size, steps, workers, budget, seen):
    """Takes `budget` steps as a fit does, and returns the position that it would save."""
    sources = [arrays(np.arange(ROWS), size, steps) for _ in range(workers)]
    for rank, source in enumerate(sources):
        source.divide(rank, workers)
        source.start_at(0, 0, position)
    first, epoch, step, stage = sources[0], position.epoch, position.step, position.stage
    for _ in range(budget):
        if stage is Stage.VALIDATING:
            epoch, step, stage = epoch + 1, 0, Stage.START
            continue
        limit = first.steps_in(epoch) or steps or first.length
        drawn = [result_of(source.draw(epoch, step, 1)) for source in sources]
        if step >= limit or not any(drawn):
            assert step
            stage = Stage.VALIDATING
        else:
            seen += [row for batch in drawn if batch for row in batch.arrays[0]]
            step, stage = step + 1, Stage.TRAINING
    return first.position(epoch, step, stage)


@pytest.mark.parametrize("with_steps", [False, True])
def test_any_changes_of_batching_give_whole_passes(with_steps):
    for seed in range(100):
        rng, position, seen = random.Random(seed), Position(0), []
        while len(seen) < 4 * ROWS:
            size, workers = rng.choice([None, 1, 4, 7, 30]), rng.randint(1, 3)
            steps = rng.choice([None, 2, 5, 20]) if with_steps else None
            position = run(position, size, steps, workers, rng.randint(1, 12), seen)
        for start in range(0, 4 * ROWS, ROWS):
            assert sorted(seen[start : start + ROWS]) == list(range(ROWS)), seed


@pytest.mark.parametrize("steps", [None, 3, 20])
@pytest.mark.parametrize("has_cursor", [True, False])
def test_the_same_batching_gives_the_unbroken_order(steps, has_cursor):
    unbroken = []
    run(Position(0), 5, steps, 2, 40, unbroken)
    for budget in range(40):
        seen = []
        position = run(Position(0), 5, steps, 2, budget, seen)
        position = position if has_cursor else replace(position, cursor=None)
        run(position, 5, steps, 2, 40 - budget, seen)
        assert seen == unbroken


def test_a_large_array_is_read_to_its_end_and_not_copied():
    large = np.zeros((5000, 2000), order="F")
    tracemalloc.start()
    before = result_of(fingerprint(arrays(large)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    large[-1, -1] = 1
    assert peak < large.nbytes / 20
    assert result_of(fingerprint(arrays(large))) != before


def test_sparse_matrices_and_text_are_told_apart():
    def sparse(column, value):
        return arrays(
            SparseRows(np.array([0, 1]), np.array([column]), np.array([value]), 9, (1, 9))
        )

    def text(*items):
        return arrays(np.array(items, object), dtype="string")

    sources = sparse(1, 1.0), sparse(2, 1.0), sparse(1, 2.0), text(b"a", b"bc"), text(b"ab", b"c")
    assert len({result_of(fingerprint(source)) for source in sources}) == 5
