"""Vessels without labels, by a self-organising map, after Wiharto, Suryani and Susilo (2019).

The paper's abstract names the steps. Every size here was chosen on the train rows of DRIVE and
STARE. `python -m jaxvessel.fundus.som FILE` writes the settings as a model file.
"""

import sys
from collections.abc import Mapping
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from jaxvessel.engine import runtime
from jaxvessel.errors import UsageError
from jaxvessel.models import Model, save_model

_RULES: dict[str, Any] = {"median": np.median, "mean": np.mean}
_DIRECTIONS = 8
_LEVELS_PER_GREY = 4  # The response is a few grey levels deep, and is kept in 8 bits.
_EPOCHS = 30


def som_model(rule: str = "median", **settings: Any) -> Model:
    """Return the method as a model, which has settings and no weights.

    Args:
        rule: The cut is the "median" or the "mean" of the map's nodes.
        **settings: Replace any of these.
            clip: CLAHE's contrast limit.
            line_px: Length of the lines in the morphology; odd, and above the widest vessel.
            blur_px: Sigma of the Gaussian that smooths the response.
            nodes: Size of the map.
            last_reach: Sigma of the map's neighbourhood at the end of the fit, in nodes.
            least_area_px: Smaller pieces are dropped.

    >>> som_model("mean", nodes=4).architecture["nodes"]
    4
    """
    _cut_rule(rule)
    architecture = {
        "name": "som",
        "rule": rule,
        "clip": 2.0,
        "line_px": 11,
        "blur_px": 0.6,
        "nodes": 5,
        "last_reach": 0.52,
        "least_area_px": 60,
    }
    if unknown := sorted(settings.keys() - architecture.keys()):
        raise UsageError(f"the som method has no setting {', '.join(unknown)}")
    about = {"target": "vessels", "method": "after Wiharto, Suryani and Susilo 2019; no weights"}
    return Model(architecture | settings, {}, {"diameter_px": [520, 600]}, 0.5, about)


def som_probability(
    image: np.ndarray, inside: np.ndarray, architecture: Mapping[str, Any]
) -> np.ndarray:
    """Score each pixel as vessel, by a map that is fitted to this whole photograph.

    Args:
        image: uint8 RGB (h, w, 3).
        inside: bool (h, w), the field of view.
        architecture: That of a model from `som_model`.

    Returns:
        float32 (h, w, 1): r / (r + cut) for a response r, so 0.5 at the cut.
    """
    runtime.prepare()
    settings = SimpleNamespace(**architecture)
    response = _line_response(image[..., 1], inside, settings)
    counts = cv2.calcHist([response], [0], inside.view(np.uint8), [256], [0, 256]).ravel()
    nodes = np.asarray(fit_map(counts, nodes=settings.nodes, last_reach=settings.last_reach))
    # Halfway between two levels, so that resizing the map moves no edge to one side.
    cut = max(np.ceil(_cut_rule(settings.rule)(nodes)), 1) - 0.5
    _, pieces, stats, _ = cv2.connectedComponentsWithStats((response > cut).view(np.uint8))
    small = stats[:, cv2.CC_STAT_AREA] < settings.least_area_px
    small[0] = False
    response[small.take(np.asarray(pieces, np.int32))] = int(cut)
    levels = np.arange(256)
    return cv2.LUT(response, (levels / (levels + cut)).astype(np.float32))[..., None]


def _cut_rule(name: str) -> Any:
    if name not in _RULES:
        raise UsageError(f"the som rule must be median or mean, not {name!r}")
    return _RULES[name]


def _line_response(green: np.ndarray, inside: np.ndarray, settings: Any) -> np.ndarray:
    """Return uint8 (h, w) that is high where a pixel lies on a thin dark line."""
    core = cv2.erode(inside.view(np.uint8), np.ones((5, 5), np.uint8), borderValue=0)
    grey = cv2.createCLAHE(settings.clip, (8, 8)).apply(_fill_outside(green * core, core))
    grey = cv2.medianBlur(grey, 3)
    # Closing with a line fills a vessel in unless the line runs along it. A round lesion
    # answers the same in every direction, so it cancels, as it would not in a plain top-hat.
    total, darkest = np.zeros(grey.shape, np.int16), np.full_like(grey, 255)
    for direction in range(_DIRECTIONS):
        line = _line(settings.line_px, np.pi * direction / _DIRECTIONS)
        closed = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, line)
        total += np.asarray(closed, np.uint8)
        np.minimum(darkest, closed, out=darkest)
    total -= darkest.astype(np.int16) * _DIRECTIONS
    response = cv2.GaussianBlur(total.astype(np.float32), (0, 0), settings.blur_px)
    return cv2.convertScaleAbs(response, alpha=_LEVELS_PER_GREY / _DIRECTIONS) * core


@partial(jax.jit, static_argnames=("nodes", "last_reach"))
def fit_map(counts: jax.Array, *, nodes: int, last_reach: float) -> jax.Array:
    """Fit a one-dimensional map to a histogram (levels,), and return its weights (nodes,).

    Nodes start at quantiles, so no seed is involved, and the cost is the same for any image.
    """
    levels, places = jnp.arange(len(counts), dtype=float), jnp.arange(nodes)
    weights = jnp.interp((places + 0.5) / nodes * counts.sum(), jnp.cumsum(counts), levels)

    def epoch(weights: jax.Array, reach: jax.Array) -> tuple[jax.Array, None]:
        winners = jnp.abs(levels[:, None] - weights[None]).argmin(1)
        pull = counts[:, None] * jnp.exp(-0.5 * ((winners[:, None] - places[None]) / reach) ** 2)
        mass = pull.sum(0)
        return jnp.where(mass > 0, (pull * levels[:, None]).sum(0) / mass, weights), None

    return jax.lax.scan(epoch, weights, jnp.asarray(np.geomspace(nodes / 2, last_reach, _EPOCHS)))[
        0
    ]


@cache
def _line(length_px: int, angle: float) -> np.ndarray:
    """Return a structuring element: the pixels of a line through the centre of a square."""
    half = length_px // 2
    direction = np.array([np.sin(angle), np.cos(angle)])
    step = direction / np.abs(direction).max()
    count = int((half + 0.5) / np.hypot(*step))
    rows, columns = np.rint(np.outer(step, np.arange(-count, count + 1))).astype(int) + half
    element = np.zeros((2 * half + 1,) * 2, np.uint8)
    element[rows, columns] = 1
    return element


def _fill_outside(grey: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Carry the retina's level past its rim, which would otherwise be the strongest edge."""
    total, count = (cv2.boxFilter(a, cv2.CV_16U, (15, 15), normalize=False) for a in (grey, core))
    filled = cv2.divide(total, count, dtype=cv2.CV_8U)
    filled[count == 0] = cv2.mean(grey, core)[0]
    return cv2.copyTo(grey, core, filled)


if __name__ == "__main__":
    save_model(som_model(), sys.argv[1])
