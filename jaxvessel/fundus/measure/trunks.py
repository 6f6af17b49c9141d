"""Follows each vessel outwards from the disc, through crossings, gaps and twigs, until it forks."""

from typing import NamedTuple

import numpy as np

from jaxvessel.fundus.measure.columns import ZONES
from jaxvessel.fundus.measure.graph import Graph, look_up, over_runs
from jaxvessel.fundus.measure.widths import Widths

START = 1.2  # disc radii; nearer in, vessels overlap and the background is the disc's own
_END = max(outer for _, outer in ZONES.values())
_FEWEST_WIDTHS = 4  # cross-sections that a stretch needs
_MOST_STRETCHES = 250  # an eye has under a hundred; a mask of noise could have thousands
_HEADING = 12  # units over which the direction of a stretch's end is taken
_MOST_LINK_COST = 100  # a gap's length in units, with penalties for turning and for widening
_TWIG = 0.65  # a branch under this share of its sister's width does not end the trunk
_TAPER = 0.7  # nor may the trunk go on as anything under this share of its own
_RIM = 16  # units within which a vessel that ends has left the field of view


class Trunks(NamedTuple):
    """Vessels of one class, each made of stretches of a graph's segments."""

    stretches: np.ndarray  # (stretches, 2): start and stop among the graph's points
    members: np.ndarray  # bool (trunks, stretches)
    nearest: np.ndarray  # (trunks,) in disc radii from the disc's centre
    farthest: np.ndarray  # (trunks,); infinite for one that leaves the field of view

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Add up values at the graph's (n,) points over each trunk."""
        return self.members @ over_runs(np.add, values, self.stretches)


def follow_trunks(graph: Graph, widths: Widths, radii: np.ndarray, fov: np.ndarray) -> Trunks:
    """Return a graph's trunks, given each point's distance from the disc's centre in disc radii."""
    runs = graph.runs((radii >= START) & (radii < _END) & ~graph.kinks)
    sections = over_runs(np.add, widths.weights > 0, runs)
    longest = np.sort(np.argsort(-sections, kind="stable")[:_MOST_STRETCHES])
    runs = runs[longest[sections[longest] >= _FEWEST_WIDTHS]]
    if not len(runs):
        return Trunks(runs, np.empty((0, 0), bool), np.empty(0), np.empty(0))
    weights = over_runs(np.add, widths.weights, runs)
    width = over_runs(np.add, widths.weights * widths.px, runs) / weights
    nearest, farthest = over_runs(np.minimum, radii, runs), over_runs(np.maximum, radii, runs)
    first, last = runs[:, 0], runs[:, 1] - 1
    inner, outer = np.where(radii[first] <= radii[last], [first, last], [last, first])
    step = np.clip(outer - inner, -_HEADING, _HEADING)
    places = graph.points[np.stack([inner, inner + step, outer - step, outer])] / graph.unit
    start, after_start, before_end, end = places[..., 0] + 1j * places[..., 1]  # for their angles
    entering = np.exp(1j * np.angle(after_start - start))
    leaving = np.exp(1j * np.angle(end - before_end))[:, None]

    # Each stretch grows from the one that leads to it most directly. Rows are the parents.
    gap = start - end[:, None]
    ahead = np.minimum((gap * leaving.conj()).real, (gap * entering.conj()).real)
    cost = 4 * abs(gap) - 3 * ahead + 10 * (1 - (entering * leaving.conj()).real)
    cost += 20 * np.maximum(width / width[:, None] - 1.15, 0)
    cost[(radii[inner] <= radii[inner, None]) | (radii[outer] <= radii[outer, None])] = np.inf
    parents = np.where(cost.min(axis=0) < _MOST_LINK_COST, cost.argmin(axis=0), -1)

    branches: dict[int, list[int]] = {}
    for child in np.argsort(-width).tolist():
        branches.setdefault(int(parents[child]), []).append(child)
    trunk = np.arange(len(runs))
    for parent in np.argsort(radii[inner]).tolist():
        if parent in branches:
            widest, *others = branches[parent]
            forks = others and width[others[0]] >= _TWIG * width[widest]
            if not forks and width[widest] > _TAPER * width[parent]:
                trunk[widest] = trunk[parent]
    # Branches begin where their parent ends, so that a circle meets one or the other.
    nearest = np.where(parents < 0, nearest, farthest[parents])

    # In a photograph centred on the macula, nasal vessels may leave before they reach a zone.
    beyond = graph.unit * (end[:, None] + _RIM * leaving * np.exp([-0.8j, 0, 0.8j]))
    points = np.stack([beyond.real, beyond.imag], axis=-1)
    in_view = look_up(fov, points) & ((points >= 0) & (points < fov.shape)).all(axis=-1)
    in_view[parents[parents >= 0]] = True
    farthest[~in_view.all(axis=1)] = np.inf

    members = trunk == np.unique(trunk)[:, None]
    return Trunks(
        runs,
        members,
        np.where(members, nearest, np.inf).min(axis=1),
        np.where(members, farthest, 0).max(axis=1),
    )
