"""A seeded watershed on 8-bit heights, in linear time."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def flood(labels: np.ndarray, heights: np.ndarray, zones: np.ndarray, steps: np.ndarray) -> None:
    """Grow the nonzero int32 labels, lowest voxel first, and never from one zone into another.

    The arrays are flat, and `steps` are the offsets to a voxel's neighbours. They must be padded
    with a rim that has no labels and a uint8 zone of its own.
    """
    # A first-in, first-out queue for each height, linked through the voxels.
    first, last = np.full(256, -1), np.full(256, -1)
    following = np.empty(len(labels), np.int32)

    def push(voxel: int, level: int) -> None:
        following[voxel] = -1
        if first[level] < 0:
            first[level] = voxel
        else:
            following[last[level]] = voxel
        last[level] = voxel

    for voxel in range(len(labels)):
        if labels[voxel]:
            push(voxel, heights[voxel])
    for level in range(256):
        while first[level] >= 0:
            voxel = first[level]
            first[level] = following[voxel]
            for step in steps:
                other = voxel + step
                if labels[other] == 0 and zones[other] == zones[voxel]:
                    labels[other] = labels[voxel]
                    push(other, max(level, heights[other]))
