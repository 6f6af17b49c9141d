"""Lumen and stroma, by Niblack's local threshold."""

import cv2
import numpy as np

_RADIUS_PX = 15
_K = 0.2
_z, _x = np.mgrid[-_RADIUS_PX : _RADIUS_PX + 1, -_RADIUS_PX : _RADIUS_PX + 1]
_DISC = (_z**2 + _x**2 <= _RADIUS_PX**2 + 1).astype(np.float32)  # ImageJ's disc of that radius
_DISC /= _DISC.sum()


def lumen_mask(scan: np.ndarray, choroid: np.ndarray) -> np.ndarray:
    """The pixels of `choroid` that are no brighter than mean + 0.2 SD of the disc around them.

    `scan` is uint8 and `choroid` bool, both (rows, columns).
    """
    lumen = np.zeros_like(choroid)
    rows = np.flatnonzero(choroid.any(1))
    if len(rows):
        near = slice(max(rows[0] - _RADIUS_PX, 0), rows[-1] + _RADIUS_PX + 1)
        grey = scan[near].astype(np.float32)
        mean, square = (
            cv2.filter2D(values, -1, _DISC, borderType=cv2.BORDER_REPLICATE)
            for values in (grey, grey * grey)
        )
        sd = np.sqrt(np.maximum(square - mean * mean, 0))
        lumen[near] = choroid[near] & (grey <= mean + _K * sd + 1e-3)  # Ties survive rounding.
    return lumen
