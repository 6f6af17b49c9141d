"""Niblack's local threshold over a disc, from exact sums of integers."""

import numpy as np

from jaxvessel_kernels.jit import at, kernel


@kernel
def mark_dark(padded: np.ndarray, half_widths: np.ndarray, k: float, marks: np.ndarray) -> None:
    """Clear each of `marks` whose pixel is brighter than the mean + `k` SD of the disc around it.

    `half_widths` gives each row of the disc. `marks` is bool (rows, columns), and `padded` the
    uint8 picture with a margin of the disc's radius. `k` must not be negative.
    """
    radius, (rows, columns) = len(half_widths) // 2, marks.shape
    # Running totals along each row: the greys in the low 24 bits, and their squares above them.
    # Differences of totals are exact, and a disc of up to 65,000 pixels fits in the low bits.
    totals = np.empty((padded.shape[0], padded.shape[1] + 1), np.int64)
    for z in range(padded.shape[0]):
        total = totals[z, 0] = np.int64(0)
        for x in range(padded.shape[1]):
            grey = np.int64(padded[z, x])
            total += grey + (grey * grey << 24)
            totals[z, x + 1] = total
    count, sums = 0, np.empty(columns, np.int64)
    for half in half_widths:
        count += 2 * half + 1
    for z in range(rows):
        sums[:] = 0
        for dz, half in enumerate(half_widths):
            for x in range(columns):
                right, left = at(x + radius + half + 1), at(x + radius - half)
                sums[x] += totals[z + dz, right] - totals[z + dz, left]
        for x in range(columns):
            if marks[z, x]:
                greys, squares = sums[x] & 0xFFFFFF, sums[x] >> 24
                excess = count * np.int64(padded[z + radius, x + radius]) - greys
                spread = k * k * (count * squares - greys * greys)
                marks[z, x] = (excess <= 0) | (excess * excess <= spread)
