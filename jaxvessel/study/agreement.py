"""Agreement between repeats of an eye, and between a participant's eyes."""

from typing import Any

import numpy as np

from jaxvessel.metrics import Repeatability, repeatability
from jaxvessel.study.participants import SIDES
from jaxvessel.study.rule import eye_means
from jaxvessel.study.run import SAME_SCALE, Run

COMPARISONS = {
    "repeats": "repeats of an eye",
    "eyes": "left and right eyes",
    "unknown_eye": "{noun}s whose eye is not known",
}
HEADER = ("comparison", "column", *Repeatability._fields, "right_minus_left")


def at_commonest_scale(run: Run, among: np.ndarray) -> np.ndarray:
    """Return which of some inputs have pixels of the size that most of them have."""
    scales = run.numbers(run.protocol.scale_column)
    if not len(known := np.sort(scales[among & ~np.isnan(scales)])):
        return among
    low, high = known * (1 - SAME_SCALE), known * (1 + SAME_SCALE)
    most = (known.searchsorted(high, "right") - known.searchsorted(low)).argmax()
    return among & (low[most] <= scales) & (scales <= high[most])


def scales_differ(run: Run, among: np.ndarray) -> bool:
    """Say whether some inputs have a main measurement in pixels of more than one size."""
    in_pixels = any(map(run.in_pixels, run.main))
    return in_pixels and bool((at_commonest_scale(run, among) != among).any())


def agreement(run: Run, eyes: np.ndarray, usable: np.ndarray, rows: int) -> list[dict[str, Any]]:
    """Return a record with the keys in `HEADER` for each comparison and column that has pairs."""
    views = run.texts(run.protocol.view_column)
    subjects = np.unique(eyes * len(views.values) + views.places, return_inverse=True)[1]
    repeated = usable & (np.bincount(subjects, usable)[subjects] > 1)
    unknown = eyes % len(SIDES) == SIDES.index(None)
    # Differences between cameras would pass for differences between people, and raise the ICC.
    comparable = at_commonest_scale(run, usable)
    found: dict[str, list[tuple[str, Repeatability, float]]] = {name: [] for name in COMPARISONS}
    for column in run.measurements:
        values, among = run.numbers(column), comparable if run.in_pixels(column) else usable
        for name, which in ("repeats", ~unknown), ("unknown_eye", unknown):
            which = which & among & repeated
            found[name].append((column, repeatability(values[which], subjects[which]), np.nan))
        left, right = eye_means(values, eyes, among, rows).T[:2]
        if (both := ~np.isnan(left + right)).any():
            left, right = left[both], right[both]
            paired = repeatability(np.append(left, right), np.tile(np.arange(len(left)), 2))
            found["eyes"].append((column, paired, float((right - left).mean())))
    return [
        dict(zip(HEADER, (name, column, *result, difference), strict=True))
        for name, results in found.items()
        for column, result, difference in results
        if result.subjects
    ]
