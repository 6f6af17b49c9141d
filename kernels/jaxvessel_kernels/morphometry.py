"""Tortuosity, areas and box counts. Points and lines are stored as in `centrelines`."""

import math

import numpy as np

from jaxvessel_kernels.centrelines import distance
from jaxvessel_kernels.jit import at, count_bits, inlined, kernel


@inlined
def _angle(sine: float, cosine: float) -> float:
    """atan2. Nearly every turn between two steps is slight enough for its series, good to 1e-10."""
    if abs(sine) >= 0.1 * cosine:
        return math.atan2(sine, cosine)
    t = sine / cosine
    return t * (1 - t * t * (1 / 3 - t * t * (1 / 5 - t * t / 7)))


@kernel
def bends(points: np.ndarray, runs: np.ndarray, dead_band: float) -> np.ndarray:
    """Length, chord, mean squared curvature and Grisan's density of smooth lines, as (n, 4).

    Line k is `points[runs[k, 0]:runs[k, 1]]`, at least three points. It is cut at an inflection
    only if it turns by `dead_band` radians on both sides of it.
    """
    out = np.empty((len(runs), 4))
    for k in range(len(runs)):
        first, last = runs[k, 0], runs[k, 1] - 1
        length = before = distance(points, first, first + 1)
        squared = curved_length = heading = low = high = excess = 0.0
        sense, pieces = 0, 1
        cut, cut_at, peak, peak_at = first, 0.0, first, 0.0
        for i in range(first + 1, last):
            a0, a1 = points[i, 0] - points[i - 1, 0], points[i, 1] - points[i - 1, 1]
            b0, b1 = points[i + 1, 0] - points[i, 0], points[i + 1, 1] - points[i, 1]
            turn = _angle(a0 * b1 - a1 * b0, a0 * b0 + a1 * b1)
            after = math.sqrt(b0 * b0 + b1 * b1)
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
                    excess += (peak_at - cut_at) / max(distance(points, cut, peak), 1e-12) - 1
                    pieces += 1
                    cut, cut_at = peak, peak_at
                sense = 1 if rising and sense <= 0 else -1
                low = high = heading
                peak, peak_at = i, length
            length += after
            before = after
        excess += (length - cut_at) / max(distance(points, cut, last), 1e-12) - 1
        out[k, 0] = length
        out[k, 1] = distance(points, first, last)
        out[k, 2] = squared / curved_length
        out[k, 3] = (pieces - 1) / pieces * excess / length
    return out


@kernel
def area_within(mask: np.ndarray, row: float, col: float, radius: float) -> int:
    """The number of true pixels of a bool (h, w) mask whose centres lie in a circle."""
    area = 0
    for r in range(max(math.ceil(row - radius), 0), min(int(row + radius) + 1, mask.shape[0])):
        half = math.sqrt(max(radius**2 - (r - row) ** 2, 0.0))
        line = mask[r, max(math.ceil(col - half), 0) : max(math.floor(col + half) + 1, 0)]
        in_row = np.int32(0)
        for c in range(len(line)):
            in_row = np.int32(in_row + line[c])
        area += int(in_row)
    return area


@kernel
def box_shares(points: np.ndarray, cell_px: float, region: np.ndarray, levels: int) -> np.ndarray:
    """For boxes of 1, 2, 4, ... cells a side, the share that holds a point, as (levels,).

    The share is of the boxes that hold a point or touch the bool (rows, cols) `region` of cells.
    Growing a set by a box counts the boxes that meet it at every offset of the grid.
    """
    rows, cols = region.shape
    margin = 2 ** (levels - 1)  # room to grow, below and to the right
    stride = (cols + margin) // 64 + 1
    held = np.zeros((rows + margin) * stride, np.uint64)  # a bit for each cell
    touched = np.zeros_like(held)
    for i in range(len(points)):
        r = min(max(int((points[i, 0] + 0.5) * (1 / cell_px)), 0), rows - 1)
        c = min(max(int((points[i, 1] + 0.5) * (1 / cell_px)), 0), cols - 1)
        held[at(r * stride + (c >> 6))] |= np.uint64(1) << at(c & 63)
    for r in range(rows):
        for first in range(0, cols, 64):
            word = held[r * stride + first // 64]
            for c in range(min(64, cols - first)):
                word |= np.uint64(region[r, at(first + c)]) << at(c)
            touched[r * stride + first // 64] = word
    shares = np.empty(levels)
    for level in range(levels):
        shares[level] = _grow(held, stride, 2**level // 2) / _grow(touched, stride, 2**level // 2)
    return shares


@inlined
def _grow(words: np.ndarray, stride: int, by: int) -> int:
    """Join a set of bits, in place, with itself `by` < 64 further right and down. Count it."""
    carry, count = np.uint64(0), 0
    for i in range(len(words)):
        word = words[i]
        words[i] = word | word << at(by) | carry
        carry = word >> 1 >> at(63 - by)
    for i in range(len(words) - 1, -1, -1):
        if i >= by * stride:
            words[at(i)] |= words[at(i - by * stride)]
        count += count_bits(words[at(i)])
    return count
