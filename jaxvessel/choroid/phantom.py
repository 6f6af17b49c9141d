"""Speckled synthetic OCT scans whose boundaries are known, for tests and for trying things out."""

from typing import NamedTuple

import cv2
import numpy as np

# The retina, upwards from Bruch's membrane: where each layer ends (µm), and its brightness.
_RETINA = [(28, 0.9), (40, 0.55), (56, 0.8), (130, 0.2), (160, 0.42), (190, 0.26), (270, 0.45)]
_NERVE_FIBRE = (300, 0.8)
_VITREOUS = 0.05
_PIT_DEPTH_UM, _PIT_WIDTH_UM = 110, 450
_VESSELS_PER_MM2 = 350


class Phantom(NamedTuple):
    """`pixels` is uint8 (scans, rows, columns); the true boundaries are rows, (scans, columns).

    Example:
        >>> phantom = make_phantom(300)
        >>> round((phantom.outer - phantom.inner).max() * phantom.spacing_um[0])
        300
    """

    pixels: np.ndarray
    inner: np.ndarray
    outer: np.ndarray
    spacing_um: tuple[float, float, float]

    @property
    def volume_mm3(self) -> float:
        return float((self.outer - self.inner).sum() * np.prod(self.spacing_um) / 1e9)


def make_phantom(
    thickness_um: float = 300,
    *,
    shape: tuple[int, int, int] = (1, 496, 768),
    spacing_um: tuple[float, float, float] = (3.87, 11.5, 60.0),
    stroma: float = 0.5,
    lumen: float = 0.22,
    sclera: float = 0.48,
    speckle: float = 0.2,
    seed: int = 0,
) -> Phantom:
    """Make a curved macula whose choroid is `thickness_um` under the fovea, and less around it.

    `stroma`, `lumen` and `sclera` are brightnesses from 0 to 1, before they fade with depth.
    Vessels lie at random, grow with depth and are cut off by the sclera, so that between them
    nothing marks the outer boundary. `speckle` is the noise's SD over the brightness.

    >>> make_phantom(250, shape=(2, 496, 384)).pixels.shape
    (2, 496, 384)
    """
    rng = np.random.default_rng(seed)
    scans, rows, columns = shape
    dz, dx, dy = spacing_um
    z = np.arange(rows, dtype=np.float32)[:, None] * dz
    x = (np.arange(columns, dtype=np.float32) - (columns - 1) / 2) * dx
    pixels = np.empty(shape, np.uint8)
    inner, outer = np.empty((scans, columns)), np.empty((scans, columns))
    for i in range(scans):
        y = (i - (scans - 1) / 2) * dy
        radius2 = x**2 + y**2
        bruch = 0.42 * rows * dz - radius2 / 130e3 + 0.02 * x + rng.normal(0, 6)  # eyes move
        thickness = thickness_um * (0.7 + 0.3 * np.exp(-radius2 / 2 / 2000**2))
        depth = z - bruch

        scan = np.where(_lumens(bruch, thickness, rows, dz, dx, rng), lumen, stroma)
        scan += (sclera - scan) * np.clip((depth - thickness) / dz + 0.5, 0, 1)
        scan *= np.exp(-np.maximum(depth, 0) / 900)
        pit = _PIT_DEPTH_UM * np.exp(-radius2 / 2 / _PIT_WIDTH_UM**2)
        start = 0.0
        for end, brightness in [*_RETINA, _NERVE_FIBRE, (0, _VITREOUS)]:
            height = start - pit * max(start - 130, 0) / 170
            scan += (brightness - scan) * np.clip((-depth - height) / dz + 0.5, 0, 1)
            start = end
        scan *= rng.gamma(speckle**-2, speckle**2, scan.shape)
        scan += rng.normal(0.03, 0.015, scan.shape)
        pixels[i] = np.clip(scan * 220, 0, 255).round()
        inner[i], outer[i] = bruch / dz, (bruch + thickness) / dz
    return Phantom(pixels, inner, outer, spacing_um)


def _lumens(
    bruch: np.ndarray,
    thickness: np.ndarray,
    rows: int,
    dz: float,
    dx: float,
    rng: np.random.Generator,
) -> np.ndarray:
    lumens = np.zeros((rows, len(bruch)), np.uint8)
    area_mm2 = thickness.sum() * dx / 1e6
    for column in rng.integers(len(bruch), size=int(_VESSELS_PER_MM2 * area_mm2)):
        depth = rng.uniform(0.1, 1) * thickness[column]
        radius = (10 + 0.14 * depth) * rng.uniform(0.6, 1.4)
        if rng.random() < (25 / radius) ** 2:  # large vessels are fewer
            centre = int(column), round((bruch[column] + depth) / dz)
            axes = round(radius * rng.uniform(1, 2.5) / dx), round(radius / dz)
            cv2.ellipse(lumens, centre, axes, 0, 0, 360, 1, -1)
    return lumens.astype(bool)
