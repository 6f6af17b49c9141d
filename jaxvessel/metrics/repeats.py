"""How well repeated measurements of the same subjects agree."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Repeatability(NamedTuple):
    """The result of `repeatability`. What cannot be estimated is NaN.

    Attributes:
        subjects: How many have two values or more. No other counts.
        values: How many values those have.
        icc: The one-way intraclass correlation of a single value, ICC(1,1).
        icc_low, icc_high: Its 95% confidence interval, from the F distribution.
        within_sd: The pooled standard deviation within a subject.
        cv: The pooled coefficient of variation within a subject, if all values are positive.

    Example:
        >>> repeatability([9, 11, 20], [0, 0, 1])  # one subject is measured twice
        Repeatability(subjects=1, values=2, icc=nan, ..., within_sd=1.414..., cv=0.1414...)
    """

    subjects: int
    values: int
    icc: float = math.nan
    icc_low: float = math.nan
    icc_high: float = math.nan
    within_sd: float = math.nan
    cv: float = math.nan


def repeatability(values: ArrayLike, subjects: ArrayLike) -> Repeatability:
    """Compare the spread within subjects with that between them, by a one-way analysis of variance.

    Args:
        values: (n,) measurements. NaN is left out.
        subjects: (n,): each value's subject, as a whole number from 0. They may have unequal
            numbers of values.

    >>> found = repeatability([9, 11, 19, 21, 29, 31], [0, 0, 1, 1, 2, 2])
    >>> round(found.icc, 3), round(found.within_sd, 3)
    (0.98, 1.414)
    """
    from scipy.special import fdtri

    x, subject = np.asarray(values, float), np.asarray(subjects, np.intp)
    known = np.isfinite(x)
    repeated = known & (np.bincount(subject, known)[subject] > 1)
    x, subject = x[repeated], subject[repeated]
    if not len(x):
        return Repeatability(0, 0)
    counts = np.bincount(subject)
    means = np.bincount(subject, x) / np.maximum(counts, 1)
    n, total = int(np.count_nonzero(counts)), len(x)
    deviations = x - means[subject]
    within = float(np.square(deviations).sum()) / (total - n)
    found = Repeatability(n, total, within_sd=math.sqrt(within))
    if x.min() > 0:
        squares = np.square(deviations / means[subject]).sum()
        found = found._replace(cv=math.sqrt(squares / (total - n)))
    if n < 2 or x.min() == x.max():
        return found
    between = float((counts * np.square(means - x.mean())).sum()) / (n - 1)
    size = (total - float(np.square(counts).sum()) / total) / (n - 1)  # values for each subject
    noises = within * np.array([1, *fdtri(n - 1, total - n, [0.975, 0.025])])
    icc, low, high = ((between - noises) / (between + (size - 1) * noises)).tolist()
    return found._replace(icc=icc, icc_low=low, icc_high=high)
