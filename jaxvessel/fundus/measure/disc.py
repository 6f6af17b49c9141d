"""The optic disc as one plausible region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

# The disc's diameter as a share of the field's: about 0.13 at 45 degrees and 0.2 at 30.
_DIAMETERS = (0.04, 0.5)
_ROUNDNESS = 0.35  # least share of its enclosing circle that a disc fills; a half disc has 0.5
_RIVAL = 0.6  # a second region with this share of the best one's evidence makes both doubtful


@dataclass(frozen=True)
class Disc:
    """A convex region such as the optic disc or its cup, with its centroid, in pixels."""

    row: float
    col: float
    radius: float  # of the circle with the same area
    outline: np.ndarray  # int32 (n, 1, 2) as (x, y): a convex polygon

    def distances(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the distances of points from the centre."""
        return np.sqrt((rows - self.row) ** 2 + (cols - self.col) ** 2)

    def mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the region as a bool array of this shape."""
        return cv2.fillConvexPoly(np.zeros(shape, np.uint8), self.outline, (1,)).view(bool)

    def moved(self, rows: int, cols: int) -> "Disc":
        """Return the same region, so many pixels further down and to the right."""
        outline = self.outline + np.array([cols, rows], np.int32)
        return Disc(self.row + rows, self.col + cols, self.radius, outline)

    @property
    def height(self) -> int:
        """The number of rows that it covers."""
        return cv2.boundingRect(self.outline)[3]


def find_disc(soft: np.ndarray, field_px: float) -> Disc | str:
    """Return the disc in a uint8 (h, w) map that is above 127 on it, or why there is none.

    It is the convex hull of the best region, because vessels cut notches into a disc's mask.
    """
    candidates = disc_candidates(soft, field_px)
    if not candidates:
        return "not found"
    if len(candidates) > 1 and candidates[1][0] > _RIVAL * candidates[0][0]:
        return "not found, as two regions look like it"
    return candidates[0][1]


def disc_candidates(soft: np.ndarray, field_px: float) -> list[tuple[float, Disc]]:
    """Return each region of a disc's size and shape, after its evidence, the likeliest first."""
    candidates = []
    for contour in _contours(soft > 127):
        left, top, width, height = cv2.boundingRect(contour)
        if not _DIAMETERS[0] <= max(width, height) / field_px <= _DIAMETERS[1]:
            continue
        disc, region = _hull(contour)
        if disc.radius**2 >= _ROUNDNESS * cv2.minEnclosingCircle(disc.outline)[1] ** 2:
            evidence = (soft[top : top + height, left : left + width] / 255 - 0.5)[region > 0]
            candidates.append((float(evidence.clip(0).sum()), disc))
    return sorted(candidates, key=lambda candidate: -candidate[0])


def largest_region(mask: np.ndarray) -> Disc | None:
    """Return the convex hull of the largest region of a bool (h, w) mask, such as a cup."""
    contours = _contours(mask)
    return _hull(max(contours, key=cv2.contourArea))[0] if contours else None


def _contours(mask: np.ndarray) -> Sequence[np.ndarray]:
    return cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def _hull(contour: np.ndarray) -> tuple[Disc, np.ndarray]:
    """Return a contour's convex hull, and that as a uint8 mask of the box around it."""
    left, top, width, height = cv2.boundingRect(contour)
    hull, region = cv2.convexHull(contour), np.zeros((height, width), np.uint8)
    cv2.fillConvexPoly(region, hull - np.array([left, top], np.int32), (1,))
    moments = cv2.moments(region, binaryImage=True)
    row, col = top + moments["m01"] / moments["m00"], left + moments["m10"] / moments["m00"]
    return Disc(row, col, math.sqrt(moments["m00"] / math.pi), hull), region
