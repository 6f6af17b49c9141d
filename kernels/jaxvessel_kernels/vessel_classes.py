"""Spreads the classes of centrelines over the pixels of their vessels."""

import math

import numpy as np
from numba import njit

ARTERY, VEIN, BOTH = 1, 2, 3
_FAR = 127
_STEPS_PER_PX = 8


@njit(nogil=True, cache=True)
def paint(
    classes: np.ndarray, points: np.ndarray, radii: np.ndarray, labels: np.ndarray, margin: float
) -> None:
    """Overwrite uint8 (h, w) `classes` within `margin` px of the tubes round (n, 2) points.

    A pixel takes the label of the tube that it lies deepest in, and `BOTH` where an artery's
    tube and a vein's overlap. `radii` and `labels` are (n,); `margin` is under 15.
    """
    height, width = classes.shape
    outside = np.full((2, height, width), _FAR, np.int8)  # distance to each class's nearest wall
    for i in range(len(points)):
        row, col, reach = points[i, 0], points[i, 1], radii[i] + margin
        for r in range(max(math.ceil(row - reach), 0), min(math.floor(row + reach) + 1, height)):
            half = math.sqrt(max(reach**2 - (r - row) ** 2, 0.0))
            for c in range(max(math.ceil(col - half), 0), min(math.floor(col + half) + 1, width)):
                gap = math.sqrt((r - row) ** 2 + (c - col) ** 2) - radii[i]
                steps = int(max(gap * _STEPS_PER_PX, -_FAR))
                for k in range(2):
                    if labels[i] >> k & 1 and steps < outside[k, r, c]:
                        outside[k, r, c] = steps
    for r in range(height):
        for c in range(width):
            artery, vein = outside[0, r, c], outside[1, r, c]
            if min(artery, vein) < _FAR:
                both = max(artery, vein) < 0
                classes[r, c] = BOTH if both else ARTERY if artery < vein else VEIN
