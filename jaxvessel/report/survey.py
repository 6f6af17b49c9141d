"""Goes through the results once, and keeps only what the page needs."""

import posixpath
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxvessel.archive import Result
from jaxvessel.archive.inputs.lists import NO_PATH

_EXAMPLES = 20  # Names kept for each cause of failure
_NUMBER = re.compile(r"(?<![\w-])(?<!JPEG )\d(?:[\d,.x]*\d)?(?![\w-])")


@dataclass
class Survey:
    """Counts over all inputs, and the numbers of those that are ok."""

    names: list[str] = field(default_factory=list)
    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # By name; NaN where empty
    texts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    flagged: int | None = None  # None if the task has no flags
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    folders: Counter[tuple[str, str]] = field(default_factory=Counter)  # By folder and status
    cells: dict[str, list[Any]] = field(default_factory=dict)  # Of all inputs, for the flow


def take_survey(
    results: Iterable[Result], columns: Sequence[dict[str, Any]], whole: Collection[str]
) -> Survey:
    """Go through the results once. The columns in `whole` are kept cell by cell."""
    numeric = [column["name"] for column in columns if column["kind"] in ("float", "int")]
    textual = [column["name"] for column in columns if column["name"] not in numeric]
    flags = [name for name in textual if name.endswith("flags")]
    survey, values, flagged = Survey(), array("f"), 0
    kept: dict[str, list[Any]] = {c["name"]: [] for c in columns if c["name"] in whole}
    survey.cells = {"input": [], "status": [], "reason": []} | kept
    for result in results:
        for cells, text in zip(survey.cells.values(), result[:3], strict=False):
            cells.append(text)
        for name, cells in kept.items():
            cells.append(result.row[name])
        folder = result.name.rpartition("/")[0]
        if result.reason != NO_PATH:  # such a row is named after its list and lies in no folder
            survey.folders[folder, result.status] += 1
        if result.reason:
            # What is in brackets, and numbers, differ from file to file.
            cause = _NUMBER.sub("N", result.reason.replace(result.name, "…").split(" (")[0])
            survey.causes[cause] += 1
            if len(survey.examples[cause]) < _EXAMPLES:
                survey.examples[cause].append((result.name, result.reason))
            continue
        row = result.row
        survey.names.append(result.name)
        values.extend([np.nan if row[name] is None else row[name] for name in numeric])
        if any(row[name] for name in flags):
            flagged += 1
            survey.folders[folder, "flagged"] += 1
        for name in textual:
            if row[name] not in (None, ""):
                items = _NUMBER.sub("N", str(row[name])).split(";")
                survey.texts[name].update({item.strip() for item in items})
    table = np.frombuffer(values, np.float32).reshape(len(survey.names), len(numeric))
    survey.numbers = dict(zip(numeric, table.T, strict=True))
    survey.flagged = flagged if flags else None
    return survey


def top_folders(survey: Survey) -> dict[str, Counter[str]]:
    """Count by status the inputs of each folder, at the first level where their paths part."""
    shared = posixpath.commonpath([folder for folder, _ in survey.folders] or [""])
    tops: dict[str, Counter[str]] = defaultdict(Counter)
    for (folder, status), count in survey.folders.items():
        tops[folder[len(shared) :].lstrip("/").partition("/")[0]][status] += count
    return tops


def worst(
    survey: Survey, count: int, by: str | None, not_ranked: Sequence[str]
) -> list[tuple[int, str]]:
    """Return places in `survey.names`, each with the column that puts it among the worst.

    These are the lowest values of `by`, or with none the values farthest from their median.
    """
    if by is not None:
        order = np.argsort(np.nan_to_num(survey.numbers[by], nan=-np.inf), kind="stable")
        return [(int(place), by) for place in order[:count]]
    oddness, columns = np.zeros(len(survey.names)), np.zeros(len(survey.names), int)
    for number, (name, values) in enumerate(survey.numbers.items()):
        if name in not_ranked or np.isnan(values).all():
            continue
        distance = np.abs(values - np.nanmedian(values))
        if spread := np.nanmedian(distance):
            farther = distance / spread > oddness
            oddness[farther], columns[farther] = distance[farther] / spread, number
    names, order = list(survey.numbers), np.argsort(-oddness, kind="stable")[:count]
    return [(int(place), names[columns[place]]) for place in order if oddness[place]]
