"""Finds the field of view: the lit part of a photograph, whatever its shape and surround."""

from dataclasses import dataclass

import cv2
import numpy as np

from jaxvessel.errors import InputError

_THUMBNAIL_PX = 144
_WHITE = 235  # a surround at least this bright in every channel is paper, not retina
_SMALLEST_SHARE = 0.02  # of the picture


@dataclass(frozen=True)
class Outline:
    """A rough field of view.

    Attributes:
        hull: float (n, 2) corners of a convex polygon, as (x, y) shares of the picture's size.
        slack: How far off it may be, as (x, y) shares.
        dark_level: Pixels no brighter than this are surround. Negative if there is none.
        on_white: Whether white pixels are surround too.
    """

    hull: np.ndarray
    slack: np.ndarray
    dark_level: float
    on_white: bool


def find_outline(pixels: np.ndarray) -> Outline:
    """Outline the field in uint8 (height, width, channels), or raise if nothing is lit."""
    thumbnail = _thumbnail(pixels)
    planes = cv2.split(thumbnail)
    brightest, dimmest = np.maximum.reduce(planes), np.minimum.reduce(planes)
    on_white = sum(level >= _WHITE for level in _corner_levels(dimmest)) >= 3
    if on_white:
        brightest[cv2.dilate(dimmest, None) >= _WHITE] = 0  # type: ignore[call-overload]
    brightest = cv2.medianBlur(brightest, 3)

    # A photograph pasted on a canvas has two surrounds. Look again inside the first box found.
    height, width = brightest.shape
    box, dark_level = (0, 0, width, height), -1.0
    hull = np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]], np.int32)
    for _ in range(3):
        x, y, w, h = box
        level = _surround_level(brightest[y : y + h, x : x + w], dimmest[y : y + h, x : x + w])
        if level < dark_level + 3:
            break
        dark_level, hull = level, _largest_hull(brightest > level)
        box = cv2.boundingRect(hull)  # type: ignore[assignment]
    if brightest.min() == brightest.max():
        raise InputError("no retina found: the picture is blank")
    size = np.array([width, height])
    return Outline((hull + 0.5) / size, 2 / size, dark_level, on_white)


def trace_field(pixels: np.ndarray, outline: Outline) -> np.ndarray:
    """The field as bool (height, width): the outline, with its rim decided pixel by pixel."""
    height, width, channels = pixels.shape
    size = np.array([width, height])
    corners = [np.round(outline.hull * size - 0.5).astype(np.int32)]
    rim_px = max(1, round(2 * (outline.slack * size).max()))
    # 255 well inside, 1 on the rim, 0 outside.
    zones = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), corners[0], 255)
    cv2.polylines(zones, corners, True, 1, rim_px)
    surround: np.ndarray = cv2.inRange(
        pixels, (0,) * channels, (int(outline.dark_level),) * channels
    )
    if outline.on_white:
        surround |= cv2.inRange(pixels, (_WHITE,) * channels, (255,) * channels)
    return cv2.medianBlur(cv2.subtract(zones, surround & 1), 3) > 0


def field_diameter_px(inside: np.ndarray) -> int:
    """The longer side of the box around a bool (h, w) field."""
    return max(cv2.boundingRect(inside.view(np.uint8))[2:])


def is_disc(inside: np.ndarray) -> bool:
    """Whether a field is a camera's round one, perhaps cut by the picture's edges."""
    points = cv2.findNonZero(inside.view(np.uint8))
    if points is None:
        return False
    (x, y), radius = cv2.minEnclosingCircle(cv2.convexHull(points))
    left, top, width, height = cv2.boundingRect(points)
    rows, columns = np.ogrid[top : top + height, left : left + width]
    circle = np.count_nonzero(np.hypot(rows - y, columns - x) <= radius)
    return bool(0.93 * circle < len(points) and circle < 0.95 * width * height)


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    # Four samples a side tame noise at a cost that does not grow with the photograph.
    scale = min(1, _THUMBNAIL_PX / max(pixels.shape[:2]))
    height, width = (max(4, round(side * scale)) for side in pixels.shape[:2])
    doubled = cv2.resize(pixels, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(doubled, (width, height), interpolation=cv2.INTER_AREA)


def _corner_levels(plane: np.ndarray) -> list[int]:
    """The lower quartile in each corner, which burnt-in text hardly moves."""
    n = max(1, min(plane.shape) // 16)
    corners = np.stack([plane[:n, :n], plane[:n, -n:], plane[-n:, :n], plane[-n:, -n:]])
    return np.sort(corners.reshape(4, -1))[:, n * n // 4].tolist()


def _surround_level(brightest: np.ndarray, dimmest: np.ndarray) -> float:
    """The level that separates field from surround, or -1 if every corner is retina."""
    counts = np.bincount(brightest.ravel(), minlength=256).cumsum()
    darkest = min(_corner_levels(brightest))
    lit = counts[min(255, darkest + 2 + darkest // 2)]
    typical = int(np.searchsorted(counts, (lit + counts[-1]) / 2))
    surrounds = [
        level
        for level, low in zip(_corner_levels(brightest), _corner_levels(dimmest), strict=True)
        # A dim corner of retina is still coloured; a surround is nearly black, or dark grey.
        if level < (0.6 if level <= 16 else 0.35 if level - low <= 20 else 0.15) * typical
    ]
    if not surrounds:
        return -1
    level = max(surrounds)
    span = typical - level
    return level + max(2, 0.06 * span, min(0.9 * level, 0.25 * span))


def _largest_hull(lit: np.ndarray) -> np.ndarray:
    """The convex hull of the largest solid region. It spans shadows and leaves out lettering."""
    side = 2 * round(0.04 * np.count_nonzero(lit) ** 0.5) + 1
    solid = cv2.morphologyEx(lit.view(np.uint8), cv2.MORPH_OPEN, np.ones((side, side), np.uint8))
    contours, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    if max(areas, default=0) < _SMALLEST_SHARE * lit.size:
        raise InputError("no retina found: almost all of the picture is dark or blank")
    return cv2.convexHull(contours[int(np.argmax(areas))])[:, 0]
