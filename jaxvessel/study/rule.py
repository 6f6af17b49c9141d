"""The rules that make one value of a participant's eyes and repeats."""

from dataclasses import dataclass

import numpy as np

from jaxvessel.errors import UsageError
from jaxvessel.study.participants import SIDES
from jaxvessel.study.run import SAME_SCALE, Run

# Each rule, as the methods state it.
REPEATS = {
    "mean": "repeated {noun}s of an eye were averaged",
    "best": "of repeated {noun}s of an eye, the best was taken",
}
EYES = {
    "mean": "the two eyes were averaged, or the one that was usable taken",
    "best": "the eye with the best {noun} was taken",
    "right": "the right eye was taken, or the left if the right was not usable",
    "left": "the left eye was taken, or the right if the left was not usable",
    "right-only": "only the right eye was taken",
    "left-only": "only the left eye was taken",
}
_FEWEST_TO_TELL = 3  # values that two inputs must share to be taken for the same file


@dataclass(frozen=True)
class Rule:
    """A key of `EYES` and one of `REPEATS`."""

    eyes: str
    repeats: str

    def __post_init__(self) -> None:
        for option, rule, known in ("eyes", self.eyes, EYES), ("repeats", self.repeats, REPEATS):
            if rule not in known:
                raise UsageError(f"--{option} must be one of {', '.join(known)}, not {rule!r}")

    def choose(self, eyes: np.ndarray, ranks: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """Return which of the usable inputs count, given each one's eye and rank."""
        rows, sides = np.divmod(eyes, len(SIDES))
        chosen = usable & (ranks == least(ranks, eyes, usable) if self.repeats == "best" else True)
        if self.eyes == "mean":
            return chosen
        if self.eyes == "best":
            return chosen & (least(ranks, eyes, usable) == least(ranks, rows, usable))
        order = np.where(sides == SIDES.index(self.eyes[0].upper()), -1, sides)
        return chosen & (order == (-1 if "only" in self.eyes else least(order, rows, usable)))


def least(values: np.ndarray, groups: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return for each input the least of the whole `values` in its group, over those `among`."""
    found = np.full(groups.max(initial=0) + 1, np.iinfo(np.intp).max)
    np.minimum.at(found, groups[among], values[among])
    return found[groups.clip(0)]


def rank_inputs(run: Run) -> np.ndarray:
    """Return each input's place from the best: corrected, then by the rank column, then by name."""
    scores = np.nan_to_num(run.numbers(run.protocol.rank_column), nan=-np.inf)
    corrected = run.matches({run.protocol.corrected_column: "true"})
    return np.lexsort([-scores, ~corrected]).argsort()


def duplicates(run: Run, eyes: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Return which inputs have the very numbers of an earlier one of the same eye.

    A file that was exported or listed twice would pass for a perfect repeat.
    """
    marks, filled = eyes.astype(np.uint64), np.zeros(len(run), int)
    for column in run.measurements:
        known = ~np.isnan(values := run.numbers(column))
        marks = (marks ^ marks >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
        marks += np.where(known, values, 0).view(np.uint64)
        filled += known & (run.columns[column]["kind"] == "float")
    found = usable & (filled >= _FEWEST_TO_TELL)
    found[np.flatnonzero(found)[np.unique(marks[found], return_index=True)[1]]] = False
    return found


def at_scale_of_best(run: Run, rows: np.ndarray, ranks: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Return which inputs that are used have pixels of the same size as the best of their row."""
    scales = run.numbers(run.protocol.scale_column)
    best = ranks.argsort()[np.where(used, least(ranks, rows, used), ranks)]
    return used & ~(abs(scales - scales[best]) > SAME_SCALE * scales[best])


def group_means(values: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    """Return the mean of each of `size` groups, without the NaN. It is NaN if there is no other."""
    known = ~np.isnan(values)
    counts = np.bincount(groups, known, size)
    return np.bincount(groups, np.where(known, values, 0), size) / np.where(counts, counts, np.nan)


def eye_means(values: np.ndarray, eyes: np.ndarray, among: np.ndarray, rows: int) -> np.ndarray:
    """Return (rows, sides): the mean over those of each eye's inputs that are `among`."""
    return group_means(values[among], eyes[among], rows * len(SIDES)).reshape(rows, len(SIDES))
