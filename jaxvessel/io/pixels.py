"""Brings pixels to their one form: uint8 (height, width, 1 or 3), upright, with black at 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxvessel.errors import InputError
from jaxvessel.io.decode_errors import Unreadable, naming
from jaxvessel.io.levels import to_uint8

MAX_PIXELS = 120_000_000
MAX_STACK_PIXELS = 1_000_000_000


@dataclass(frozen=True)
class Decoded:
    """What a decoder returns. Sizes are as stored, before `orientation` is applied."""

    samples: np.ndarray  # (frames, h, w, channels): grey or RGB, then perhaps alpha; any dtype
    shape: tuple[int, int]  # At full size, which a scaled JPEG's samples are not
    frames: int = 1  # In the file, whether or not all were decoded
    orientation: int = 1
    spacing_um: tuple[float, float] | None = None
    frame_spacing_um: float | None = None
    laterality: str | None = None
    extra_channels: int = 0  # Left out, and neither colour nor transparency
    other_pictures: int = 0  # Left out for their different size or kind; thumbnails do not count


def check_size(height: int, width: int, frames: int = 1) -> None:
    """Refuse an image from the size in its header."""
    if min(height, width, frames) < 1:
        raise Unreadable("the image has no pixels")
    if height * width > MAX_PIXELS:
        raise Unreadable(f"the image is over the limit of {MAX_PIXELS:,} pixels ({width}x{height})")
    if height * width * frames > MAX_STACK_PIXELS:
        raise Unreadable(
            f"the stack is over the limit of {MAX_STACK_PIXELS:,} pixels "
            f"({frames} frames of {width}x{height})"
        )


def as_pixels(array: Any, name: str = "array") -> np.ndarray:
    """Bring a user's array or Pillow image to uint8 (height, width, 1 or 3).

    Takes (h, w), or 1 to 4 channels on the last or the first axis, of any real type. The scale
    follows the same rule as for files. Raises `InputError`, with `name`, for anything else.

    >>> as_pixels(np.full((3, 20, 30), 0.2))[0, 0].tolist()
    [51, 51, 51]
    """
    array = _numbers(pillow_samples(array) if hasattr(array, "getbands") else array, name)
    given = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and given[0] <= 4 < given[2]:
        array = np.moveaxis(array, 0, -1)
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise InputError(
            f"{name}: expected shape (height, width) or (height, width, 1 to 4), found {given}"
        )
    with naming(name):
        check_size(*array.shape[:2])
    return np.ascontiguousarray(to_uint8(without_alpha(array)))


def as_frames(array: Any, name: str = "array") -> np.ndarray:
    """Bring a user's grey (frames, height, width) array to uint8, all on one scale.

    Example:
        >>> as_frames(np.ones((3, 4, 5))).dtype
        dtype('uint8')
    """
    frames, height, width = (array := _numbers(array, name)).shape
    with naming(name):
        check_size(height, width, frames)
    return np.ascontiguousarray(to_uint8(array[..., None])[..., 0])


def _numbers(array: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(array)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: not an array of pixels ({error})") from error
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "buif":
        raise InputError(f"{name}: expected an array of numbers, found {array.dtype}")
    return array


def pillow_samples(image: Any) -> np.ndarray:
    """Return a Pillow image's samples as grey or RGB, then alpha if it has any transparency."""
    if image.mode in ("1", "L") and image.has_transparency_data:
        image = image.convert("LA")
    elif image.mode not in ("1", "L", "LA", "F") and image.mode[0] != "I":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.array(image)


def without_alpha(samples: np.ndarray) -> np.ndarray:
    """Return (..., channels) samples as grey or RGB, black where they were transparent."""
    if samples.shape[-1] in (2, 4):
        visible = samples[..., -1:] > 0
        samples = samples[..., :-1]
        # An alpha channel of nothing but zeros is padding.
        if visible.any() and not visible.all():
            samples = samples * visible
    return samples


def upright(frames: np.ndarray, orientation: int) -> np.ndarray:
    """Turn (frames, h, w, channels) as an EXIF orientation of 1 to 8 tells a viewer to."""
    if orientation in (5, 6, 7, 8):
        frames = frames.swapaxes(1, 2)
    if orientation in (2, 3, 6, 7):
        frames = frames[:, :, ::-1]
    if orientation in (3, 4, 7, 8):
        frames = frames[:, ::-1]
    return frames
