"""The shapes that an array may stand for, given that R drops axes of length one."""

from __future__ import annotations

from collections.abc import Sequence

Shape = tuple[int, ...]
Declared = Sequence[int | None]


def fits(shape: Shape, declared: Declared) -> bool:
    """Whether `shape` is as declared, whatever its number of rows."""
    return len(shape) == len(declared) and all(
        wanted in (None, size) for size, wanted in zip(shape[1:], declared[1:], strict=True)
    )


def _with_unit_axes(shape: Shape, declared: Declared) -> Shape:
    """`shape`, with the axes of length one that `declared` has and it lacks."""
    sizes = list(shape)
    for axis in range(len(declared) - 1, 0, -1):
        if len(sizes) < len(declared) and declared[axis] == 1:
            sizes.insert(max(1, len(sizes) - (len(declared) - 1 - axis)), 1)
    if len(sizes) == 1 and len(declared) == 2 and declared[1] is None:
        sizes.append(1)
    return tuple(sizes)


def readings(shape: Shape, declared: Declared) -> list[Shape]:
    """Each way to read `shape` as `declared`, with many rows or with one that R dropped."""
    if fits(shape, declared):
        return [shape]
    options = [_with_unit_axes(s, declared) for s in (shape, (1, *shape)) if s]
    if shape[-1:] == (1,):
        options.append(shape[:-1])
    return list(dict.fromkeys(option for option in options if fits(option, declared)))


def target_readings(shape: Shape, output: Declared) -> list[Shape]:
    """As `readings`, for a target: it is shaped like the output, or like labels for it."""
    if len(shape) >= len(output):
        return [shape]
    labels = readings(shape, output[:-1]) if len(output) > 1 else []
    return [*readings(shape, output), *labels, *([shape] if shape else [])]


def free_readings(shape: Shape) -> list[Shape]:
    """As `readings`, where the model declares nothing."""
    return [shape, (1, *shape)] if len(shape) == 1 else [shape or (1,)]
