"""For each kind of TensorFlow operation, the join of its results given those of its inputs.

A rule may give up when in doubt, and an operation needs no rule at all: either only costs speed.
Any answer must be certain. A rule is not asked about an operation whose inputs are all the `SAME`,
nor about one with an unknown input or rank.

`tests/python/program/test_rules.py` compares each rule with a real split.
"""

from kerasfleet.backends.tensorflow.rows.rules import arithmetic, axes, lists, moving, shapes
from kerasfleet.backends.tensorflow.rows.rules.table import RULES

__all__ = ["RULES", "arithmetic", "axes", "lists", "moving", "shapes"]
