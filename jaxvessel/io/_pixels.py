"""The one form that pixels take: uint8 (height, width, 1 or 3), upright, black is 0."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxvessel.errors import InputError

MAX_PIXELS = 120_000_000
MAX_STACK_PIXELS = 1_000_000_000
_OVERSHOOT = 1.25  # Interpolation takes floats a little past black and white.


class Unreadable(Exception):
    """A decoder's own account of what is wrong. The reader adds the file's name."""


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
    """Bring a user's grey (frames, height, width) array to uint8, all on one scale."""
    frames, height, width = (array := _numbers(array, name)).shape
    with naming(name):
        check_size(height, width, frames)
    return np.ascontiguousarray(to_uint8(array))


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn `Unreadable` into an `InputError` that names the input."""
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{name}: {error}") from None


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
    """A Pillow image's samples, with palettes and other colour spaces turned to RGB."""
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA", "F") and image.mode[0] != "I":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.array(image)


def without_alpha(samples: np.ndarray) -> np.ndarray:
    """(..., channels) samples as grey or RGB, black where they were transparent."""
    if samples.shape[-1] in (2, 4):
        visible = samples[..., -1:] > 0
        samples = samples[..., :-1]
        # An alpha channel of nothing but zeros is padding.
        if visible.any() and not visible.all():
            samples = samples * visible
    return samples


def to_uint8(samples: np.ndarray) -> np.ndarray:
    """Samples of any shape and real type, on one scale that their range decides."""
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype == bool:
        return samples.astype(np.uint8) * 255
    if samples.dtype.kind in "ui" and samples.min() >= 0:
        return (samples >> _spare_bits(int(samples.max()))).astype(np.uint8)
    samples = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0, copy=False)
    low, high = float(samples.min()), float(samples.max())
    if low < (1 - _OVERSHOOT) * high:  # Signed or standardised: zero is not black.
        samples = (samples - low) * (255 / ((high - low) or 1))
    elif high <= _OVERSHOOT:
        samples *= 255
    else:
        samples *= 255 / ((256 << _spare_bits(int(high / _OVERSHOOT))) - 1)
    return np.rint(samples).clip(0, 255).astype(np.uint8)


def _spare_bits(brightest: int) -> int:
    """Bits past eight in the smallest even depth that holds a value.

    Headers cannot be trusted for this: cameras put 12 bits in files that say 16.
    """
    return max(0, (brightest.bit_length() + 1) // 2 * 2 - 8)


def upright(frames: np.ndarray, orientation: int) -> np.ndarray:
    """Turn (frames, h, w, channels) as an EXIF orientation of 1 to 8 tells a viewer to."""
    if orientation in (5, 6, 7, 8):
        frames = frames.swapaxes(1, 2)
    if orientation in (2, 3, 6, 7):
        frames = frames[:, :, ::-1]
    if orientation in (3, 4, 7, 8):
        frames = frames[:, ::-1]
    return frames
