"""The widths of vessels, from a photograph's own cross-sections or else from a mask.

A thin vessel looks much like a thinner one that is more blurred. So the blur, and the strength of
the central reflex, are estimated from many pieces of vessel at once, and each piece is then fitted
with those as its priors. All settings were chosen on training rows.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.measure.graph import Graph, over_runs
from jaxvessel_kernels import cross_sections, profile_fit
from jaxvessel_kernels.profile_fit import AREA, CENTRE, EDGE, LEVEL, REFLEX, SLOPE, SQUARED_WIDTH

# Lengths are in the graphs' units.
# The length over which cross-sections are averaged, and the step between them. The graph of all
# vessels gives only means over regions, so it needs fewer.
_PIECES = {"artery": (32, 3), "vein": (32, 3), "vessel": (56, 6)}
_BACKGROUND = 10.5  # a section reaches this far beyond the mask's edge
_SHADOW = 3.0  # and stops this far short of a neighbour
_FEWEST_SAMPLES = 20  # in a piece
_NEAR_DISC = (1.2, 6.0)  # disc radii between which the blur is estimated, as focus varies
_FEWEST_PIECES, _MOST_PIECES = 30, 240  # for that
_FEWEST_STEPS, _MOST_STEPS, _OWN_STEPS = 6, 16, 3
_SETTLED = 0.03  # a change of what the pieces share that ends the steps; of the blur, as a share
_REFLEX_WIDTH = 7.0  # thinner vessels show little of a reflex
# What the pieces share: the blur's variance; the variance that a round vessel adds to its edges,
# over its squared width; and the reflex of arteries and of veins. Blur hides how strong a reflex
# is, so a stronger one than these would make sharp photographs read narrower than blurred ones.
_PRIOR_MEAN = np.array([3.0, 0.005, 1.1, 0.6])
_PRIOR_SD = np.array([10.0, 0.02, 0.3, 0.25])
_LEAST, _MOST = np.array([0.05, 0, 0, 0]), np.array([100.0, 0.04, 1.25, 0.6])
_EDGE_SPREAD, _REFLEX_SPREAD = 0.1, 0.16  # between pieces; the first is a share
_SHAPE = slice(EDGE, REFLEX + 1)
_ARTERY_SHARE = {"artery": 1.0, "vein": 0.0, "vessel": 0.5}
# A vessel is fine if it takes less light than a strip this wide of the darkest vessels would.
_FINE = 1.1
_DARKEST_PIECES = 40
_INVISIBLE = 0.005  # vessels that take less of the light than this say nothing of the blur


class Widths(NamedTuple):
    """Values at the (n,) points of one graph."""

    px: np.ndarray  # 0 where none was measured
    weights: np.ndarray  # for pooling along a vessel; 0 where none was measured
    boldness: np.ndarray  # 0 for the finest vessels, which come and go with quality, up to 1


class Clarity(NamedTuple):
    """How well a photograph shows its vessels."""

    blur_px: float  # the standard deviation of a Gaussian
    width_error: float  # a piece's usual standard error, as a share, in the darkest vessels


class _Pieces(NamedTuple):
    """Short pieces of vessel. Each field has a row for each."""

    spans: np.ndarray  # start and stop among a graph's points
    mask_widths: np.ndarray
    spacings: np.ndarray  # pixels between samples
    sections: np.ndarray  # (n, samples), with the background near 1
    weights: np.ndarray
    artery_shares: np.ndarray
    centres: np.ndarray  # (n, 2) as (row, col)

    def take(self, which: np.ndarray) -> "_Pieces":
        return _Pieces(*(field[which] for field in self))


def mask_widths(graph: Graph) -> Widths:
    """Return the distances between a mask's edges. Every vessel of a mask counts as bold."""
    return Widths(graph.widths_or_zero, graph.has_width * 1.0, np.ones(len(graph.points)))


def photograph_widths(
    luma: np.ndarray, taken: np.ndarray, graphs: Mapping[str, Graph], disc: Disc | None
) -> tuple[dict[str, Widths], Clarity | None]:
    """Return each vessel's full width at half its depth, as it would be without blur or reflex.

    Args:
        luma: The photograph's brightness, uint8 (h, w).
        taken: bool (h, w), true on every vessel and outside the field of view.
        graphs: By kind. They give the paths, and the widths from which the fits start.
        disc: The optic disc, round which the blur is estimated.

    Returns:
        The widths by kind, and the photograph's clarity, or None if it shows no vessels.
    """
    unit = graphs["vessel"].unit
    parts = [_cut(luma, taken, graph, kind) for kind, graph in graphs.items()]
    pieces = _Pieces(*map(np.concatenate, zip(*parts, strict=True)))
    fits = np.empty((len(pieces.spans), profile_fit.PARAMETERS))
    variances = np.empty(len(fits))
    clarity, darkest = None, 1.0
    if len(fits):
        chosen = _representative(pieces, disc)
        fits[chosen], variances[chosen], shared = _fit(pieces.take(chosen), unit)
        fits[~chosen], variances[~chosen], _ = _fit(pieces.take(~chosen), unit, shared)
        top = np.flatnonzero(chosen)[np.argsort(fits[chosen, AREA])[-_DARKEST_PIECES:]]
        squares = fits[top, SQUARED_WIDTH]
        darkest = max(float(np.median(fits[top, AREA] / np.sqrt(squares))), 1e-6)
        width_error = np.median(np.sqrt(variances[top]) / (2 * squares))
        clarity = (
            Clarity(math.sqrt(shared[0]), float(width_error)) if darkest > _INVISIBLE else None
        )
    # The floor stands for a vessel's real changes of width. The root keeps one piece from ruling.
    weights = (variances + (0.1 * pieces.mask_widths**2) ** 2) ** -0.35
    values = np.stack([np.sqrt(fits[:, SQUARED_WIDTH]), weights, fits[:, AREA] / (darkest * unit)])
    by_part = np.split(values, np.cumsum([len(part.spans) for part in parts])[:-1], axis=1)
    found = zip(graphs.items(), parts, by_part, strict=True)
    return {kind: _spread(graph, part.spans, each) for (kind, graph), part, each in found}, clarity


def _cut(luma: np.ndarray, taken: np.ndarray, graph: Graph, kind: str) -> _Pieces:
    """Cut a graph's vessels into pieces, and average each one's cross-sections."""
    length, stride = _PIECES[kind]
    runs = graph.runs(graph.has_width)
    lengths = runs[:, 1] - runs[:, 0]
    counts = np.where(lengths < 4, 0, np.maximum((lengths + length // 2) // length, 1))
    run, place = np.repeat(np.arange(len(runs)), counts), _count_within(counts)[:, None]
    spans = runs[run, :1] + (place + np.arange(2)) * lengths[run, None] // counts[run, None]
    widths = over_runs(np.add, graph.widths_or_zero, spans) / (spans[:, 1] - spans[:, 0])
    spacings = (widths + 2 * _BACKGROUND * graph.unit) / (cross_sections.SAMPLES - 1)
    line = graph.points, graph.normals, graph.widths
    sections, samples = cross_sections.average(
        luma, taken, *line, spans, spacings, stride, _SHADOW * graph.unit
    )
    sections /= np.maximum(sections.max(axis=1, keepdims=True), 1)
    weights = np.zeros_like(samples)
    weights[:, 1:] = np.sqrt(np.minimum(samples[:, 1:], samples[:, :-1]))
    shares, centres = np.full(len(spans), _ARTERY_SHARE[kind]), graph.points[spans.sum(1) // 2]
    pieces = _Pieces(spans, widths, spacings, sections, weights, shares, centres)
    return pieces.take(samples.sum(axis=1) > _FEWEST_SAMPLES)


def _count_within(counts: np.ndarray) -> np.ndarray:
    """Return 0, 1, ... for each of several counts, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _representative(pieces: _Pieces, disc: Disc | None) -> np.ndarray:
    """Mark the pieces that set the blur. If possible, they have a class and lie near the disc."""
    chosen = np.ones(len(pieces.spans), bool)
    preferences = [pieces.artery_shares != _ARTERY_SHARE["vessel"]]
    if disc:
        radii = disc.distances(*pieces.centres.T) / disc.radius
        preferences.append((radii > _NEAR_DISC[0]) & (radii < _NEAR_DISC[1]))
    for preferred in preferences:
        if np.count_nonzero(chosen & preferred) >= _FEWEST_PIECES:
            chosen &= preferred
    candidates = np.flatnonzero(chosen)
    fullest_first = np.argsort(-pieces.weights[candidates].sum(axis=1), kind="stable")
    chosen[candidates[fullest_first[_MOST_PIECES:]]] = False
    return chosen


def _first_guess(pieces: _Pieces) -> np.ndarray:
    fits = np.zeros((len(pieces.spans), profile_fit.PARAMETERS))
    fits[:, LEVEL] = 1
    fits[:, AREA] = (1.001 - pieces.sections.min(axis=1)) * pieces.mask_widths
    fits[:, SQUARED_WIDTH] = (0.9 * pieces.mask_widths) ** 2
    return fits


def _fit(
    pieces: _Pieces, unit: float, known: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each piece's parameters, the variance of its squared width, and what they share.

    What they share is estimated too, unless it is `known`.
    """
    to_px = np.array([unit**2, 1, 1, 1])
    shared = _PRIOR_MEAN * to_px if known is None else known
    priors = _first_guess(pieces)
    fits = priors.copy()
    precisions = np.ones_like(fits)
    precisions[:, SLOPE], precisions[:, CENTRE] = (100 * unit) ** 2, (0.5 * unit) ** -2
    precisions[:, AREA] = (2 * priors[:, AREA]) ** -2
    precisions[:, SQUARED_WIDTH] = (1.6 * pieces.mask_widths**2) ** -2
    widest = np.maximum(2 * pieces.mask_widths, unit) ** 2
    design = np.zeros((len(fits), 2, len(shared)))  # takes `shared` to a piece's edge and reflex
    design[:, 0, 0] = 1
    steps = _MOST_STEPS if known is None else _OWN_STEPS
    for step in range(_MOST_STEPS):
        design[:, 0, 1] = squares = fits[:, SQUARED_WIDTH]
        shows_reflex = squares**2 / (squares**2 + (_REFLEX_WIDTH * unit) ** 4)
        design[:, 1, 2] = shows_reflex * pieces.artery_shares
        design[:, 1, 3] = shows_reflex - design[:, 1, 2]
        priors[:, _SHAPE] = (design.reshape(-1, len(shared)) @ shared).reshape(-1, 2)
        if not step:
            fits[:, _SHAPE] = priors[:, _SHAPE]
        # While the blur is a guess, pieces are free to differ from it.
        spread = max(_EDGE_SPREAD, 2 * 0.55**step) if known is None else _EDGE_SPREAD
        precisions[:, EDGE] = (spread * priors[:, EDGE]) ** -2
        precisions[:, REFLEX] = (_REFLEX_SPREAD * shows_reflex + 1e-3) ** -2
        covariances = profile_fit.step(
            pieces.sections, pieces.weights, pieces.spacings, fits, priors, precisions, unit
        )
        fits[:, SQUARED_WIDTH] = np.minimum(fits[:, SQUARED_WIDTH], widest)
        if step + 1 == steps:
            break
        if known is None and step:
            before, departures = shared, (fits - priors)[:, _SHAPE]
            shared = _pool(shared, to_px, design, departures, precisions[:, _SHAPE], covariances)
            change = abs(shared - before) / (shared[0], 1, 1, 1)
            if step + 2 >= _FEWEST_STEPS and change.max() < _SETTLED:
                steps = step + 2
    return fits, covariances[:, 3], shared


def _pool(
    shared: np.ndarray,
    to_px: np.ndarray,
    design: np.ndarray,
    departures: np.ndarray,
    precisions: np.ndarray,
    covariances: np.ndarray,
) -> np.ndarray:
    """Update what the pieces share, by one Newton step of a linear mixed model.

    `departures` (n, 2) are the pieces' edges and reflexes less their priors. A piece counts for as
    much as its own data narrowed those priors, and for less if it is an outlier.
    """
    pulls = precisions * departures
    posterior = covariances[:, [0, 1, 1, 2]].reshape(-1, 2, 2)
    scaled = precisions[:, :, None] * design
    information = scaled - precisions[:, :, None] * (posterior @ scaled)
    trust = 1 / (1 + (pulls * departures).sum(axis=1) / 4)
    trusted = (design * trust[:, None, None]).reshape(-1, len(shared)).T
    prior = (_PRIOR_SD * to_px) ** -2
    curvature = trusted @ information.reshape(-1, len(shared)) + np.diag(prior)
    gradient = trusted @ pulls.ravel() + prior * (_PRIOR_MEAN * to_px - shared)
    least = np.maximum(_LEAST, [shared[0] / 2, 0, 0, 0])
    free = shared + np.linalg.solve(curvature, gradient)
    bounded = free.clip(least, _MOST)
    held = 1e12 * (bounded != free)  # the others make up for one that is held at its bound
    move = np.linalg.solve(curvature + np.diag(held), gradient + held * (bounded - shared))
    return (shared + move).clip(least, _MOST)


def _spread(graph: Graph, spans: np.ndarray, values: np.ndarray) -> Widths:
    """Give each point the (3, pieces) width, weight and darkness of its piece."""
    lengths = spans[:, 1] - spans[:, 0]
    px, weights, darkness = values
    boldness = (0.5 + (darkness / _FINE - 1) / 0.6).clip(0, 1)
    # A point without a width is as bold as its segment, and a link between junctions is bold.
    segment, count = graph.segment[spans[:, 0]], len(graph.ends)
    linked = 0.1 * (graph.ends >= 0).all(axis=1)
    usual = (np.bincount(segment, boldness * lengths, count) + linked) / (
        np.bincount(segment, lengths, count) + 0.1
    )
    # Pieces alternate with the gaps between them.
    table = np.zeros((3, 2 * len(spans) + 1))
    table[:, 1::2] = px, weights / lengths**0.7, boldness
    px, weights, boldness = table.repeat(
        np.diff(spans.ravel(), prepend=0, append=len(graph.points)), 1
    )
    return Widths(px, weights, np.where(weights > 0, boldness, usual.repeat(np.diff(graph.starts))))
