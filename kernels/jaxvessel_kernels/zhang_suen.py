"""Zhang and Suen's thinning, with the skeletons that scikit-image's `skeletonize` gives.

Published centreline Dice rests on those skeletons. The thinning in `skeleton`, which suits graphs
better, would lower it by about 0.005.
"""

import numpy as np

from jaxvessel_kernels.jit import at, kernel

# A neighbourhood has a bit for each neighbour, clockwise from the north-west. These are the ones in
# which scikit-image 0.26 removes a pixel. They differ a little from the paper's.
_IN_FIRST_PASS = [3, 6, 11, 12, 14, 131, 134, 143, 159, 161, 194, 198, 207, 227, 231, 243]
_IN_SECOND_PASS = [24, 26, 56, 62, 63, 96, 104, 108, 126, 176, 192, 224, 248, 249, 252]
_IN_BOTH = [7, 10, 15, 28, 30, 31, 40, 60, 112, 120, 124, 130, 135, 160]
_IN_BOTH += [193, 195, 199, 225, 240, 241]
_REMOVED = np.array(
    [np.isin(np.arange(256), own + _IN_BOTH) for own in (_IN_FIRST_PASS, _IN_SECOND_PASS)]
)


def skeleton_pixels(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the skeleton of a bool (h, w) mask.

    >>> skeleton_pixels(np.ones((3, 7), bool))[0].tolist()
    [0, 1, 1, 1, 1, 1]
    """
    padded = np.pad(np.ascontiguousarray(mask), 1)
    pixels = _thin(padded.ravel(), padded.shape[1], np.flatnonzero(padded))
    rows, cols = np.divmod(pixels, padded.shape[1])
    return rows - 1, cols - 1


@kernel
def _thin(flat: np.ndarray, width: int, pixels: np.ndarray) -> np.ndarray:
    """Thin a mask in place, visiting only its `pixels`, and return those that are left."""
    steps = (-width - 1, -width, 1 - width, 1, width + 1, width, width - 1, -1)
    removed, count, before = np.empty(len(pixels), np.int64), len(pixels), -1
    while count != before:
        before = count
        for turn in range(2):
            kept = gone = 0
            for k in range(count):
                pixel, neighbourhood = pixels[at(k)], 0
                for bit in range(8):
                    neighbourhood |= flat[at(pixel + steps[bit])] << bit
                pixels[at(kept)] = removed[at(gone)] = pixel
                gone += _REMOVED[turn, at(neighbourhood)]
                kept = k + 1 - gone
            for k in range(gone):
                flat[at(removed[k])] = False
            count = kept
    return pixels[:count]
