"""Gives each vessel one class between junctions, from a network's evidence for each pixel."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.measure.graph import LEVEL, Graph, look_up
from jaxvessel.fundus.measure.retina import zone_around
from jaxvessel_kernels.vessel_classes import ARTERY, VEIN, continuations, likelier, paint

_MOST_ODDS = 4.0  # log odds; no single pixel may outvote many
_SIDE_BY_SIDE = 1.0  # log odds that each half of a segment needs for a class of its own
_MARGIN = 3.0  # units round a vessel that take its class, so that its edges stay soft
_LONGEST_GAP = 60.0  # units over which a vessel may pass through junctions
_STRAIGHT = 0.8  # least cosine between a gap and the vessel on either side of it
_MOST_FROM_NEXT = 1.0  # the most log odds that a segment takes from the next
_TYPICAL_LENGTH = 30.0  # units


class _Gaps(NamedTuple):
    """Places where one segment seems to go on as another, through junctions."""

    segments: np.ndarray  # (gaps, 2)
    points: np.ndarray  # (gaps, samples, 2), straight across


def classify(graph: Graph, soft: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Label the pixels on and beside vessels as `ARTERY`, `VEIN` or both, in uint8 (h, w).

    `graph` is that of `soft`. `evidence` is the network's float32 (h, w, 2) for artery and vein.
    """
    classes = likelier(evidence)
    if not len(graph.ends):
        return classes
    widths = graph.mean_widths()
    widths = np.where(np.isfinite(widths), widths, graph.margins.max(axis=1) / 0.75)
    radii = np.where(graph.has_width, graph.widths, widths[graph.segment]) / 2
    offsets = graph.normals * (radii[:, None] / 2)
    # Inside a junction the evidence belongs to several vessels.
    weights = np.where(graph.clear, 1.0, 0.05)
    left, right = (
        graph.sums(weights * _log_odds(evidence, graph.points + side * offsets))
        / graph.sums(weights)
        for side in (1, -1)
    )
    gaps = _gaps(graph, soft)
    # A doubtful segment follows those that it goes on as. A long one needs more persuading.
    odds = own = (left + right) / 2 * np.sqrt(graph.sums(weights) / _TYPICAL_LENGTH)
    for _ in range(3):
        from_next = np.clip(odds[gaps.segments[:, 1]], -_MOST_FROM_NEXT, _MOST_FROM_NEXT)
        odds = own + np.bincount(gaps.segments[:, 0], from_next, len(own))
    labels = np.where(odds > 0, ARTERY, VEIN).astype(np.uint8)
    # An artery and a vein that touch along their length have one centreline between them.
    labels[(left * right < 0) & (np.minimum(abs(left), abs(right)) > _SIDE_BY_SIDE)] = 0

    # There, and where the two classes meet, the network's own pixels draw the border.
    met = np.zeros(len(graph.junctions) + 1, np.uint8)
    np.bitwise_or.at(met, graph.ends, labels[:, None])
    index = np.arange(len(graph.points))
    nearer_end = 2 * index >= (graph.starts[:-1] + graph.starts[1:])[graph.segment]
    junction = graph.ends[graph.segment, nearer_end.astype(int)]
    contested = ~graph.clear & (met[junction] == ARTERY | VEIN)
    along = labels[graph.segment] * ~contested
    points, radii, along = (each[::2].copy() for each in (graph.points, radii, along))
    paint(points, radii, along, _MARGIN * graph.unit, classes)

    # The network shows only the upper vessel of a crossing. Carry the lower one through it.
    pair = labels[gaps.segments]
    covered = look_up(classes, gaps.points) != pair[:, :1]
    covered &= ((pair[:, 0] == pair[:, 1]) & (pair[:, 0] > 0))[:, None]
    which = np.nonzero(covered)[0]
    radii = widths[gaps.segments[which]].min(axis=1) / 2
    lower = np.zeros_like(classes)
    paint(gaps.points[covered], radii, pair[which, 0], 0.0, lower)
    return classes | lower


def confidence(graphs: Mapping[str, Graph], av: np.ndarray, disc: Disc) -> float | None:
    """Return the mean probability of the class that zone B's vessels were given, by area.

    `av` is its float32 (h, w, 2). One wide vein that passes for an artery can move AVR by 0.3.
    """
    beliefs, areas = [], []
    zone = zone_around(disc, "zone_b")
    for own, kind in enumerate(("artery", "vein")):
        graph = graphs[kind]
        chosen = zone.holds(disc.distances(*graph.points.T)) & graph.has_width
        both = look_up(av, graph.points[chosen]) + 1e-6
        beliefs.append(both[:, own] / both.sum(1))
        areas.append(graph.widths[chosen])
    weights = np.concatenate(areas)
    return float(np.average(np.concatenate(beliefs), weights=weights)) if len(weights) else None


def _log_odds(evidence: np.ndarray, points: np.ndarray) -> np.ndarray:
    a, v = np.clip(look_up(evidence, points), 1e-6, 1 - 1e-6).T
    return np.clip(np.log(a * (1 - v) / (v * (1 - a))), -_MOST_ODDS, _MOST_ODDS)


def _gaps(graph: Graph, soft: np.ndarray) -> _Gaps:
    """Pair each segment that enters a junction with the nearest that leaves straight ahead."""
    first, last = (graph.runs(graph.clear) - np.array([0, 1])).T
    tips = np.concatenate([first, last])
    behind = np.concatenate([np.minimum(first + 8, last), np.maximum(last - 8, first)])
    enters = (graph.ends[graph.segment[first]].T.ravel() >= 0) & (abs(tips - behind) >= 3)
    tips, behind = tips[enters], behind[enters]
    places, shares = graph.points[tips], np.linspace(0, 1, int(_LONGEST_GAP / 2))
    headings = places - graph.points[behind]
    headings /= np.hypot(*headings.T)[:, None] + 1e-12
    reach = _LONGEST_GAP * graph.unit
    order = np.argsort(places[:, 0])
    ahead = continuations(places, headings, order, reach, _STRAIGHT, soft, LEVEL / 2, shares)
    ends = np.column_stack([np.flatnonzero(ahead >= 0), ahead[ahead >= 0]])
    start, stop = places[ends[:, 0], None], places[ends[:, 1], None]
    return _Gaps(graph.segment[tips[ends]], start + shares[:, None] * (stop - start))
