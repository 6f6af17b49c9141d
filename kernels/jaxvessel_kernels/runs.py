"""Pictures that are mostly zero, held as runs of one value along their rows.

Runs are int32 (n, 4): row, first column, the column after the last, and value. None is empty,
and none overlaps another.
"""

import numpy as np

from jaxvessel_kernels.jit import at, kernel


@kernel
def draw(runs: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The picture as uint8 (height, width)."""
    out = np.zeros(shape, np.uint8)
    for i in range(len(runs)):
        row, value = at(runs[i, 0]), runs[i, 3]
        for column in range(at(runs[i, 1]), at(runs[i, 2])):
            out[row, column] = value
    return out
