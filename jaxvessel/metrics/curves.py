"""Scores of a probability map over all thresholds, with no sampling.

Sorting the two classes apart needs no index array, so it runs on NumPy's vectorised sort. The
curves then change direction only at the positives' values.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from jaxvessel.metrics.overlap import Confusion, check_masks, ratio

_MOST_EXACT_VALUES = 2**19
_KEPT_BITS = np.uint32(0xFFFFFF00)  # of a float32: about five significant digits


class _Counts(NamedTuple):
    """How many pixels have each probability."""

    values: np.ndarray  # float32 (n,), distinct and rising
    below: np.ndarray  # int64 (n + 1,): the pixels under each value, and then all of them

    @property
    def total(self) -> int:
        return int(self.below[-1])

    def under(self, values: np.ndarray, side: Literal["left", "right"] = "left") -> np.ndarray:
        return self.below[np.searchsorted(self.values, values, side)]

    def rounded(self) -> "_Counts":
        return _count((self.values.view(np.uint32) & _KEPT_BITS).view(np.float32), self.below)

    def merged(self, other: "_Counts") -> "_Counts":
        values = np.concatenate([self.values, other.values])
        order = np.argsort(values, kind="stable")  # which merges sorted runs in one pass
        counts = np.concatenate([np.diff(self.below), np.diff(other.below)])[order]
        return _count(values[order], np.r_[0, counts.cumsum()])


def _count(values: np.ndarray, below: np.ndarray | None = None) -> _Counts:
    """Join equal neighbours among sorted values. Without `below`, each value is one pixel."""
    starts = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:-1])
    first = np.flatnonzero(starts)
    return _Counts(values[first[:-1]], first if below is None else below[first])


@dataclass(frozen=True, eq=False)
class Ranking:
    """The probabilities given to true and to false pixels. Rankings pool by addition.

    A pixel is marked when its probability is at least the threshold. A sum with over half a million
    distinct probabilities has them rounded down to about five significant digits, so that its size
    is bounded however many images it holds. That moves an AUC by about 0.00001 at most.

    Example:
        >>> ranking(np.array([0.4, 0.9, 0.1, 0.6]), np.array([True, True, False, False])).at(0.5)
        Confusion(tp=1, fp=1, fn=1, tn=1)
    """

    positives: _Counts
    negatives: _Counts
    is_rounded: bool = False

    def __add__(self, other: "Ranking") -> "Ranking":
        a, b = self, other
        values = sum(len(part.values) for r in (a, b) for part in (r.positives, r.negatives))
        if values > _MOST_EXACT_VALUES or a.is_rounded or b.is_rounded:
            a, b = a._rounded(), b._rounded()
        positives, negatives = a.positives.merged(b.positives), a.negatives.merged(b.negatives)
        return Ranking(positives, negatives, a.is_rounded)

    def _rounded(self) -> "Ranking":
        if self.is_rounded:
            return self
        return Ranking(self.positives.rounded(), self.negatives.rounded(), is_rounded=True)

    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and false positives at the threshold of each of the positives' values."""
        tp = self.positives.total - self.positives.below[:-1]
        return tp, self.negatives.total - self.negatives.under(self.positives.values)

    @property
    def roc_auc(self) -> float:
        """The chance that a true pixel outranks a false one, ties counting half."""
        values, below = self.positives
        beaten = (self.negatives.under(values) + self.negatives.under(values, "right")) / 2
        wins = float(np.sum(np.diff(below) * beaten))
        return ratio(wins, self.positives.total * self.negatives.total)

    @property
    def pr_auc(self) -> float:
        """Average precision: the area under the precision-recall steps, not interpolated."""
        tp, fp = self._curve()
        area = float(np.sum(np.diff(self.positives.below) * (tp / (tp + fp))))
        return ratio(area, self.positives.total)

    def at(self, threshold: float) -> Confusion:
        """Return the counts for the mask of pixels whose probability reaches a threshold."""
        level = np.array(threshold, np.float32)
        fn, tn = int(self.positives.under(level)), int(self.negatives.under(level))
        return Confusion(self.positives.total - fn, self.negatives.total - tn, fn, tn)

    def best_threshold(self, score: Literal["dice", "accuracy"] = "dice") -> float:
        """Return the threshold with the best score. Use it on training data only."""
        if not self.positives.total:
            return math.nan
        tp, fp = self._curve()
        merit = {"dice": tp / (tp + fp + self.positives.total), "accuracy": tp - fp}[score]
        return float(self.positives.values[np.argmax(merit)])


def ranking(
    probability: np.ndarray, truth: np.ndarray, inside: np.ndarray | None = None
) -> Ranking:
    """Sort the probabilities of the true and false pixels `inside` (by default all), exactly.

    `truth` and `inside` are bool arrays of the shape of `probability`.

    Example:
        >>> ranking(np.array([0.9, 0.2, 0.4]), np.array([True, True, False])).roc_auc
        0.5
    """
    check_masks(probability, truth, inside)
    probability = np.asarray(probability, np.float32)

    def counts(chosen: np.ndarray) -> _Counts:
        values = probability[chosen if inside is None else chosen & inside]
        values.sort()
        if len(values) and not np.isfinite(values[[0, -1]]).all():
            raise ValueError("the probabilities hold NaN or infinity")
        return _count(values)

    return Ranking(counts(truth), counts(~truth))


def pool(rankings: Iterable[Ranking]) -> Ranking:
    """Join the rankings of several images into one of all their pixels, reading one at a time.

    Example:
        >>> truth = np.array([True, False])
        >>> pool(ranking(np.array(pair), truth) for pair in [(0.9, 0.6), (0.4, 0.1)]).roc_auc
        0.75
    """
    return reduce(Ranking.__add__, rankings)
