"""Spreads the classes of centrelines over the pixels of their vessels."""

import math

import numpy as np
from numba import njit

ARTERY, VEIN = 1, 2  # bits; a crossing has both


@njit(nogil=True, cache=True)
def paint(
    shape: tuple[int, ...],
    points: np.ndarray,
    radii: np.ndarray,
    labels: np.ndarray,
    margin: float,
) -> np.ndarray:
    """uint8 of a 2D `shape`: the label of the tube that each pixel lies deepest in.

    The tubes are circles of (n,) `radii` round (n, 2) points. Beyond `margin` px of all, it is 0.
    """
    height, width = shape
    out = np.zeros((height, width), np.uint8)
    depth = np.zeros((height, width), np.uint8)  # in quarters of a pixel
    for i in range(len(points)):
        row, col, reach = points[i, 0], points[i, 1], radii[i] + margin
        for r in range(max(math.ceil(row - reach), 0), min(math.floor(row + reach) + 1, height)):
            half = math.sqrt(max(reach**2 - (r - row) ** 2, 0.0))
            for c in range(max(math.ceil(col - half), 0), min(math.floor(col + half) + 1, width)):
                inside = min(4 * (reach - math.sqrt((r - row) ** 2 + (c - col) ** 2)) + 1, 255.0)
                if int(inside) > depth[r, c]:
                    depth[r, c], out[r, c] = int(inside), labels[i]
    return out
