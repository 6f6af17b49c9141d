"""Bilinear enlargement of a map, with or without a cut at a level.

A mask is mostly background, so cutting needs only the few pixels that can reach the level.
"""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def _taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """For each target pixel, the source pixel before it and the share of the one after."""
    before, share = np.empty(target, np.int64), np.empty(target, np.float32)
    for index in range(target):
        position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1.0)
        before[index] = int(position)
        share[index] = position - int(position)
    return before, share


@njit(nogil=True, cache=True)
def enlarge(
    values: np.ndarray, box: tuple[int, int, int, int], out: np.ndarray, level: np.float32
) -> None:
    """Stretch `values` over a box of `out`, writing only the pixels that are at `level` or over.

    Args:
        values: float32 (h, w).
        box: Top, left, height and width. It may overhang the bottom and right of `out`.
        out: (height, width), holding zeros. float32 gets the values, and bool the mask.
        level: Compared in float32, as the values are.
    """
    top, left, height, width = box
    rows, columns = values.shape
    above, down = _taps(rows, height)
    before, across = _taps(columns, width)
    starts = np.minimum(np.searchsorted(before, np.arange(columns + 1)), out.shape[1] - left)
    line = np.empty(columns + 1, np.float32)
    cells, count = np.empty(columns + 1, np.int64), 0
    for y in range(min(height, out.shape[0] - top)):
        upper, lower = values[above[y]], values[min(above[y] + 1, rows - 1)]
        if y == 0 or above[y] != above[y - 1]:
            count = 0
            for x in range(columns):
                line[x] = max(upper[x], lower[x])
            line[columns] = line[columns - 1]
            for x in range(columns):
                cells[count] = x
                count += (line[x] >= level) | (line[x + 1] >= level)
        share = down[y]
        for x in range(columns):
            line[x] = upper[x] + share * (lower[x] - upper[x])
        line[columns] = line[columns - 1]
        target = out[top + y, left:]
        for x in cells[:count]:
            for index in range(starts[x], starts[x + 1]):
                value = line[x] + across[index] * (line[x + 1] - line[x])
                target[index] = value * np.float32(value >= level)
