"""Smooth centrelines and sub-pixel widths.

Points are float64 (n, 2) as (row, col). Several lines are stored end to end, with the
(lines + 1,) offsets at which they start. `soft` is a uint8 (h, w) map whose vessels lie
above `level`.
"""

import math

import numpy as np
from numba import njit

_RAY_STEP_PX = 0.5
_NEAR = 24  # points to either side that say what width is usual; vessels taper
# The pull of a skeleton pixel on the centreline, where that of a measured midpoint is 1.
_SKELETON_WEIGHT = 0.01
# The squared error that one more degree of freedom must remove to be more than pixel noise.
_NOISE_PX2 = 0.3


@njit(nogil=True, cache=True)
def _sample(soft: np.ndarray, row: float, col: float) -> float:
    """Bilinear interpolation; -1 outside the picture."""
    if not (0 <= row < soft.shape[0] - 1 and 0 <= col < soft.shape[1] - 1):
        return -1.0
    r, c = int(row), int(col)
    down, right = row - r, col - c
    upper = soft[r, c] * (1 - right) + soft[r, c + 1] * right
    lower = soft[r + 1, c] * (1 - right) + soft[r + 1, c + 1] * right
    return upper * (1 - down) + lower * down


@njit(nogil=True, cache=True)
def _edge(
    soft: np.ndarray, level: float, row: float, col: float, down: float, right: float, reach: float
) -> float:
    """Distance along a unit direction to the vessel's edge; NaN if none is met within reach."""
    before = _sample(soft, row, col)
    distance = 0.0
    while before > level and distance < reach:
        distance += _RAY_STEP_PX
        value = _sample(soft, row + distance * down, col + distance * right)
        if value < 0:
            break
        if value <= level:
            return distance - _RAY_STEP_PX * (level - value) / (before - value)
        before = value
    return math.nan


@njit(nogil=True, cache=True)
def clearances(soft: np.ndarray, level: float, points: np.ndarray, reach: float) -> np.ndarray:
    """Half the shortest chord of the vessel through each point, of six directions."""
    radii = np.zeros(len(points))
    for i in range(len(points)):
        row, col = points[i, 0], points[i, 1]
        chord = 2 * reach
        for k in range(6):
            down, right = math.sin(k * math.pi / 6), math.cos(k * math.pi / 6)
            both = _edge(soft, level, row, col, down, right, chord)
            both += _edge(soft, level, row, col, -down, -right, chord)
            if both < chord:
                chord = both
                radii[i] = chord / 2
    return radii


@njit(nogil=True, cache=True)
def smooth(points: np.ndarray, weights: np.ndarray, scale: float) -> np.ndarray:
    """Whittaker's smoother on third differences, for evenly spaced points.

    It halves a wave of 2 pi `scale` samples and leaves one of three times that length within
    0.2%, so it removes the pixel staircase without flattening bends.
    """
    n = len(points)
    out = points.copy()
    if n < 4:
        return out
    stiffness = scale**6
    third = (-1.0, 3.0, -3.0, 1.0)
    band = np.zeros((n, 4))  # band[i, k] is entry (i, i + k) of the normal equations
    for i in range(n - 3):
        for a in range(4):
            for b in range(a, 4):
                band[i + a, b - a] += stiffness * third[a] * third[b]
    for i in range(n):
        band[i, 0] += weights[i]
        for axis in range(2):
            out[i, axis] = weights[i] * (points[i, axis] - points[0, axis])
    for i in range(n):
        for k in range(1, min(4, n - i)):
            factor = band[i, k] / band[i, 0]
            for j in range(k, 4):
                band[i + k, j - k] -= factor * band[i, j]
            for axis in range(2):
                out[i + k, axis] -= factor * out[i, axis]
    for i in range(n - 1, -1, -1):
        for axis in range(2):
            for k in range(1, min(4, n - i)):
                out[i, axis] -= band[i, k] * out[i + k, axis]
            out[i, axis] /= band[i, 0]
    for i in range(n):
        for axis in range(2):
            out[i, axis] += points[0, axis]
    return out


@njit(nogil=True, cache=True)
def fit(points: np.ndarray, weights: np.ndarray, scale: float, step: float) -> np.ndarray:
    """Smooth at `scale`, or more stiffly as long as that discards nothing but pixel noise.

    The staircase of a nearly straight line has steps longer than any fixed scale, and would
    pass for curvature. `step` is the points' spacing in pixels.
    """
    best, best_cost = points, math.inf
    for _ in range(6):
        line = smooth(points, weights, scale)
        cost = _NOISE_PX2 / min(step, 1.0) * (len(points) / (3 * scale))  # degrees of freedom
        for i in range(len(points)):
            down, right = tangent(line, i)
            off = (points[i, 0] - line[i, 0]) * right - (points[i, 1] - line[i, 1]) * down
            cost += weights[i] * off * off
        if cost >= best_cost:
            break
        best, best_cost = line, cost
        scale *= 1.4
    # The smoother straightens the ends of a bend a little. Tukey's twicing puts that back.
    return best + smooth(points - best, weights, scale / 1.2)


@njit(nogil=True, cache=True)
def resample(points: np.ndarray, step: float) -> np.ndarray:
    """Evenly spaced points along a polyline, about `step` apart, with both its ends."""
    along = np.zeros(len(points))
    for i in range(1, len(points)):
        along[i] = along[i - 1] + math.hypot(
            points[i, 0] - points[i - 1, 0], points[i, 1] - points[i - 1, 1]
        )
    count = max(int(along[-1] / step + 0.5), 1) + 1
    out = np.empty((count, 2))
    j = 0
    for i in range(count):
        target = along[-1] * i / (count - 1)
        while j < len(points) - 2 and along[j + 1] < target:
            j += 1
        share = (target - along[j]) / max(along[j + 1] - along[j], 1e-12)
        for axis in range(2):
            out[i, axis] = points[j, axis] + share * (points[j + 1, axis] - points[j, axis])
    return out


@njit(nogil=True, cache=True)
def tangent(points: np.ndarray, i: int) -> tuple[float, float]:
    """The unit direction of one line at its point `i`."""
    after, before = min(i + 1, len(points) - 1), max(i - 1, 0)
    down, right = points[after, 0] - points[before, 0], points[after, 1] - points[before, 1]
    norm = max(math.hypot(down, right), 1e-12)
    return down / norm, right / norm


@njit(nogil=True, cache=True)
def _centre(
    soft: np.ndarray,
    level: float,
    line: np.ndarray,
    first: int,
    last: int,
    reach: float,
    widths: np.ndarray,
) -> np.ndarray:
    """Move `line[first:last]` midway between the edges and fill `widths`. Returns weights."""
    shifts = np.zeros((len(line), 2))
    roots, found = np.zeros(len(line) + 1), np.zeros(len(line) + 1)  # running sums
    for i in range(len(line)):
        if first <= i < last:
            down, right = tangent(line, i)
            one = _edge(soft, level, line[i, 0], line[i, 1], right, -down, reach)
            other = _edge(soft, level, line[i, 0], line[i, 1], -right, down, reach)
            widths[i] = one + other
            shifts[i, 0], shifts[i, 1] = right * (one - other) / 2, -down * (one - other) / 2
        roots[i + 1] = roots[i] + (math.sqrt(widths[i]) if widths[i] > 0 else 0.0)
        found[i + 1] = found[i] + (widths[i] > 0)
    weights = np.empty(len(line))
    for i in range(len(line)):
        # A ray that ran up a side branch is far longer than those near it. Roots discount it.
        low, high = max(i - _NEAR, 0), min(i + _NEAR + 1, len(line))
        usual = ((roots[high] - roots[low]) / max(found[high] - found[low], 1.0)) ** 2
        if widths[i] < 1.4 * usual + 1:
            weights[i] = 1.0
            line[i, 0] += shifts[i, 0]
            line[i, 1] += shifts[i, 1]
        else:
            weights[i] = _SKELETON_WEIGHT
            widths[i] = math.nan
    return weights


@njit(nogil=True, cache=True)
def refine(
    soft: np.ndarray,
    level: float,
    chains: np.ndarray,
    starts: np.ndarray,
    margins: np.ndarray,
    step: float,
    scale: float,
    reach: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Turn chains of skeleton pixels into smooth centrelines with points `step` px apart.

    No width is taken within `margins` (lines, 2) px of a line's two ends, nor beyond `reach` px
    to either side. `scale` is that of `smooth`. Returns points, widths (NaN where there is
    none) and starts.
    """
    room = int(2 * len(chains) / step) + 2 * len(starts)
    points = np.empty((room, 2))
    widths = np.full(room, math.nan)
    offsets = np.zeros(len(starts), np.int64)
    for k in range(len(starts) - 1):
        line = resample(chains[starts[k] : starts[k + 1]], step)
        line = resample(smooth(line, np.ones(len(line)), 0.6 * scale), step)
        at, n = offsets[k], len(line)
        first, last = int(margins[k, 0] / step + 0.5), n - int(margins[k, 1] / step + 0.5)
        weights = _centre(soft, level, line, first, last, reach, widths[at : at + n])
        line = fit(line, weights, scale, step)
        for i in range(n):
            points[at + i, 0], points[at + i, 1] = line[i, 0], line[i, 1]
        offsets[k + 1] = at + n
    return points[: offsets[-1]], widths[: offsets[-1]], offsets
