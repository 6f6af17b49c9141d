"""Scores of a probability map, exact: no bins and no sampling.

Sorting the two classes apart needs no index array, so it takes 4 bytes a pixel and runs on
NumPy's vectorised sort. The curves then change direction only at the positives' values.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from jaxvessel.metrics.overlap import Confusion, check_masks, ratio


@dataclass(frozen=True, eq=False)
class Ranking:
    """The probabilities given to true and to false pixels, each sorted upwards, as float32.

    A pixel is marked when its probability is at least the threshold.
    """

    positives: np.ndarray
    negatives: np.ndarray

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each value that a positive has, with the true and false positives at that threshold."""
        first = np.flatnonzero(np.diff(self.positives, prepend=np.float32(-np.inf)))
        values = self.positives[first]
        fp = len(self.negatives) - np.searchsorted(self.negatives, values)
        return values, len(self.positives) - first, fp

    @property
    def roc_auc(self) -> float:
        """The chance that a true pixel outranks a false one, ties counting half."""
        values, tp, fp = self._curve
        below = len(self.negatives) - fp
        below_or_level = np.searchsorted(self.negatives, values, "right")
        wins = np.sum(-np.diff(tp, append=0) * ((below + below_or_level) / 2))
        return ratio(float(wins), len(self.positives) * len(self.negatives))

    @property
    def pr_auc(self) -> float:
        """Average precision: the area under the precision-recall steps, not interpolated."""
        _, tp, fp = self._curve
        return ratio(float(np.sum(-np.diff(tp, append=0) * (tp / (tp + fp)))), len(self.positives))

    def at(self, threshold: float) -> Confusion:
        """Return the counts for the mask of pixels whose probability reaches a threshold."""
        fn, tn = (
            int(np.searchsorted(values, np.float32(threshold)))
            for values in (self.positives, self.negatives)
        )
        return Confusion(len(self.positives) - fn, len(self.negatives) - tn, fn, tn)

    def best_threshold(self, score: Literal["dice", "accuracy"] = "dice") -> float:
        """Return the threshold with the best score. Use it on training data only."""
        values, tp, fp = self._curve
        if not len(values):
            return math.nan
        merit = {"dice": tp / (tp + fp + len(self.positives)), "accuracy": tp - fp}[score]
        return float(values[np.argmax(merit)])


def ranking(
    probability: np.ndarray, truth: np.ndarray, inside: np.ndarray | None = None
) -> Ranking:
    """Sort the probabilities of the true and false pixels `inside` (by default all).

    `truth` and `inside` are bool arrays of the shape of `probability`.

    Example:
        >>> ranking(np.array([0.9, 0.2, 0.4]), np.array([True, True, False])).roc_auc
        0.5
    """
    check_masks(probability, truth, inside)
    probability = np.asarray(probability, np.float32)
    classes = (truth, ~truth) if inside is None else (truth & inside, ~truth & inside)
    return _sorted(probability[classes[0]], probability[classes[1]])


def pool(rankings: Iterable[Ranking]) -> Ranking:
    """Join the rankings of several images into one of all their pixels.

    Example:
        >>> truth = np.array([True, False])
        >>> pool(ranking(np.array(pair), truth) for pair in [(0.9, 0.6), (0.4, 0.1)]).roc_auc
        0.75
    """
    rankings = list(rankings)
    return _sorted(
        np.concatenate([each.positives for each in rankings]),
        np.concatenate([each.negatives for each in rankings]),
    )


def _sorted(positives: np.ndarray, negatives: np.ndarray) -> Ranking:
    for values in positives, negatives:
        values.sort()
        if len(values) and not np.isfinite(values[[0, -1]]).all():
            raise ValueError("the probabilities hold NaN or infinity")
    return Ranking(positives, negatives)
