"""Pixel scores of a segmentation, and agreement between repeats. A score that is 0/0 is NaN."""

from jaxvessel.metrics.curves import Ranking, pool, ranking
from jaxvessel.metrics.overlap import Centrelines, Confusion, centrelines, confusion
from jaxvessel.metrics.repeats import Repeatability, repeatability

__all__ = [
    "Centrelines",
    "Confusion",
    "Ranking",
    "Repeatability",
    "centrelines",
    "confusion",
    "pool",
    "ranking",
    "repeatability",
]
