"""Spreads the classes of centrelines over the pixels of their vessels."""

import math

import numpy as np

from jaxvessel_kernels.jit import at, inlined, kernel

ARTERY, VEIN = 1, 2  # bits; a crossing has both
_LANES = 16  # pixels of a row that are painted at once


@inlined
def _tubes(
    shape: tuple[int, int], points: np.ndarray, radii: np.ndarray, labels: np.ndarray, margin: float
) -> np.ndarray:
    """uint16, with spare columns: the label of the tube that each pixel lies deepest in.

    The tubes are circles of (n,) `radii` round (n, 2) points. Beyond `margin` px of all, the
    label is 0. The bits above its two hold the depth, in quarters of a pixel.
    """
    height, width = shape
    cells = np.zeros((height, width + _LANES), np.uint16)
    for i in range(len(points)):
        row, col, reach = points[i, 0], points[i, 1], radii[i] + margin
        left, right = max(math.ceil(col - reach), 0), min(math.floor(col + reach) + 1, width)
        rim, label = np.float32(4 * reach + 1), np.uint16(labels[i])
        for r in range(max(math.ceil(row - reach), 0), min(math.floor(row + reach) + 1, height)):
            down = np.float32(4 * (r - row)) ** 2
            for c in range(left, right, _LANES):
                across = np.float32(4 * (c - col))
                for lane in range(_LANES):
                    inside = rim - np.sqrt(down + (across + np.float32(4 * lane)) ** 2)
                    depth = np.uint16(
                        np.int32(min(max(inside, np.float32(0)), np.float32(255))) << 2
                    )
                    cell = cells[at(r), at(c + lane)]
                    cells[at(r), at(c + lane)] = depth | label if depth > cell else cell
    return cells


@kernel
def paint(
    points: np.ndarray, radii: np.ndarray, labels: np.ndarray, margin: float, classes: np.ndarray
) -> None:
    """Give each pixel of uint8 (h, w) `classes` the label of the tube that it lies deepest in.

    The tubes are circles of (n,) `radii` round (n, 2) points. A pixel keeps its class where that
    label is 0, and beyond `margin` px of all tubes.
    """
    cells = _tubes(classes.shape, points, radii, labels, margin)
    for r in range(len(classes)):
        for c in range(classes.shape[1]):
            label = np.uint8(cells[r, c] & 3)
            classes[r, c] = label if label else classes[r, c]


@kernel
def likelier(evidence: np.ndarray) -> np.ndarray:
    """uint8 (h, w): the class that float32 (h, w, 2) for artery and vein favours at each pixel."""
    classes = np.empty(evidence.shape[:2], np.uint8)
    pairs, out = evidence.ravel(), classes.ravel()
    for i in range(len(out)):
        out[i] = ARTERY if pairs[at(2 * i)] > pairs[at(2 * i + 1)] else VEIN
    return classes


@kernel
def continuations(
    places: np.ndarray,
    headings: np.ndarray,
    order: np.ndarray,
    reach: float,
    least_cosine: float,
    soft: np.ndarray,
    level: float,
    shares: np.ndarray,
) -> np.ndarray:
    """For each tip of a vessel, the index of the tip that it best goes on as, or -1.

    Tips have (n, 2) `places` and unit `headings`, and `order` sorts them by row. Two must be
    within `reach` and face each other to `least_cosine`, and uint8 (h, w) `soft` must lie above
    `level` at these `shares` of the way between them. Nearer and straighter is better.
    """
    best, first = np.full(len(places), -1), 0
    for i in order:
        row, col, least_cost = places[i, 0], places[i, 1], math.inf
        while places[order[first], 0] < row - reach:
            first += 1
        for j in order[first:]:
            down, right = places[at(j), 0] - row, places[at(j), 1] - col
            if down > reach:
                break
            if down * down + right * right > reach * reach:
                continue
            length = math.sqrt(down * down + right * right)
            out = down * headings[i, 0] + right * headings[i, 1]
            cosine = min(out, -down * headings[j, 0] - right * headings[j, 1]) / (length + 1e-12)
            joined = cosine > least_cosine and length * (1.1 - cosine) < least_cost
            for k in range(len(shares) * joined):
                r = min(max(int(np.rint(row + shares[k] * down)), 0), soft.shape[0] - 1)
                c = min(max(int(np.rint(col + shares[k] * right)), 0), soft.shape[1] - 1)
                joined &= soft[r, c] > level
            if joined:
                best[i], least_cost = j, length * (1.1 - cosine)
    return best
