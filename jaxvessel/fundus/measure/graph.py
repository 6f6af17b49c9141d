"""The vessel graph: ordered, smooth centrelines with widths, and the junctions between them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from jaxvessel_kernels import centrelines, skeleton

# Lengths below are in units of 1/1024 of the field's diameter, about 13 µm at 45 degrees,
# so that the same eye gives the same graph from any camera resolution.
UNITS_PER_FIELD = 1024
SMOOTHING = 4.0
_REACH = 64.0  # the farthest edge that is looked for
_SPUR = 5.0  # a twig must stand this far out of its parent
_PINHOLE = 5.0  # holes up to this side are filled
_SPECK = 10.0  # shorter lone pieces are not vessels
_KINK = 10  # no vessel turns a right angle in less
# Where a vessel meets one of the other class, a gentler turn is a fork whose trunk is hidden.
_HIDDEN_FORK, _HIDDEN_FORK_COSINE = 24, 0.65
LEVEL = 127.5  # where the edge lies in a soft map


def unit_px(field_px: float) -> float:
    """Return the graph's unit of length: 1/1024 of the field, but at least half a pixel."""
    return max(field_px / UNITS_PER_FIELD, 0.5)


def soften(probability: np.ndarray, threshold: float) -> np.ndarray:
    """Return float32 (h, w) as uint8 with the threshold at `LEVEL`. Edges stay where they are."""
    gain = LEVEL / min(threshold, 1 - threshold)
    return cv2.addWeighted(
        probability, gain, probability, 0, LEVEL - gain * threshold, dtype=cv2.CV_8U
    )


def look_up(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the pixels of an (h, w, ...) image that are nearest to (..., 2) points."""
    flat = centrelines.nearest_pixels(points.reshape(-1, 2), *image.shape[:2])
    return image.reshape(-1, *image.shape[2:]).take(flat.reshape(points.shape[:-1]), axis=0)


@dataclass(frozen=True)
class Graph:
    """Segments run from one junction or free end to the next. Lengths are in the map's pixels."""

    points: np.ndarray  # (n, 2) as (row, col), about one unit apart, segment after segment
    widths: np.ndarray  # (n,), NaN in junctions and wherever an edge was not found
    steps: np.ndarray  # (n,): the length of centreline that each point stands for
    normals: np.ndarray  # (n, 2): unit vectors at right angles to the line, all to one side
    starts: np.ndarray  # (segments + 1,) offsets into the points
    ends: np.ndarray  # (segments, 2): the junction at each end, or -1 at a free end
    margins: np.ndarray  # (segments, 2): how far each end's junction or tip bends the line
    junctions: np.ndarray  # (junctions, 2) as (row, col)
    kinks: np.ndarray  # (n,) bool: the points at a corner that is a fork without its trunk
    unit: float

    @cached_property
    def segment(self) -> np.ndarray:
        """(n,): the segment that each point belongs to."""
        return np.repeat(np.arange(len(self.ends)), np.diff(self.starts))

    @cached_property
    def has_width(self) -> np.ndarray:
        """(n,) bool: the points at which a width was measured."""
        return np.isfinite(self.widths)

    @cached_property
    def widths_or_zero(self) -> np.ndarray:
        """(n,): the widths, with 0 where there is none."""
        return np.fmax(self.widths, 0)

    @cached_property
    def clear(self) -> np.ndarray:
        """(n,) bool: the points that lie outside every junction."""
        skip = np.rint(self.margins * (self.ends >= 0) / self.unit).astype(np.intp)
        counts = np.diff(self.starts)
        head = np.minimum(skip[:, 0], counts)
        body = np.maximum(counts - head - skip[:, 1], 0)
        parts = np.column_stack([head, body, counts - head - body])
        return np.tile([False, True, False], len(counts)).repeat(parts.ravel())

    @cached_property
    def inner(self) -> np.ndarray:
        """(segments,) bool: short links that lie wholly inside one junction, as in a crossing."""
        return (self.ends[:, 0] == self.ends[:, 1]) & (self.ends[:, 0] >= 0)

    @cached_property
    def degrees(self) -> np.ndarray:
        """(junctions,): how many segments leave each junction."""
        ends = self.ends[~self.inner]
        return np.bincount(ends[ends >= 0], minlength=len(self.junctions))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Add up (n,) values over each segment."""
        return np.add.reduceat(values, self.starts[:-1], dtype=float)

    def mean_widths(self) -> np.ndarray:
        """Return each segment's mean width, (segments,), or NaN if it has none."""
        counts = self.sums(self.has_width)
        return self.sums(self.widths_or_zero) / np.where(counts, counts, np.nan)

    def runs(self, where: np.ndarray) -> np.ndarray:
        """Return the start and stop, (runs, 2), of each part of a segment where (n,) is true."""
        return centrelines.stretches(where, self.starts)


def over_runs(operation: np.ufunc, values: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Reduce (n,) values over each of (runs, 2) starts and stops, such as those of `Graph.runs`."""
    return operation.reduceat(np.append(values, 0), runs.ravel())[::2]


class _Chains(NamedTuple):
    """What `skeleton.trace` returns."""

    points: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    nodes: np.ndarray
    node_points: np.ndarray

    def degrees(self) -> np.ndarray:
        return np.bincount(self.nodes.ravel())


def _erase_spurs(bits: np.ndarray, soft: np.ndarray, unit: float) -> None:
    """Remove the twigs that thinning grows from a rough edge, and lone specks."""
    chains = _Chains(*skeleton.trace(bits))
    head_free, tail_free = (chains.degrees()[chains.nodes] == 1).T
    spur = head_free & tail_free & (chains.lengths < _SPECK * unit)
    twigs = np.flatnonzero((head_free != tail_free) & (chains.lengths < (_REACH + _SPUR) * unit))
    roots = chains.node_points[chains.nodes[twigs, head_free[twigs].astype(np.intp)]]
    parent_radii = centrelines.clearances(soft, LEVEL, roots, _REACH * unit)
    spur[twigs] = chains.lengths[twigs] < parent_radii + _SPUR * unit
    spans = np.column_stack([chains.starts[:-1] + ~head_free, chains.starts[1:] - ~tail_free])
    skeleton.erase(bits, chains.points, spans[spur])


def build_graph(soft: np.ndarray, unit: float) -> Graph:
    """Trace the vessels of a uint8 (h, w) map, in which they lie above `LEVEL`, as a graph."""
    bits = skeleton.pack(soft > int(LEVEL))
    # A pinhole would put a loop and two junctions into the skeleton.
    skeleton.fill_holes(bits, soft.shape[1], (_PINHOLE * unit + 1) ** 2)
    skeleton.thin(bits)
    _erase_spurs(bits, soft, unit)
    chains = _Chains(*skeleton.trace(bits))

    # Thinning splits a crossing into two forks. Forks whose vessels overlap are one junction.
    forks = chains.degrees() >= 3
    radii = centrelines.clearances(soft, LEVEL, chains.node_points, _REACH * unit)[chains.nodes]
    at_fork = forks[chains.nodes]
    close = at_fork[:, 0] & at_fork[:, 1] & (chains.lengths < radii[:, 0] + radii[:, 1] + 2 * unit)
    roots = skeleton.join(chains.nodes[close], len(forks))
    numbers = np.cumsum(forks & (roots == np.arange(len(roots)))) - 1
    junction = np.where(forks, numbers[roots], -1)
    members = junction[forks]
    totals = np.column_stack([np.bincount(members, x) for x in chains.node_points[forks].T])
    centres = totals / np.bincount(members)[:, None]

    margins = np.where(at_fork, 1.5 * radii + unit, 0.25 * radii + 2 * unit)
    points, widths, starts = centrelines.refine(
        soft, LEVEL, chains.points, chains.starts, margins, unit, SMOOTHING, _REACH * unit
    )
    steps, normals = centrelines.steps_and_normals(points, starts)
    ends = junction[chains.nodes]
    kinks = centrelines.corners(normals, starts, _KINK, 0.0, np.ones(len(points), bool))
    return Graph(points, widths, steps, normals, starts, ends, margins, centres, kinks, unit)


def class_graphs(artery: np.ndarray, vein: np.ndarray, unit: float) -> dict[str, Graph]:
    """Build a graph of each of two soft maps, so that a crossing is no junction."""
    graphs = {"artery": build_graph(artery, unit), "vein": build_graph(vein, unit)}
    for graph, other in zip(graphs.values(), (vein, artery), strict=True):
        graph.kinks[_hidden_forks(graph, other)] = True
        graph.widths[look_up(other, graph.points) > LEVEL] = np.nan
    return graphs


def _hidden_forks(graph: Graph, other: np.ndarray) -> np.ndarray:
    """Mark, as bool (n,), the turns at which a vessel meets one in the `other` soft map."""
    turn = graph.normals, graph.starts, _HIDDEN_FORK, _HIDDEN_FORK_COSINE
    suspect = centrelines.corners(*turn, np.ones(len(graph.points), bool))
    at = np.flatnonzero(suspect)
    reach = np.fmax(graph.widths[at] / 2, 2 * graph.unit) + 3 * graph.unit
    sides = np.array([-1, 0, 1])[:, None, None] * reach[:, None] * graph.normals[at]
    suspect[at] = (look_up(other, graph.points[at] + sides) > LEVEL).any(axis=0)
    return centrelines.corners(*turn, suspect)
