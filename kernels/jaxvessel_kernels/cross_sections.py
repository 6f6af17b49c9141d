"""A photograph's brightness across its vessels, averaged along short pieces of them."""

import numpy as np

from jaxvessel_kernels.jit import at, kernel

SAMPLES = 32  # across a vessel, evenly spaced, with its centreline between the middle two
_MIDDLE = SAMPLES // 2
OFFSETS = np.arange(SAMPLES, dtype=np.float32) - np.float32(_MIDDLE - 0.5)


@kernel
def average(
    image: np.ndarray,
    taken: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    widths: np.ndarray,
    pieces: np.ndarray,
    spacings: np.ndarray,
    stride: int,
    shadow: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each piece's mean cross-section, and how many sections went into each sample of it.

    Args:
        image: uint8 (h, w).
        taken: bool (h, w), true on every vessel and outside the field of view.
        points: (n, 2) as (row, col), along the centrelines.
        normals: (n, 2) unit vectors.
        widths: (n,) in pixels, by the mask.
        pieces: (pieces, 2), the start and stop of each among the points.
        spacings: (pieces,), the pixels between samples.
        stride: Points from one section to the next.
        shadow: A section stops this many pixels short of a neighbour or of the rim.

    Returns:
        Two float32 (pieces, SAMPLES).
    """
    means = np.zeros((len(pieces), SAMPLES), np.float32)
    counts = np.zeros((len(pieces), SAMPLES), np.float32)
    height, width = image.shape
    pixels, blocked = image.ravel(), taken.ravel()
    corner, nearest = np.empty(SAMPLES, np.int32), np.empty(SAMPLES, np.int32)
    down, right = np.empty(SAMPLES, np.float32), np.empty(SAMPLES, np.float32)
    for k in range(len(pieces)):
        spacing, level = spacings[k], np.float32(0)
        reach, margin = _MIDDLE * spacing + 1, int(shadow / spacing + 0.5)
        first = pieces[k, 0] + (pieces[k, 1] - pieces[k, 0] - 1) % stride // 2
        for i in range(first, pieces[k, 1], stride):
            row, col = np.float32(points[i, 0]), np.float32(points[i, 1])
            rise, run = np.float32(normals[i, 0] * spacing), np.float32(normals[i, 1] * spacing)
            tall, wide = abs(normals[i, 0]) * reach, abs(normals[i, 1]) * reach
            if not (tall < row < height - 1.01 - tall and wide < col < width - 1.01 - wide):
                continue
            for j in range(SAMPLES):
                y, x = row + OFFSETS[j] * rise, col + OFFSETS[j] * run
                r, c = np.int32(y), np.int32(x)
                down[j], right[j] = y - np.float32(r), x - np.float32(c)
                corner[j] = r * np.int32(width) + c
                r, c = np.int32(y + np.float32(0.5)), np.int32(x + np.float32(0.5))
                nearest[j] = r * np.int32(width) + c
            beyond = min(int((widths[i] / 2 + 1.5) / spacing + 0.5), _MIDDLE)
            low, high = _MIDDLE - 1 - beyond, _MIDDLE + beyond
            while low >= 0 and not blocked[at(nearest[at(low)])]:
                low -= 1
            while high < SAMPLES and not blocked[at(nearest[at(high)])]:
                high += 1
            low = min(low + 1 + margin * (low >= 0), _MIDDLE - 1)
            high = max(high - margin * (high < SAMPLES), _MIDDLE + 1)
            for j in range(at(low), at(high)):
                p = at(corner[j])
                a, b = np.float32(pixels[p]), np.float32(pixels[p + at(1)])
                d, e = np.float32(pixels[p + at(width)]), np.float32(pixels[p + at(width + 1)])
                upper = a + right[j] * (b - a)
                down[j] = upper + down[j] * (d + right[j] * (e - d) - upper)
            # Sections differ in length, so each is taken from its own middle. Otherwise a change
            # of brightness along the vessel would put steps into the mean.
            middle = (down[_MIDDLE - 1] + down[_MIDDLE]) / np.float32(2)
            level += middle
            for j in range(at(low), at(high)):
                means[k, j] += down[j] - middle
                counts[k, j] += np.float32(1)
        level /= max(counts[k, _MIDDLE], np.float32(1))
        for j in range(SAMPLES):
            means[k, j] = level + means[k, j] / max(counts[k, j], np.float32(1))
    return means, counts
