"""Tortuosity and areas. Points and lines are stored as in `centrelines`."""

import math

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def _distance(points: np.ndarray, i: int, j: int) -> float:
    return math.hypot(points[j, 0] - points[i, 0], points[j, 1] - points[i, 1])


@njit(nogil=True, cache=True)
def bends(points: np.ndarray, runs: np.ndarray, dead_band: float) -> np.ndarray:
    """Length, chord, mean squared curvature and Grisan's density of smooth lines, as (n, 4).

    Line k is `points[runs[k, 0]:runs[k, 1]]`, at least three points. It is cut at an inflection
    only if it turns by `dead_band` radians on both sides of it.
    """
    out = np.empty((len(runs), 4))
    for k in range(len(runs)):
        first, last = runs[k, 0], runs[k, 1] - 1
        length = before = _distance(points, first, first + 1)
        squared = curved_length = heading = low = high = excess = 0.0
        sense, pieces = 0, 1
        cut, cut_at, peak, peak_at = first, 0.0, first, 0.0
        for i in range(first + 1, last):
            a0, a1 = points[i, 0] - points[i - 1, 0], points[i, 1] - points[i - 1, 1]
            b0, b1 = points[i + 1, 0] - points[i, 0], points[i + 1, 1] - points[i, 1]
            turn = math.atan2(a0 * b1 - a1 * b0, a0 * b0 + a1 * b1)
            after = math.hypot(b0, b1)
            span = max((before + after) / 2, 1e-12)
            squared += turn * turn / span
            curved_length += span
            # An inflection is a peak of the heading.
            heading += turn
            if (sense > 0 and heading > high) or (sense < 0 and heading < low):
                peak, peak_at = i, length
            low, high = min(low, heading), max(high, heading)
            rising, falling = heading - low > dead_band, high - heading > dead_band
            if (rising and sense <= 0) or (falling and sense >= 0):
                if sense:
                    excess += (peak_at - cut_at) / max(_distance(points, cut, peak), 1e-12) - 1
                    pieces += 1
                    cut, cut_at = peak, peak_at
                sense = 1 if rising and sense <= 0 else -1
                low = high = heading
                peak, peak_at = i, length
            length += after
            before = after
        excess += (length - cut_at) / max(_distance(points, cut, last), 1e-12) - 1
        out[k, 0] = length
        out[k, 1] = _distance(points, first, last)
        out[k, 2] = squared / curved_length
        out[k, 3] = (pieces - 1) / pieces * excess / length
    return out


@njit(nogil=True, cache=True)
def area_within(mask: np.ndarray, row: float, col: float, radius: float) -> int:
    """The number of true pixels of a bool (h, w) mask whose centres lie in a circle."""
    area = 0
    for r in range(max(math.ceil(row - radius), 0), min(int(row + radius) + 1, mask.shape[0])):
        half = math.sqrt(max(radius**2 - (r - row) ** 2, 0.0))
        line = mask[r, max(math.ceil(col - half), 0) : max(math.floor(col + half) + 1, 0)]
        for c in range(len(line)):
            area += line[c]
    return area
