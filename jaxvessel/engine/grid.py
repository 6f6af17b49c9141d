"""Lays overlapping windows over an image so that their kept parts tile it exactly."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from jaxvessel.errors import UsageError
from jaxvessel.models import Tiling

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Patch:
    """One window: `source` of the image lands on `placed`, and `kept` of the output on `target`."""

    source: Box
    placed: Box
    kept: Box
    target: Box


def lay_grid(shape: tuple[int, ...], tiling: Tiling) -> tuple[tuple[int, ...], list[Patch]]:
    """The window shape that covers an image with the fewest pixels, and its patches."""
    window = tuple(_best_side(length, tiling) for length in shape)
    spans = [_spans(length, side, tiling) for length, side in zip(shape, window, strict=True)]
    return window, [Patch(*zip(*axes, strict=True)) for axes in itertools.product(*spans)]


def cut(array: np.ndarray, patch: Patch, sides: tuple[int, ...]) -> np.ndarray:
    """A patch's pixels in a window of these sides, which is zero off the image."""
    window = np.zeros(sides + array.shape[len(sides) :], array.dtype)
    window[patch.placed] = array[patch.source]
    return window


def _count(length: int, side: int, tiling: Tiling) -> float:
    step = side - 2 * tiling.halo_px
    if not tiling.trims and length <= side:
        return 1
    if step <= 0:
        return math.inf
    return math.ceil((length if tiling.trims else length - 2 * tiling.halo_px) / step)


def _best_side(length: int, tiling: Tiling) -> int:
    side = min(tiling.windows_px, key=lambda side: side * _count(length, side, tiling))
    if math.isinf(_count(length, side, tiling)):
        raise UsageError(f"this model's windows are too small to tile a side of {length} pixels")
    return side


def _spans(length: int, side: int, tiling: Tiling) -> list[tuple[slice, slice, slice, slice]]:
    count, halo = int(_count(length, side, tiling)), tiling.halo_px
    trimmed = halo if tiling.trims else 0
    spans = []
    for index in range(count):
        start = index * (side - 2 * halo) - trimmed
        first, last = max(start, 0), min(start + side, length)
        low = 0 if index == 0 else start + halo
        high = length if index == count - 1 else start + side - halo
        kept = slice(low - start - trimmed, high - start - trimmed)
        placed = slice(first - start, last - start)
        spans.append((slice(first, last), placed, kept, slice(low, high)))
    return spans
