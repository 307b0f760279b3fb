"""What each rule claims of an operation is compared with a real split of random operands."""

import os

import numpy as np
import pytest

from driving import tf
from kerasfleet.backends.tensorflow import private
from kerasfleet.backends.tensorflow.rows.analysis import Analysis
from kerasfleet.backends.tensorflow.rows.joins import (
    MEAN,
    ROWS,
    SAME,
    SUM,
    Count,
    Rows,
    Shifted,
    Sizes,
    Unknown,
)
from kerasfleet.backends.tensorflow.rows.rules import RULES
from operations import RECIPES, WIDTH, Draw, plain

# Each recipe is tried until so many of its uses have had a proof.
PROVEN = int(os.environ.get("KERASFLEET_RULE_TRIALS", "4"))
# Their rules have many branches.
INTRICATE = ("ConcatV2", "Einsum", "GatherV2", "Reshape", "Slice", "StridedSlice", "Tile", "While")
# Where a replica has one row, broadcasting can hide a wrong claim.
SPLITS = ((3, 1, 2), (2, 4))
BATCH = np.random.default_rng(1).uniform(0.1, 0.9, (6, WIDTH)).astype("f4")

NO_RECIPE = {
    "CudnnRNNV3",  # It has no kernel for a CPU. On a GPU, test_every_layer.py reaches it.
    "ReadVariableOp",  # Only a metric's variable has a join of its own; see test_whole_batch.py.
}
IN_OTHER_RECIPES = {"Shape", "SpaceToBatchND", *(name for name in RULES if "TensorList" in name)}


def results(recipe, seed, batch):
    return tf.nest.flatten(recipe(Draw(seed, batch)))


def traced(recipe, seed):
    with tf.__internal__.FuncGraph("recipe").as_default():
        batch = tf.compat.v1.placeholder(tf.float32, (None, WIDTH))
        return batch, results(recipe, seed, batch)


def claims(batch, outputs):
    """The join of each output, and the operations whose rules those joins rest on."""
    analysis = Analysis()
    analysis.assume(batch, ROWS)
    joins = [analysis.join(output) for output in outputs]
    proven = [t for t, join in zip(outputs, joins, strict=True) if not isinstance(join, Unknown)]
    return joins, used_rules(proven, analysis)


def used_rules(tensors, analysis):
    found, unseen, seen = set(), [tensor.op for tensor in tensors], set()
    while unseen:
        if (op := unseen.pop()) not in seen:
            seen.add(op)
            unseen += [tensor.op for tensor in op.inputs]
            if any(analysis.join(tensor) is not SAME for tensor in op.inputs):
                found.add(op.type)
                for graph, inner in analysis.inside(op).graphs if private.inner_graphs(op) else ():
                    found |= used_rules(graph.outputs, inner)
    return found


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    if np.asarray(theirs).dtype.kind in "fc":
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
    else:
        np.testing.assert_array_equal(ours, theirs)


def assert_holds(join, whole, parts, rows):
    """`parts` are the values on replicas with so many `rows`."""
    if join is SAME:
        for part in parts:
            assert_close(part, whole)
    elif join is MEAN:
        assert_close(np.average(parts, 0, rows), whole.astype(float))
    elif join is SUM:
        assert_close(np.sum(parts, 0), whole)
    elif isinstance(join, Count):
        for part, count in zip(parts, rows, strict=True):
            assert_close(part / count, whole / sum(rows))
        assert join.each is None or np.all(whole == join.each * sum(rows))
    elif isinstance(join, Sizes):
        assert len(join.counts) == len(whole)
        for i, count in enumerate(join.counts):
            assert_holds(count or SAME, whole[i], [part[i] for part in parts], rows)
    elif isinstance(join, Shifted):
        sums = [array.sum(join.rows.axis) for array in (whole, *parts)]
        assert_holds(SUM, sums[0], sums[1:], rows)
    else:
        assert isinstance(join, Rows)
        lengths = [np.array(array.shape[join.axis]) for array in (whole, *parts)]
        assert_holds(join.count, lengths[0], lengths[1:], rows)
        batches = zip(*(np.split(p, join.count.stacked, join.axis) for p in parts), strict=True)
        assert_close(np.concatenate([p for batch in batches for p in batch], join.axis), whole)


def compared_rules(recipe, seed):
    """Checks one use of a recipe. Returns the rules that it has put to the test."""
    try:
        graph, whole = traced(recipe, seed), results(recipe, seed, tf.constant(BATCH))
    except (ValueError, TypeError, IndexError, tf.errors.OpError):
        return set()  # The operands do not suit the operation.
    joins, used = claims(*graph)
    for rows in SPLITS if used else ():
        try:
            pieces = np.split(BATCH, np.cumsum(rows)[:-1])
            parts = [results(recipe, seed, tf.constant(piece)) for piece in pieces]
        except (ValueError, tf.errors.OpError):
            assert any(isinstance(join, Unknown) for join in joins), "A replica fails."
            return set()
        for join, value, *values in zip(joins, whole, *parts, strict=True):
            if not isinstance(join, Unknown):
                assert_holds(join, np.asarray(value), list(map(np.asarray, values)), rows)
    return used


@pytest.mark.in_full
@pytest.mark.timeout(600 + 30 * PROVEN)
def test_every_rule_agrees_with_a_real_split():
    simple = RULES.keys() - RECIPES.keys() - NO_RECIPE - IN_OTHER_RECIPES
    compared, wrong = set(), []
    for name, recipe in sorted({**RECIPES, **{name: plain(name) for name in simple}}.items()):
        wanted = PROVEN * (8 if name in INTRICATE or " " in name else 1)
        for seed in range(30 * wanted):
            try:
                used = compared_rules(recipe, f"{name} {seed}")
            except AssertionError as error:
                wrong.append(f"{name}, seed {seed}: {str(error)[:300]}")
                break
            compared |= used
            if not (wanted := wanted - bool(used)):
                break
    assert wrong == []
    assert RULES.keys() - compared == NO_RECIPE


@pytest.mark.parametrize(
    ("name", "false_rule"),
    [
        ("Cumsum", lambda op, joins: joins[0]),
        ("Sum", lambda op, joins: MEAN),
        ("Tile", lambda op, joins: joins[0]),
    ],
)
def test_a_false_rule_is_caught(name, false_rule, monkeypatch):
    monkeypatch.setitem(RULES, name, false_rule)
    with pytest.raises(AssertionError):
        [compared_rules(RECIPES[name], seed) for seed in range(30)]
