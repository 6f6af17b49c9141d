"""Finds the field of view: the lit part of a photograph, whatever its shape and surround."""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from jaxvessel.errors import InputError
from jaxvessel_kernels import surround

_THUMBNAIL_PX = 144
_SMALLEST_SHARE = 0.02  # of the picture
# A picture is black or white if this share of it is. A page of print has more ink than that allows.
_BLACK_LEVEL, _BLACK_SHARE = 20, 1 - _SMALLEST_SHARE
_WHITE_LEVEL, _WHITE_SHARE = 220, 0.998
_SLACK = 2  # how far off an outline may be, in the thumbnail's pixels

Box = tuple[int, int, int, int]  # left, top, right and bottom


class Outline(NamedTuple):
    """A rough field of view, as found in a thumbnail.

    Attributes:
        hull: int32 (n, 2) corners of a convex polygon, as (x, y) in the thumbnail.
        thumbnail_size: Its (width, height).
        size: The picture's (width, height).
        dark_level: Pixels no brighter than this are surround. Negative if there is none.
        on_white: Whether white pixels are surround too.
    """

    hull: np.ndarray
    thumbnail_size: tuple[int, int]
    size: tuple[int, int]
    dark_level: float
    on_white: bool

    def box(self) -> Box:
        """Return the part of the picture that is sure to hold the field."""
        x, y, w, h = cv2.boundingRect(self.hull)
        left, right = _span(x, w, self.thumbnail_size[0], self.size[0])
        top, bottom = _span(y, h, self.thumbnail_size[1], self.size[1])
        return left, top, right, bottom


def find_outline(pixels: np.ndarray) -> Outline:
    """Outline the field in uint8 (height, width, 1 or 3), or raise if nothing is lit."""
    brightest, dimmest, on_white = surround.extremes(_thumbnail(pixels))
    if on_white:
        brightest[cv2.dilate(dimmest, None) >= surround.WHITE] = 0  # type: ignore[call-overload]
    brightest = cv2.medianBlur(brightest, 3)

    # A photograph pasted on a canvas has two surrounds. Look again inside the first box found.
    height, width = brightest.shape
    box, dark_level, hull = (0, 0, width, height), -1.0, None
    for _ in range(3):
        level = surround.surround_level(brightest, dimmest, box)
        if level < dark_level + 3:
            break
        dark_level = level
        hull = _largest_hull(cv2.threshold(brightest, level, 1, cv2.THRESH_BINARY)[1])
        box = cv2.boundingRect(hull)  # type: ignore[assignment]
    if hull is None:
        if brightest.min() == brightest.max():
            raise InputError("no retina found: the picture is blank")
        hull = _rectangle(width, height)
    return Outline(hull, (width, height), (pixels.shape[1], pixels.shape[0]), dark_level, on_white)


def whole_outline(pixels: np.ndarray) -> Outline:
    """Return the outline of all of uint8 (height, width, channels), as if it had no surround."""
    size = _thumbnail(pixels).shape[1::-1]
    return Outline(_rectangle(*size), size, (pixels.shape[1], pixels.shape[0]), -1.0, False)


def blank_shade(pixels: np.ndarray, inside: np.ndarray | None = None) -> str | None:
    """Return "black" or "white" if uint8 (h, w, channels) is that all over, and else None.

    A blink or a failed flash leaves such a picture. With a bool (h, w) field, only that counts.
    """
    step = max(1, min(pixels.shape[:2]) // 256)
    sample = pixels[::step, ::step]
    if inside is not None:  # without its rim, which fades into the surround
        sample = sample[cv2.erode(inside[::step, ::step].astype(np.uint8), _square(9)) > 0]
    if sample.size and np.mean(sample.max(-1) <= _BLACK_LEVEL) >= _BLACK_SHARE:
        return "black"
    if sample.size and np.mean(sample.min(-1) >= _WHITE_LEVEL) >= _WHITE_SHARE:
        return "white"
    return None


def blank_error(name: str, shade: str) -> InputError:
    """Return the error for a picture that has a `blank_shade`."""
    return InputError(f"{name}: no retina found: the picture is {shade}")


def trace_field(pixels: np.ndarray, outline: Outline, box: Box) -> np.ndarray:
    """Return the field as bool (h, w): the outline, with its rim decided pixel by pixel.

    `pixels` is uint8 (h, w, 1 or 3), and shows a box of the outlined picture at any scale.
    """
    height, width = pixels.shape[:2]
    sizes = (*outline.thumbnail_size, *outline.size, width, height)
    corners = outline.hull.copy()
    slack_px = surround.place_outline(corners, _SLACK, sizes, box)
    words = np.zeros(height * width // 8 + 1, np.uint64)
    field = np.ndarray((height, width), np.uint8, words)
    cv2.fillConvexPoly(field, corners, (1,))
    cv2.polylines(field, [corners], True, (surround.RIM,), max(1, round(2 * slack_px)))
    surround.decide_rim(words, pixels, int(outline.dark_level), outline.on_white)
    return cv2.medianBlur(field, 3).view(bool)


def field_diameter_px(inside: np.ndarray) -> int:
    """Return the longer side of the box around a bool (h, w) field."""
    return max(cv2.boundingRect(inside.view(np.uint8))[2:])


def is_disc(inside: np.ndarray) -> bool:
    """Say whether a bool (h, w) field is a camera's round one, perhaps cut by the edges."""
    points = cv2.findNonZero(inside.view(np.uint8))
    if points is None:
        return False
    (x, y), radius = cv2.minEnclosingCircle(cv2.convexHull(points))
    left, top, width, height = cv2.boundingRect(points)
    rows, columns = np.ogrid[top : top + height, left : left + width]
    circle = np.count_nonzero(np.hypot(rows - y, columns - x) <= radius)
    return bool(0.93 * circle < len(points) and circle < 0.95 * width * height)


def _rectangle(width: int, height: int) -> np.ndarray:
    return np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]], np.int32)


def _span(first: int, length: int, small: int, side: int) -> tuple[int, int]:
    """Return the start and stop in the picture of a span in its thumbnail, with some slack."""
    low, high = (
        (first + 0.5) / small - _SLACK / small,
        (first + length - 0.5) / small + _SLACK / small,
    )
    return int(max(low * side, 0)), min(math.ceil(high * side), side)


@cache
def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    # Four samples a side tame noise at a cost that does not grow with the photograph.
    height, width = pixels.shape[:2]
    scale = min(1, _THUMBNAIL_PX / max(height, width))
    height, width = max(4, round(height * scale)), max(4, round(width * scale))
    doubled = cv2.resize(pixels, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
    halved = cv2.resize(doubled, (width, height), interpolation=cv2.INTER_AREA)
    return halved.reshape(height, width, -1)


def _largest_hull(lit: np.ndarray) -> np.ndarray:
    """Return the convex hull of the largest solid region: over shadows, and without lettering."""
    side = 2 * round(0.04 * cv2.countNonZero(lit) ** 0.5) + 1
    solid = cv2.morphologyEx(lit, cv2.MORPH_OPEN, _square(side))
    contours, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    if (largest := max(areas, default=0)) < _SMALLEST_SHARE * lit.size:
        raise InputError("no retina found: almost all of the picture is dark or blank")
    return cv2.convexHull(contours[areas.index(largest)]).reshape(-1, 2)
