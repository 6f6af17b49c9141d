"""Scores of a mask. They are kept as counts, so that images pool by addition."""

import math
from dataclasses import astuple, dataclass

import numpy as np


def ratio(numerator: float, denominator: float) -> float:
    """Divide, with NaN for a denominator of 0."""
    return numerator / denominator if denominator else math.nan


def check_masks(like: np.ndarray, *masks: np.ndarray | None) -> None:
    """Raise `ValueError` unless each mask that is given is bool, with the shape of `like`."""
    for mask in masks:
        if mask is not None and (mask.dtype != bool or mask.shape != like.shape):
            raise ValueError(f"expected a bool mask {like.shape}, found {mask.dtype} {mask.shape}")


@dataclass(frozen=True)
class Confusion:
    """Counts of true and false, positive and negative pixels.

    Example:
        >>> (Confusion(tp=2, fp=1) + Confusion(tp=1, fn=1)).dice
        0.75
    """

    tp: int = 0
    fp: int = 0
    fn: int = 0
    tn: int = 0

    def __add__(self, other: "Confusion") -> "Confusion":
        return Confusion(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        """The number of pixels that were counted."""
        return self.tp + self.fp + self.fn + self.tn

    @property
    def dice(self) -> float:
        """The Dice score, or F1: 2 TP / (2 TP + FP + FN)."""
        return ratio(2 * self.tp, 2 * self.tp + self.fp + self.fn)

    @property
    def accuracy(self) -> float:
        """The share of all pixels that are right."""
        return ratio(self.tp + self.tn, self.total)

    @property
    def sensitivity(self) -> float:
        """The share of true pixels that are marked."""
        return ratio(self.tp, self.tp + self.fn)

    @property
    def specificity(self) -> float:
        """The share of false pixels that are not marked."""
        return ratio(self.tn, self.tn + self.fp)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of sensitivity and specificity."""
        return (self.sensitivity + self.specificity) / 2

    @property
    def kappa(self) -> float:
        """Cohen's kappa."""
        tp, fp, fn, tn = astuple(self)
        return ratio(2 * (tp * tn - fp * fn), (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))


def confusion(mask: np.ndarray, truth: np.ndarray, inside: np.ndarray | None = None) -> Confusion:
    """Count how a mask agrees with the truth, over the pixels `inside` (by default all).

    The three are bool arrays of one shape.

    Example:
        >>> confusion(np.array([True, True, False]), np.array([True, False, False]))
        Confusion(tp=1, fp=1, fn=0, tn=1)
    """
    check_masks(truth, mask, truth, inside)
    total = truth.size
    if inside is not None:
        mask, truth, total = mask & inside, truth & inside, int(np.count_nonzero(inside))
    tp, marked, true = (int(np.count_nonzero(m)) for m in (mask & truth, mask, truth))
    return Confusion(tp, marked - tp, true - tp, total - marked - true + tp)


@dataclass(frozen=True)
class Centrelines:
    """Skeleton pixels of a mask and of the truth, and how many of each lie within the other.

    Example:
        >>> round(Centrelines(marked=10, marked_in_truth=10, true=20, true_in_mask=10).cl_dice, 3)
        0.667
    """

    marked: int = 0
    marked_in_truth: int = 0
    true: int = 0
    true_in_mask: int = 0

    def __add__(self, other: "Centrelines") -> "Centrelines":
        return Centrelines(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def cl_dice(self) -> float:
        """Centreline Dice, after Shit et al. 2021.

        It is the harmonic mean of the share of the mask's skeleton that lies in the truth and the
        share of the truth's skeleton that lies in the mask.
        """
        if not (self.marked_in_truth and self.true_in_mask):
            return ratio(0, self.marked + self.true)
        return 2 / (self.marked / self.marked_in_truth + self.true / self.true_in_mask)


def centrelines(
    mask: np.ndarray, truth: np.ndarray, inside: np.ndarray | None = None
) -> Centrelines:
    """Thin both bool (h, w) masks, and count the skeleton pixels that are `inside`.

    Example:
        >>> line = np.eye(5, dtype=bool)
        >>> centrelines(line, line).cl_dice
        1.0
    """
    from jaxvessel_kernels.zhang_suen import skeleton_pixels

    check_masks(truth, mask, truth, inside)
    counts = []
    for own, other in (mask, truth), (truth, mask):
        skeleton = skeleton_pixels(own)
        in_other = other[skeleton] if inside is None else other[skeleton][inside[skeleton]]
        counts += [len(in_other), int(np.count_nonzero(in_other))]
    return Centrelines(*counts)
