"""A photograph cut to its field of view at a working size, and the way back."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from jaxvessel import io
from jaxvessel.errors import InputError
from jaxvessel.fundus.field import (
    blank_error,
    blank_shade,
    field_diameter_px,
    find_outline,
    trace_field,
    whole_outline,
)
from jaxvessel_kernels.enlarge import enlarge, enlarge_to_runs, label_runs
from jaxvessel_kernels.runs import draw

LARGEST_PX = 1024  # a frame's longer side; larger fields are reduced to it
SMALLEST_PX = 32
HALVE_TO_PX = 1100  # a photograph is halved while its shorter side keeps this many pixels
_TINY = float(np.finfo(np.float32).tiny)

Picture = str | os.PathLike[str] | bytes | np.ndarray


@dataclass(frozen=True, eq=False)
class Frame:
    """The part of a photograph that holds retina.

    Attributes:
        name: Names the photograph in errors.
        pixels: uint8 RGB (h, w, 3), at the photograph's own scale or reduced to `LARGEST_PX`.
        inside: bool (h, w), the field of view.
        box: The (top, left, height, width) that it covers, in the photograph's pixels.
        shape: The photograph's (height, width).
        supplied: The field of view that the user gave, at the photograph's size.
        pixel_size_um: The photograph's pixel size, if its file states one.
        laterality: The eye, if the file states it.
        dropped: What the file holds besides, as in "4 of 5 frames".
    """

    name: str
    pixels: np.ndarray
    inside: np.ndarray
    box: tuple[int, int, int, int]
    shape: tuple[int, int]
    supplied: np.ndarray | None = None
    pixel_size_um: float | None = None
    laterality: str | None = None
    dropped: str | None = None

    @cached_property
    def field_px(self) -> int:
        """The longer side of the box around the field of view, in the frame's pixels."""
        return field_diameter_px(self.inside)

    @property
    def scale(self) -> float:
        """Pixels of the photograph for each pixel of the frame."""
        return max(self.box[2:]) / max(self.inside.shape)

    def at_size(self, diameter_px: tuple[int, int]) -> "Frame":
        """Return the frame, resized so that its longer side lies in this range."""
        longer = max(self.inside.shape)
        wanted = min(max(longer, diameter_px[0]), diameter_px[1])
        if wanted == longer:
            return self
        shape = _scaled(self.inside.shape, wanted / longer)
        inside = resize(self.inside.view(np.uint8) * np.uint8(255), shape) > 127
        return replace(self, pixels=resize(self.pixels, shape), inside=inside)

    def take(self, values: np.ndarray) -> np.ndarray:
        """Average a (height, width) map of the photograph onto the frame, as float32 (h, w)."""
        top, left, height, width = self.box
        part = values[top : top + height, left : left + width].astype(np.float32)
        part = np.pad(part, [(0, height - part.shape[0]), (0, width - part.shape[1])], "edge")
        method = cv2.INTER_AREA if self.scale >= 1 else cv2.INTER_LINEAR
        return cv2.resize(part, self.inside.shape[::-1], interpolation=method)

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Enlarge a (h, w) map of the frame to float32 (height, width), zero outside the field."""
        out = np.zeros(self.shape, np.float32)
        enlarge(np.ascontiguousarray(values, np.float32), self.box, out)
        return out if self.supplied is None else out * self.supplied

    def restore_mask(self, values: np.ndarray, level: float = 0.5) -> np.ndarray:
        """Return `restore(values) >= level` for a level above zero, many times as fast."""
        return draw(self.restore_runs(values, level), self.shape).view(bool)

    def restore_runs(
        self, values: np.ndarray, level: float = 0.5, labels: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `restore_mask` as int32 (n, 4) runs, which is all that a PNG needs.

        With uint8 (h, w) `labels`, each pixel of the mask has the value of the nearest of them.
        """
        values = np.ascontiguousarray(values, np.float32)
        runs = enlarge_to_runs(values, self.box, self.shape, np.float32(max(level, _TINY)))
        if labels is not None:
            runs = label_runs(runs, labels, self.box)
        if self.supplied is not None:
            runs = label_runs(runs, self.supplied.view(np.uint8), (0, 0, *self.shape))
        return runs

    def restore_field(self, level: float = 0.0) -> np.ndarray:
        """Return the field of view as bool (height, width), at the photograph's size.

        At level 0 it holds every pixel that `restore` can fill, and at 0.5 it has its true area.
        """
        return self.restore_mask(self.inside, level) if self.supplied is None else self.supplied


def read_frame(
    picture: Picture,
    fov: Picture | None = None,
    *,
    name: str | None = None,
    allow_blank: bool = False,
) -> Frame:
    """Read a photograph and cut it to its field of view, or raise an `InputError` that names it.

    Args:
        picture: A path, a file's bytes, or an RGB or grey array.
        fov: A mask of the field of view, at the photograph's size. By default the field is found.
        name: For errors. By default the path.
        allow_blank: Take all of a picture that is black or white all over, instead of refusing it.

    Example:
        >>> frame = read_frame("photos/left.jpg")
        >>> frame.shape, round(float(frame.inside.mean()), 1)  # a circle in a square
        ((600, 600), 0.8)
    """
    if name is None:
        name = os.fspath(picture) if isinstance(picture, str | os.PathLike) else "image"
    supplied = None if fov is None else _read_field(fov, name)
    image = _read(picture, name, HALVE_TO_PX)
    if min(image.shape) < SMALLEST_PX:
        size = "{1}x{0}".format(*image.shape)
        raise InputError(f"{name}: {size} pixels is too small; each side needs {SMALLEST_PX}")
    if supplied is not None and supplied.shape != image.shape:
        sizes = "{1}x{0}, but the photograph is {3}x{2}".format(*supplied.shape, *image.shape)
        raise InputError(f"{name}: the field-of-view mask is {sizes}")
    frame = _frame(image, supplied, name, allow_blank)
    if image.pixels.shape[:2] != image.shape and max(frame.inside.shape) < 0.9 * LARGEST_PX:
        # A small field on a large canvas needs all its pixels.
        frame = _frame(_read(picture, name, None), supplied, name, allow_blank)
    return frame


def resize(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize (h, w) or (h, w, channels). Halving first stops aliasing, and both steps are fast."""
    height, width = shape[:2]
    while array.shape[0] >= 2 * height and array.shape[1] >= 2 * width:
        half = ((array.shape[1] + 1) // 2, (array.shape[0] + 1) // 2)
        array = cv2.resize(array, half).reshape(*half[::-1], *array.shape[2:])
    if array.shape[:2] == (height, width):
        return array
    return cv2.resize(array, (width, height)).reshape(height, width, *array.shape[2:])


def _scaled(shape: tuple[int, ...], factor: float) -> tuple[int, int]:
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def _read(picture: Picture, name: str, min_side_px: int | None) -> io.Image:
    """Decode, and halve any format as the JPEG decoder would, so that all give the same frame."""
    if not isinstance(picture, str | os.PathLike | bytes):
        pixels = io.as_pixels(picture, name)
        image = io.Image(pixels, (pixels.shape[0], pixels.shape[1]))
    else:
        image = io.read_image(picture, name=name, min_side_px=min_side_px)
    pixels = image.pixels
    while min_side_px and (min(pixels.shape[:2]) + 1) // 2 >= min_side_px:
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        pixels = resize(pixels, ((height + 1) // 2, (width + 1) // 2))
    return image if pixels is image.pixels else replace(image, pixels=pixels)


def _read_field(fov: Picture, name: str) -> np.ndarray:
    label = f"{name}: its field-of-view mask"
    if isinstance(fov, np.ndarray):
        grey = fov if fov.ndim == 2 else io.as_pixels(fov, label).max(-1)
        mask = np.ascontiguousarray(grey > grey.max(initial=0) / 2)
    else:
        mask = io.read_mask(fov, name=label if isinstance(fov, bytes) else None)
    if not mask.any():
        raise InputError(f"{label} is empty")
    return mask


def _frame(image: io.Image, supplied: np.ndarray | None, name: str, allow_blank: bool) -> Frame:
    factor = round(image.shape[0] / image.pixels.shape[0])  # by which it has been halved
    if supplied is None:
        try:
            outline = find_outline(image.pixels)
        except InputError as error:
            if not (shade := blank_shade(image.pixels)):
                raise InputError(f"{name}: {error}") from None
            if not allow_blank:
                raise blank_error(name, shade) from None
            outline = whole_outline(image.pixels)
        left, top, right, bottom = outline.box()
    else:
        x, y, w, h = cv2.boundingRect(supplied.view(np.uint8))
        left, top = x // factor, y // factor
        right, bottom = math.ceil((x + w) / factor), math.ceil((y + h) / factor)
    pixels = image.pixels[top:bottom, left:right]
    pixels = resize(pixels, _scaled(pixels.shape, min(1, LARGEST_PX / max(pixels.shape))))
    if supplied is None:
        inside = trace_field(pixels, outline, (left, top, right, bottom))
        if inside.shape == (bottom - top, right - left):
            # Cut tightly, so that where the field lies on its canvas changes nothing.
            x, y, w, h = cv2.boundingRect(inside.view(np.uint8))
            pixels, inside = pixels[y : y + h, x : x + w], inside[y : y + h, x : x + w].copy()
            left, top, right, bottom = left + x, top + y, left + x + w, top + y + h
    else:
        inside = np.empty(pixels.shape[:2], bool)
    if pixels.shape[-1] == 1:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    box = (factor * top, factor * left, factor * (bottom - top), factor * (right - left))
    stated = image.pixel_size_um, image.laterality, image.dropped
    frame = Frame(name, pixels, inside, box, image.shape, supplied, *stated)
    return frame if supplied is None else replace(frame, inside=frame.take(supplied) > 0)
