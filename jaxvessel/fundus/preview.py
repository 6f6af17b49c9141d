"""What `jaxvessel report` may show of a photograph."""

import numpy as np

from jaxvessel.errors import InputError
from jaxvessel.fundus.field import find_outline, trace_field


def shareable(pixels: np.ndarray) -> np.ndarray:
    """The field of uint8 (h, w, 3), as bool (h, w). Cameras print names and dates around it."""
    try:
        return trace_field(pixels, find_outline(pixels))
    except InputError:
        return np.zeros(pixels.shape[:2], bool)
