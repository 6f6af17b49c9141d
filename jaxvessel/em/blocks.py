"""Boxes within a volume. Axes are always (z, y, x), and a section is one voxel deep."""

import itertools
import math
from collections.abc import Sequence

from jaxvessel.errors import UsageError

Box = tuple[slice, ...]
WHOLE_VOXELS = 2**24  # by default, a region up to this size is one block
MOST_BLOCKS = 2**22
DEFAULT_BLOCK = {2: (1, 2048, 2048), 3: (192, 192, 192)}


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def sides(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def regions(shape: Sequence[int], axes: int) -> list[Box]:
    """The parts that are segmented on their own: each section in 2D, the whole volume in 3D."""
    if axes == 3:
        return [whole(shape)]
    return [(slice(z, z + 1), *whole(shape[1:])) for z in range(shape[0])]


def tile(region: Box, block: Sequence[int] | None = None) -> list[Box]:
    """The blocks of a region, in reading order."""
    shape = sides(region)
    if block is None:
        block = shape if math.prod(shape) <= WHOLE_VOXELS else DEFAULT_BLOCK[2 + (shape[0] > 1)]
    if math.prod(math.ceil(n / step) for n, step in zip(shape, block, strict=True)) > MOST_BLOCKS:
        raise UsageError(f"{shape} makes over {MOST_BLOCKS:,} blocks of {block}; use larger ones")
    spans = (
        [slice(at, min(at + step, axis.stop)) for at in range(axis.start, axis.stop, step)]
        for axis, step in zip(region, block, strict=True)
    )
    return list(itertools.product(*spans))


def grow(box: Box, margin: int, region: Box, align: int = 1) -> tuple[Box, Box]:
    """The box with a margin, as far as the region reaches, and the old box within the new one.

    The new box starts a multiple of `align` voxels into the region.
    """
    outer = tuple(
        slice(
            limit.start + max(axis.start - margin - limit.start, 0) // align * align,
            min(axis.stop + margin, limit.stop),
        )
        for axis, limit in zip(box, region, strict=True)
    )
    inner = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
    return outer, tuple(inner)


def folds(shape: Sequence[int], axes: int, count: int) -> list[list[Box]]:
    """Parts of a volume to hold out in turn: runs of sections, or slabs of its longest side."""
    if axes == 2 and shape[0] >= count:
        sections = regions(shape, axes)
        return [sections[shape[0] * k // count : shape[0] * (k + 1) // count] for k in range(count)]
    axis = max(range(3), key=lambda axis: (shape[axis], axis))
    cuts = [shape[axis] * k // count for k in range(count + 1)]
    return [
        [(*box[:axis], slice(start, stop), *box[axis + 1 :]) for box in regions(shape, axes)]
        for start, stop in itertools.pairwise(cuts)
    ]


def middle_section(shape: Sequence[int], side: int = 2048) -> Box:
    """The part of a volume to show in a picture."""
    return tuple(
        slice(max(length - most, 0) // 2, max(length - most, 0) // 2 + min(length, most))
        for length, most in zip(shape, (1, side, side), strict=True)
    )
