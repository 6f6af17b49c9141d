"""A mask drawn on its photograph, for people to check."""

import numpy as np

_COLOUR = np.array([0, 255, 255], np.uint8)  # cyan is the one hue that a fundus lacks


def overlay(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """uint8 RGB (height, width, 3) from a grey or RGB picture and a bool mask of its size."""
    picture = np.broadcast_to(pixels, (*mask.shape, 3)).copy()
    picture[mask] = picture[mask] // 3 + _COLOUR // 3 * 2
    return picture
