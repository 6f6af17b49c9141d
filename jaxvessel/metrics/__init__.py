"""Pixel scores of a segmentation against a reference. A score that is 0/0 is NaN."""

from jaxvessel.metrics._overlap import Centrelines, Confusion, centrelines, confusion
from jaxvessel.metrics._ranking import Ranking, pool, ranking

__all__ = ["Centrelines", "Confusion", "Ranking", "centrelines", "confusion", "pool", "ranking"]
