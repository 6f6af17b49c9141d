"""Tortuosity and fractal dimension of centrelines."""

import math
from typing import NamedTuple

import numpy as np

from jaxvessel.errors import InputError
from jaxvessel.fundus.measure.graph import SMOOTHING, UNITS_PER_FIELD, Graph, unit_px
from jaxvessel_kernels.centrelines import resample, smooth
from jaxvessel_kernels.morphometry import bends, box_shares

SHORTEST = 32  # units of centreline from which tortuosity is taken
_DEAD_BAND = 0.1  # radians
_STRAIGHTER = 0.9  # arc over chord is capped at that which this share of the length stays under
_LONGEST_TRACE = 100  # fields
_LEVELS = 6  # boxes from 1/256 to 1/8 of the field
_CELLS_PER_FIELD = 256


class Tortuosity(NamedTuple):
    """Three measures of how much vessels bend. Straight ones have 1, 0 and 0."""

    arc_chord: float
    squared_curvature: float  # 1 / px^2
    grisan: float  # 1 / px


def _pool(points: np.ndarray, runs: np.ndarray) -> Tortuosity | None:
    measured = bends(points, runs, _DEAD_BAND)
    # A closed loop has no chord.
    length, chord, curvature, grisan = measured[measured[:, 1] > 0.05 * measured[:, 0]].T
    if not len(length):
        return None
    total, ratios = length.sum(), length / chord
    # One hairpin that is really two vessels would otherwise outweigh all the true bends.
    order = np.argsort(ratios)
    shares = (np.cumsum(length[order]) - length[order] / 2) / total
    chord = np.maximum(chord, length / np.interp(_STRAIGHTER, shares, ratios[order]))
    return Tortuosity(
        float(total / chord.sum()),
        float(curvature @ length / total),
        float(grisan @ length / total),
    )


def graph_tortuosity(graph: Graph, where: np.ndarray) -> Tortuosity | None:
    """Pool the tortuosity of the long stretches of segments at whose points `where` (n,) holds."""
    runs = graph.runs(where)
    return _pool(graph.points, runs[runs[:, 1] - runs[:, 0] > SHORTEST])


def tortuosity(points: np.ndarray, *, field_px: float = UNITS_PER_FIELD) -> Tortuosity:
    """Measure the tortuosity of one traced vessel, from (n, 2) points along it, in pixels.

    Sparse points are joined by a cubic spline. `field_px`, the diameter of the field of view,
    sets the smoothing.

    Example:
        >>> angles = np.linspace(0, np.pi, 50)
        >>> half_circle = 100 * np.column_stack([np.sin(angles), np.cos(angles)])
        >>> round(tortuosity(half_circle).arc_chord, 2)  # half of pi
        1.57
    """
    from scipy.interpolate import CubicSpline

    points = np.asarray(points, float)
    if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
        raise InputError(f"points: expected finite numbers of shape (n, 2), not {points.shape}")
    unit = unit_px(field_px)
    steps = np.hypot(*np.diff(points, axis=0).T)
    if not 4 * unit <= steps.sum() <= _LONGEST_TRACE * field_px:
        raise InputError(f"points: a trace of {steps.sum():g} px in a field of {field_px:g} px")
    along, distinct = np.unique(np.append(0, steps.cumsum()), return_index=True)
    dense = np.linspace(0, along[-1], int(2 * along[-1] / unit))
    line = resample(np.ascontiguousarray(CubicSpline(along, points[distinct])(dense)), unit)
    result = _pool(smooth(line, SMOOTHING), np.array([[0, len(line)]]))
    if result is None:
        raise InputError("points: the trace is a closed loop, which has no chord")
    return result


def cell_centres(shape: tuple[int, ...], field_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the centres of the smallest boxes over an image."""
    side = field_px / _CELLS_PER_FIELD
    rows, cols = ((np.arange(math.ceil(length / side)) + 0.5) * side - 0.5 for length in shape)
    return rows, cols


def fractal_dimension(points: np.ndarray, region: np.ndarray, field_px: float) -> float:
    """Return the box-counting dimension of (n, 2) points in a bool region over `cell_centres`.

    Boxes that hold a point are counted as a share of those that touch the region. Plain counts
    would give straight vessels across a narrow zone a dimension below 1.
    """
    shares = box_shares(points, field_px / _CELLS_PER_FIELD, region, _LEVELS)
    levels = np.arange(_LEVELS) - (_LEVELS - 1) / 2
    return float(2 - levels @ np.log2(shares) / (levels @ levels))
