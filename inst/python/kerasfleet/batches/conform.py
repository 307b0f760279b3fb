"""Checks a batch against the model, and gives it the structure, shapes and types it needs.

Wherever the user's code can tell, a batch is *shown* as fit() would show it. It also carries an
`Adaptation` to what the model *declares*, which is used only if the model rejects what is shown.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kerasfleet.batches import shapes
from kerasfleet.batches.batch import Adaptation, Batch, Layout, Structure
from kerasfleet.batches.checks import ValueCheck, has_large_ids
from kerasfleet.batches.from_r import ArrayReader
from kerasfleet.batches.leaves import show_shape, target_dtype
from kerasfleet.batches.matching import PARTS, Leaf, Matcher, Parts
from kerasfleet.batches.names import Naming
from kerasfleet.batches.shapes import Shape
from kerasfleet.batches.sparse import SparseRows
from kerasfleet.batches.template import Template
from kerasfleet.r_protocol.errors import BatchError
from kerasfleet.wire.protocol import TensorType

_DROP_HINT = "If R dropped a dimension of a one-row batch, subset with `drop = FALSE`."


class Conformer:
    """For the batches of one source. It learns from each what the next should look like.

    `warn` takes the kind and the text of a warning.
    """

    def __init__(
        self,
        layout: Layout,
        allow_na: bool | None,
        warn: Callable[[str, str], None] = lambda *_: None,
        naming: Naming | None = None,
    ) -> None:
        self.layout = layout
        self.naming = naming or Naming(layout)
        self._allow_na = allow_na
        self._warn = warn
        self._earlier: dict[str, Shape] = {}  # by label: the last batch's shapes, as declared
        self._earlier_shown: dict[str, Shape] = {}
        self._template: Template | None = None  # what was worked out for the last batch

    def without_model(self) -> Conformer:
        """A conformer for batches that are preprocessed before the model gets them."""
        own = self.layout
        layout = Layout(floatx=own.floatx, narrows=own.narrows, floats_by_class=own.floats_by_class)
        return Conformer(layout, self._allow_na, self._warn, self.naming)

    def names_inputs(self, value: Any) -> bool:
        """Whether `value` is a list with the names of the model's inputs, and so is `x`."""
        names = set(self.layout.inputs.names)
        if not (isinstance(value, dict) and names & set(value)):
            return False
        if not set(self.layout.inputs.needed) <= set(value):
            return False
        return not any(name.lower() in PARTS for name in set(value) - names)

    def conform(self, parts: Parts, all_data: bool = False) -> Batch:
        """With `all_data`, the parts are all the data, and Batch.take() makes its batches."""
        if self._template and (batch := self._template.fill(parts)):
            return batch
        try:
            return self._conform(parts, all_data, declared=True)
        except BatchError:
            if not self.layout.custom_step:
                raise
            return self._conform(parts, all_data, declared=False)

    def _conform(self, parts: Parts, all_data: bool, declared: bool) -> Batch:
        layout, reader = self.layout, ArrayReader(self.naming, all_data)
        matcher = Matcher(reader, layout.shows_batch)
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
        top = structure[0] if parts.bare and not isinstance(structure[0], list) else structure
        checks = [
            ValueCheck(leaf.label, self._target_dtype(leaf), self._allow_na, layout.narrows)
            for leaf in leaves
        ]
        batch = self._batch(top, matcher, checks, all_data)
        self._warn_of_unused([*matcher.unused, *reader.unused, *parts.unused])
        goes_by_values = reader.read_a_named_row or any(map(self._may_hold_ids, leaves))
        is_reusable = not (all_data or goes_by_values)
        self._template = Template.of(parts, leaves, checks, batch) if is_reusable else None
        return batch

    def _batch(
        self, structure: Structure, matcher: Matcher, checks: list[ValueCheck], all_data: bool
    ) -> Batch:
        leaves = matcher.leaves
        declared = self._choose_shapes(leaves)
        shown = self._shown_shapes(leaves, declared)
        arrays, types, declared_types, doubt = [], [], [], ""
        for leaf, check, shape, declared_shape in zip(leaves, checks, shown, declared, strict=True):
            check.run(leaf.array)
            array = leaf.array.reshape(shape)
            arrays.append(
                array.dense() if isinstance(array, SparseRows) and not all_data else array
            )
            dtype = self._dtype(leaf, check.dtype, all_data)
            types.append(TensorType(self._shown_dtype(leaf, dtype), _axes(leaf, shape, all_data)))
            declared_types.append(TensorType(dtype, _axes(leaf, declared_shape, all_data)))
            doubt = doubt or self._doubt(leaf, declared_shape)
        labels = [leaf.label for leaf in leaves]
        self._earlier.update(zip(labels, declared, strict=True))
        self._earlier_shown.update(zip(labels, shown, strict=True))
        adaptation = None
        if matcher.frames or (shown, types) != (declared, declared_types):
            rows = tuple(shape[1:] for shape in declared)
            adaptation = Adaptation(rows, tuple(declared_types), tuple(matcher.frames))
        fallback = tuple(check.dtype for check in checks)
        return Batch(structure, tuple(arrays), tuple(types), doubt, fallback, 1, adaptation)

    def _is_visible(self, leaf: Leaf) -> bool:
        """Whether the user's code can see an array before Keras has fitted it to an input."""
        return leaf.part > 0 or leaf.port is None or self.layout.shows_batch

    def _shown_shapes(self, leaves: list[Leaf], declared: list[Shape]) -> list[Shape]:
        """The arrays' own shapes. If R has dropped the axis of rows, those of earlier batches."""
        has_rows = all(leaf.array.shape[:1] == declared[0][:1] for leaf in leaves)
        shown = []
        for leaf, shape in zip(leaves, declared, strict=True):
            own, earlier = leaf.array.shape, self._earlier_shown.get(leaf.label)
            options = [own] if has_rows else shapes.readings(own, earlier) if earlier else []
            options = [option for option in options if option[0] == shape[0]]
            shown.append(options[0] if options and self._is_visible(leaf) else shape)
        return shown

    def _shown_dtype(self, leaf: Leaf, declared: str) -> str:
        """R's integers and logicals stay so, and its doubles become floatx."""
        own = leaf.array.dtype
        if leaf.origin != "r" or not self._is_visible(leaf) or own.kind not in "bif":
            return declared
        if own.kind != "f":
            return own.name
        keeps_ids = self._may_hold_ids(leaf) and has_large_ids(leaf.array)
        return declared if keeps_ids else self.layout.floatx

    def _may_hold_ids(self, leaf: Leaf) -> bool:
        """Whether these are R's doubles for an input of whole numbers, on their way as floats."""
        is_for_integers = leaf.part == 0 and leaf.port is not None and "int" in leaf.port.type.dtype
        is_double = leaf.origin == "r" and leaf.array.dtype.kind == "f"
        return is_for_integers and is_double and self.layout.shows_batch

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

    def _dtype(self, leaf: Leaf, target: str, all_data: bool) -> str:
        """An array from Python keeps its dtype wherever fit() lets it. Others get `target`."""
        layout, own = self.layout, leaf.array.dtype
        if leaf.origin == "r" or not (own.kind in "biufc" or own.name == "bfloat16"):
            return target
        is_cast = leaf.origin == "numpy" if layout.floats_by_class else all_data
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


def _axes(leaf: Leaf, shape: Shape, all_data: bool) -> tuple[int | None, ...]:
    """`shape`, with None for each axis that may vary from batch to batch."""
    declared = leaf.port.type.shape if leaf.port and not all_data else ()
    return tuple(
        None if axis == 0 or declared[axis : axis + 1] == (None,) else size
        for axis, size in enumerate(shape)
    )
