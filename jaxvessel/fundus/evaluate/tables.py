"""Turns counts into rows of scores, for one photograph or for many."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from jaxvessel.files import replace_file
from jaxvessel.fundus.evaluate.scoring import Tally
from jaxvessel.io.tables import encode_csv, markdown

_COUNTED = ("dice", "accuracy", "sensitivity", "specificity", "balanced_accuracy", "kappa")
SCORES = ("roc_auc", "pr_auc", *_COUNTED, "cl_dice", "found", "error")

Scores = dict[str, Any]


def scores(tally: Tally) -> Scores:
    """Compute each of `SCORES` and add the counts. One that is 0/0 or does not apply is None."""
    counts = tally.counts
    values = {name: getattr(counts, name) for name in _COUNTED}
    values |= {"found": tally.found, "error": tally.error}
    if tally.ranking:
        values |= {"roc_auc": tally.ranking.roc_auc, "pr_auc": tally.ranking.pr_auc}
    if tally.centrelines:
        values["cl_dice"] = tally.centrelines.cl_dice
    known = {name: v for name, v in values.items() if v is not None and not math.isnan(v)}
    return {name: known.get(name) for name in SCORES} | vars(counts)


def pooled_scores(total: Tally, rows: Sequence[Scores]) -> Scores:
    """Compute the scores of all pixels together, from the sum of the photographs' tallies."""
    return scores(total) | {name: _mean([row[name] for row in rows]) for name in ("found", "error")}


def mean_scores(rows: Sequence[Scores]) -> Scores:
    """Average each score over the photographs that have it."""
    return {name: _mean([row[name] for row in rows]) for name in SCORES}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass(frozen=True)
class Evaluation:
    """The scores of an evaluation, as lists of dicts.

    Attributes:
        images: A row for each photograph and part.
        pooled: A row for each dataset, group and part, from all its pixels together.
        means: The same rows, as means of the photographs' scores.
    """

    images: list[Scores]
    pooled: list[Scores]
    means: list[Scores]

    @property
    def failures(self) -> dict[str, str]:
        """Return the cause for each photograph that had no prediction and was scored as blank."""
        return {row["image"]: row["reason"] for row in self.images if row["reason"]}

    def score(
        self, dataset: str, part: str = "vessels", group: str = "", *, mean: bool = False
    ) -> Scores:
        """Return one pooled row, or with `mean` one row of means."""
        rows = self.means if mean else self.pooled
        return {(r["dataset"], r["part"], r["group"]): r for r in rows}[dataset, part, group]

    def table(self, *, mean: bool = False) -> str:
        """Return the pooled rows, or the means, as Markdown without the empty columns."""
        rows = self.means if mean else self.pooled
        counts = "images", "failed", "trained_on", "left_out"
        names = "dataset", "group", "part", *counts, "threshold", *SCORES
        header = [name for name in names if {_shown(row[name]) for row in rows} - {"", "0"}]
        return markdown(header, ([_shown(row[name]) for name in header] for row in rows))

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write `images.csv`, `pooled.csv` and `means.csv` into a folder."""
        for name, rows in vars(self).items():
            table = encode_csv([rows[0], *(row.values() for row in rows)])
            replace_file(Path(out, f"{name}.csv"), table)


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
