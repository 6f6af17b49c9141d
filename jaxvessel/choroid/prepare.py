"""Cleans a B-scan and brings it to the kernels' grid."""

from typing import NamedTuple

import cv2
import numpy as np

from jaxvessel_kernels.choroid.grid import FINE


class WorkingScan(NamedTuple):
    """One B-scan on the fine grid, or a batch of them."""

    pixels: np.ndarray  # uint8 (rows, columns)
    floor: np.ndarray  # int32 (columns,): the row at which padding begins
    levels: np.ndarray  # float32 (2,): the grey of the vitreous and of the brightest layer


def working_shape(shape: tuple[int, int], axial_um: float, lateral_um: float) -> tuple[int, int]:
    """Return the shape after resampling. Similar scans share a width, and so compiled code."""
    columns = shape[1] * lateral_um / FINE.column_um
    return max(round(shape[0] * axial_um / FINE.row_um), 1), max(round(columns / 64), 1) * 64


def prepare(scan: np.ndarray, rows: int, columns: int) -> WorkingScan:
    """Resample a uint8 B-scan to `rows` x `columns`, then pad its height to a multiple of 256."""
    scan = _without_white_padding(_without_marks(scan))
    for width, height in ((columns, len(scan)), (columns, rows)):
        shrinks = width * height < 0.7 * scan.size
        method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        scan = cv2.resize(scan, (width, height), interpolation=method)

    # Padding is the run of black at a column's foot. Its ragged rim is left out too.
    lit = scan[::-1] > 1
    floor = np.where(lit.any(0), rows - lit.argmax(0), 0).astype(np.float32)
    floor = cv2.erode(floor[None], np.ones((1, 3), np.uint8))[0].astype(np.int32) - 2

    sample = cv2.blur(scan, (3, 3))[::3, ::3]
    counts = np.bincount(
        sample[np.arange(0, rows, 3)[:, None] < floor[::3]], minlength=256
    ).cumsum()
    dark, bright = np.searchsorted(counts, np.array([0.1, 0.995]) * counts[-1])
    padded = cv2.copyMakeBorder(scan, 0, -rows % 256, 0, 0, cv2.BORDER_CONSTANT, value=0)
    return WorkingScan(padded, floor, np.array([dark, max(bright, dark + 8)], np.float32))


def _without_marks(scan: np.ndarray) -> np.ndarray:
    """Paint out thin white strokes: text, calipers and scale bars."""
    around = cv2.medianBlur(scan, 5)
    marks = (scan >= 200) & (cv2.subtract(scan, around) >= 128)
    if not marks.any():
        return scan
    return np.where(cv2.dilate(marks.view(np.uint8), np.ones((3, 3), np.uint8)), around, scan)


def _without_white_padding(scan: np.ndarray) -> np.ndarray:
    """Blacken white wedges that reach the top or the bottom."""
    if max(scan[0].max(), scan[-1].max()) < 240:
        return scan
    white = scan >= 240
    padding = np.minimum.accumulate(white) | np.minimum.accumulate(white[::-1])[::-1]
    return np.where(cv2.dilate(padding.view(np.uint8), np.ones((5, 5), np.uint8)), 0, scan)
