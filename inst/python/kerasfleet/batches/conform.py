"""Checks a batch against the model, and gives it the structure, shapes and types it needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kerasfleet.batches import shapes
from kerasfleet.batches.batch import Batch, Layout, Structure
from kerasfleet.batches.leaves import check_values, show_shape, target_dtype
from kerasfleet.batches.matching import PARTS, Leaf, Matcher, Parts
from kerasfleet.batches.shapes import Shape
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.batches.template import Template
from kerasfleet.errors import BatchError
from kerasfleet.protocol import TensorType

_DROP_HINT = "If R dropped a dimension of a one-row batch, subset with `drop = FALSE`."


class Conformer:
    """For the batches of one source. It learns from each what the next should look like.

    `warn` takes the kind and the text of a warning.
    """

    def __init__(
        self, layout: Layout, allow_na: bool, warn: Callable[[str, str], None] = lambda *_: None
    ) -> None:
        self.layout = layout
        self._allow_na = allow_na
        self._warn = warn
        self._earlier: dict[str, Shape] = {}
        self._template: Template | None = None  # of the last batch

    def without_model(self) -> Conformer:
        """One for batches that the model is not to get as they are."""
        layout = Layout(floatx=self.layout.floatx, floats_by_class=self.layout.floats_by_class)
        return Conformer(layout, self._allow_na, self._warn)

    def names_inputs(self, value: Any) -> bool:
        """Whether `value` is a list with the names of the model's inputs, and so is `x`."""
        names = set(self.layout.inputs.names)
        if not (isinstance(value, dict) and names and names <= set(value)):
            return False
        return not any(name.lower() in PARTS for name in set(value) - names)

    def conform(self, parts: Parts, whole: bool = False) -> Batch:
        """With `whole`, the parts are all the data, and Batch.take() makes its batches."""
        if batch := self.like_the_last(parts):
            return batch
        try:
            return self._conform(parts, whole, declared=True)
        except BatchError:
            if not self.layout.custom_step:
                raise
            return self._conform(parts, whole, declared=False)

    def like_the_last(self, parts: Parts) -> Batch | None:
        """A shortcut for parts that differ from the last batch's in their values alone.

        Returns None for any others, and for values that `conform` would refuse.
        """
        return self._template.fill(parts, self._allow_na) if self._template else None

    def _conform(self, parts: Parts, whole: bool, declared: bool) -> Batch:
        layout, matcher = self.layout, Matcher(self.layout.shows_batch)
        structure: list[Structure] = []
        for part, value in enumerate(parts.values):
            if declared and (part == 0 or not layout.custom_step):
                ports = layout.outputs if part else layout.inputs
                structure.append(matcher.declared(value, part, ports))
            else:
                label = PARTS[part] if part < len(PARTS) else f"[[{part + 1}]]"
                structure.append(matcher.free(value, part, label))
        leaves = matcher.leaves
        if not leaves:
            raise BatchError("It holds no array.")
        chosen = self._choose_shapes(leaves)
        arrays, types, fallback, doubt = [], [], [], ""
        for leaf, shape in zip(leaves, chosen, strict=True):
            dtype = self._target_dtype(leaf)
            check_values(leaf.array, dtype, leaf.label, self._allow_na)
            array = leaf.array.reshape(shape)
            arrays.append(array.dense() if isinstance(array, SparseRows) and not whole else array)
            types.append(TensorType(self._dtype(leaf, dtype, whole), self._open_axes(leaf, shape)))
            fallback.append(dtype)
            doubt = doubt or self._doubt(leaf, shape)
        self._earlier.update(zip((leaf.label for leaf in leaves), chosen, strict=True))
        self._warn_of_unused([*matcher.unused, *parts.unused])
        top = structure[0] if parts.bare and not isinstance(structure[0], list) else structure
        batch = Batch(top, tuple(arrays), tuple(types), doubt, tuple(fallback))
        self._template = None if whole else Template.of(parts, leaves, batch)
        return batch

    def _warn_of_unused(self, labels: list[str]) -> None:
        if labels:
            shown = ", ".join(f"`{label}`" for label in sorted(labels)[:10])
            more = f" and {len(labels) - 10} more" if len(labels) > 10 else ""
            self._warn("unused", f"The model has no use for {shown}{more}: passed over.")

    def _target_dtype(self, leaf: Leaf) -> str:
        floatx = self.layout.floatx
        declared = leaf.port.type.dtype if leaf.port and leaf.part == 0 else None
        if leaf.part == 2 and not self.layout.custom_step:
            declared = floatx
        return target_dtype(leaf.array, declared, floatx, leaf.label)

    def _dtype(self, leaf: Leaf, target: str, whole: bool) -> str:
        """An array from Python keeps its dtype wherever fit() lets it. Others get `target`."""
        layout, own = self.layout, leaf.array.dtype
        if leaf.origin == "r" or not (own.kind in "biufc" or own.name == "bfloat16"):
            return target
        is_cast = leaf.origin == "numpy" if layout.floats_by_class else whole
        if "float" in own.name and is_cast:
            # Where no code can tell, skipping floatx keeps large ids exact.
            return layout.floatx if layout.shows_batch else target
        return own.name

    def _choose_shapes(self, leaves: list[Leaf]) -> list[Shape]:
        """The one reading of the arrays in which they all have as many rows."""
        for leaf in leaves:
            if leaf.array.shape[:1] == (0,):
                raise BatchError(f"`{leaf.label}` has no rows.", "Return NULL to end an epoch.")
        options = [self._readings(leaf) for leaf in leaves]
        agreed = set.intersection(*({shape[0] for shape in option} for option in options))
        if not agreed:
            rows = (f"`{x.label}` has {o[0][0]}" for x, o in zip(leaves, options, strict=True))
            hints = [_DROP_HINT] if any(option[0][0] == 1 for option in options) else []
            raise BatchError(f"Its arrays must have as many rows, but {', '.join(rows)}.", *hints)
        if len(agreed) > 1 and leaves[0].port is not None:
            raise BatchError(
                f"`{leaves[0].label}` could be one row or {max(agreed)} rows.", _DROP_HINT
            )
        return [next(shape for shape in option if shape[0] == max(agreed)) for option in options]

    def _readings(self, leaf: Leaf) -> list[Shape]:
        shape = leaf.array.shape
        if leaf.port is None or leaf.part == 2:
            earlier = self._earlier.get(leaf.label)
            like_earlier = shapes.readings(shape, earlier) if earlier else []
            return like_earlier or shapes.free_readings(shape)
        declared = leaf.port.type.shape
        if leaf.part == 1:
            return shapes.target_readings(shape, declared)
        if options := shapes.readings(shape, declared):
            return options
        raise BatchError(
            f"`{leaf.label}` has shape {show_shape(shape)}, "
            f"but the model expects {show_shape(declared)}.",
            *([_DROP_HINT] if len(shape) < len(declared) else []),
        )

    @staticmethod
    def _open_axes(leaf: Leaf, shape: Shape) -> tuple[int | None, ...]:
        declared = leaf.port.type.shape if leaf.port else ()
        return tuple(
            None if axis == 0 or declared[axis : axis + 1] == (None,) else size
            for axis, size in enumerate(shape)
        )

    def _doubt(self, leaf: Leaf, shape: Shape) -> str:
        """A loss may take targets of any shape, but not of a shape that changes."""
        if leaf.part != 1 or leaf.port is None:
            return ""
        output = leaf.port.type.shape
        if shapes.fits(shape, output):
            return ""
        doubt = (
            f"`{leaf.label}` has shape {show_shape(leaf.array.shape)}, "
            f"but the model's output has shape {show_shape(output)}."
        )
        if shapes.fits(self._earlier.get(leaf.label, ()), output):
            raise BatchError(doubt)
        return doubt
