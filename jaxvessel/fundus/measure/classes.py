"""Gives each vessel one class between junctions, from a network's evidence for each pixel."""

import numpy as np

from jaxvessel.fundus.measure.graph import Graph, look_up
from jaxvessel_kernels.vessel_classes import ARTERY, BOTH, VEIN, paint

_SUREST = 4.0  # log odds; no single pixel may outvote many
_SIDE_BY_SIDE = 1.0  # log odds that each half of a segment needs for a class of its own
_BRIDGE = 5.0  # widths that two vessels may share where they cross
_MARGIN = 3.0  # units round a vessel that take its class, so that its edges stay soft


def classify(graph: Graph, artery: np.ndarray, vein: np.ndarray) -> np.ndarray:
    """uint8 (h, w) of `ARTERY`, `VEIN` or `BOTH`, meaningful on and beside the graph's vessels.

    `artery` and `vein` are the network's float32 (h, w) probabilities.
    """
    classes = np.uint8(VEIN) - (artery > vein)  # for specks too small for the graph
    if not len(graph.ends):
        return classes
    widths = graph.mean_widths()
    widths = np.where(np.isfinite(widths), widths, graph.margins.max(axis=1) / 0.75)
    offsets = graph.normals * (widths[graph.segment, None] / 4)
    # Inside a junction the evidence belongs to several vessels.
    weights = np.where(graph.clear, 1.0, 0.05)
    left, right = (
        graph.sums(weights * _log_odds(artery, vein, graph.points + side * offsets))
        / graph.sums(weights)
        for side in (1, -1)
    )
    labels = np.where(left + right > 0, ARTERY, VEIN).astype(np.uint8)
    # An artery and a vein that touch along their length have one centreline between them.
    paired = (left * right < 0) & (np.minimum(abs(left), abs(right)) > _SIDE_BY_SIDE) & ~graph.inner
    labels[_crossings(graph, labels, widths) & ~paired] = BOTH

    single = ~paired[graph.segment]
    radii = widths[graph.segment] / 2
    tubes = [(graph.points[single], radii[single], labels[graph.segment[single]])]
    for side, odds in [(1, left), (-1, right)]:
        halves = np.where(odds > 0, ARTERY, VEIN).astype(np.uint8)[graph.segment[~single]]
        tubes.append(((graph.points + side * offsets)[~single], radii[~single] / 2, halves))
    points, radii, labels = (np.concatenate(parts) for parts in zip(*tubes, strict=True))
    paint(classes, points, radii, labels, _MARGIN * graph.unit)
    return classes


def _log_odds(artery: np.ndarray, vein: np.ndarray, points: np.ndarray) -> np.ndarray:
    a, v = (np.clip(look_up(each, points), 1e-6, 1 - 1e-6) for each in (artery, vein))
    return np.clip(np.log(a * (1 - v) / (v * (1 - a))), -_SUREST, _SUREST)


def _crossings(graph: Graph, labels: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """(segments,) bool: short stretches with both an artery and a vein going on at each end."""
    counts = np.zeros((len(graph.junctions) + 1, 2), int)  # the last row takes free ends
    own = (labels[:, None] == [ARTERY, VEIN]) & ~graph.inner[:, None]
    np.add.at(counts, graph.ends, own[:, None].astype(int))
    counts[-1] = 0
    others = counts[graph.ends] - own[:, None]
    needed = np.where(graph.inner, 2, 1)[:, None, None]
    return (others >= needed).all(axis=(1, 2)) & (graph.sums(graph.steps) < _BRIDGE * widths)
