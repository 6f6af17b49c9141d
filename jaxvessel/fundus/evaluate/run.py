"""The evaluation: picks the rows, sets the threshold, scores and pools."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxvessel import metrics
from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError, UsageError
from jaxvessel.files import replace_file
from jaxvessel.fundus.evaluate import answers, scoring, tables
from jaxvessel.fundus.evaluate.answers import Answer, Examinee
from jaxvessel.fundus.index import Row, read_index
from jaxvessel.io.tables import cell, find_column, read_table

_BEST: dict[Any, Any] = {"best-accuracy": "accuracy", "best-dice": "dice"}
_MOST_THREADS = 8  # Each holds several maps at the photograph's full size.
_log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def evaluate(
    index: PathLike,
    model: Any = None,
    *,
    results: PathLike | None = None,
    observer: bool = False,
    datasets: Sequence[str] | str = (),
    split: str | None = None,
    threshold: float | str | None = None,
    erode_px: int = 0,
    by_width: bool = False,
    group_by: PathLike | None = None,
    errors: PathLike | None = None,
    progress: bool = False,
) -> tables.Evaluation:
    """Score against an index's labels, inside its fields of view, at the photographs' own size.

    A photograph that got no answer is scored as blank, and listed in the result's `failures`.

    Args:
        index: The CSV that lists photographs and labels.
        model: A shipped model's name, a model file, a `Model` or a `Segmenter`. It is "default"
            unless `results` or `observer` is given.
        results: Score this output folder, or folder of masks, instead.
        observer: Score the `vessels2` labels instead.
        datasets: Only these. By default, all that can be scored.
        split: Only these rows, or "all". By default "test", or all if there is no such column.
        threshold: A probability, or "best-dice" or "best-accuracy" to choose one for each dataset
            on its train rows.
        erode_px: Leave out this margin of the field. 13 keeps the centres of whole 27x27 patches.
        by_width: Also score capillaries and thick vessels apart.
        group_by: Also pool by this column of the index, or by this CSV list of images.
        errors: A folder for pictures of the false positives and false negatives.
        progress: Show a progress bar.
    """
    if (model is not None) + (results is not None) + observer > 1:
        raise UsageError("score one thing at a time: a model, a folder or the second observer")
    if not (threshold is None or threshold in _BEST or _is_probability(threshold)):
        raise UsageError(f"the threshold must be between 0 and 1, or one of {', '.join(_BEST)}")
    if erode_px < 0:
        raise UsageError(f"the field's erosion cannot be negative: {erode_px}")
    listed = read_index(index)
    rows = _select(listed, [datasets] if isinstance(datasets, str) else datasets, split)
    group_of = groups(listed, group_by)
    if results is not None:
        examinee = answers.from_folder(results, listed)
    else:
        examinee = answers.from_observer() if observer else answers.from_model(model or "default")
    if threshold is not None and not examinee.ranks:
        raise UsageError("a threshold needs a model, or a folder made with --probabilities")
    sets = _by_dataset(rows, examinee)
    if not sets:
        raise UsageError(f"{index}: none of the chosen rows has both labels and a result")
    if datasets and (missing := {row.dataset for row in rows} - set(sets)):
        raise UsageError(f"{', '.join(sorted(missing))}: no row has both labels and a result")
    train = _by_dataset([row for row in listed if row.split == "train" and row.vessels], examinee)
    root = os.path.commonpath([os.path.normpath(row.image.absolute().parent) for row in listed])
    name_of = lambda row: Path(os.path.relpath(row.image, root)).as_posix()  # noqa: E731

    def examine(row: Row, cut: float | None) -> tuple[dict[str, scoring.Tally], str]:
        answer, labels, reason = _answer(examinee, row, erode_px)
        if cut is not None and answer.probability is not None:
            answer.masks["vessels"] = answer.probability >= np.float32(cut)
        if errors is not None and row.vessels:
            masks = answer.masks["vessels"], labels["vessels"], labels["inside"]
            replace_file(Path(errors, f"{name_of(row)}.png"), scoring.error_picture(*masks))
        return scoring.tally(answer, labels, by_width), reason

    evaluation = tables.Evaluation([], [], [])
    for dataset, members in sets.items():
        cut = None if threshold is None or threshold in _BEST else float(threshold)
        if threshold in _BEST and any(row.vessels for row in members):
            if dataset not in train:
                raise UsageError(f"{dataset}: {threshold} needs train rows with results")
            rank = partial(_rank, examinee, erode_px=erode_px)
            ranks = _map(rank, train[dataset], f"{dataset} threshold" if progress else None)
            cut = metrics.pool(ranks).best_threshold(_BEST[threshold])
        outcomes = _map(partial(examine, cut=cut), members, dataset if progress else None)
        cases = [
            (name_of(row), group_of(row), tallies, reason)
            for row, (tallies, reason) in zip(members, outcomes, strict=True)
        ]
        _add_dataset(evaluation, dataset, cases, examinee.threshold if cut is None else cut)
    return evaluation


def _is_probability(value: Any) -> bool:
    return not isinstance(value, str) and 0 < value < 1


def _select(listed: list[Row], datasets: Sequence[str], split: str | None) -> list[Row]:
    known = {row.dataset.lower(): row.dataset for row in listed}
    for name in datasets:
        if name.lower() not in known:
            raise UsageError(f"the index has no dataset {name!r}, only {', '.join(known.values())}")
    if split is None:
        split = "test" if any(cell(row.cells, "split") for row in listed) else "all"
    splits = dict.fromkeys(row.split for row in listed)
    if split.lower() not in (*splits, "all"):
        raise UsageError(f"the index has no {split} rows; its splits are: {', '.join(splits)}")
    wanted = {name.lower() for name in datasets} or set(known)
    return [r for r in listed if r.dataset.lower() in wanted and split.lower() in (r.split, "all")]


def _by_dataset(rows: list[Row], examinee: Examinee) -> dict[str, list[Row]]:
    sets = defaultdict(list)
    for row in rows:
        if examinee.covers(row) and any(getattr(row, part) for part in examinee.parts):
            sets[row.dataset].append(row)
    return dict(sets)


def groups(listed: list[Row], group_by: PathLike | None) -> Callable[[Row], str]:
    """A function from a row to its group, by a column of the index or by a list of images."""
    if group_by is None:
        return lambda row: ""
    text = os.fspath(group_by)
    if any(find_column(list(row.cells), text) for row in listed[:1]):
        return lambda row: cell(row.cells, text) or "other"
    if not Path(text).is_file():
        raise UsageError(f"{text}: not a column of the index, and not a file")
    images = defaultdict(set)
    for row in listed:
        for ending in answers.path_endings(row.image):
            images[ending].add(row.image)
    assigned: dict[Path, str] = {}
    for line, cells in read_table(text, ["image"]).rows:
        name = cell(cells, "image").replace("\\", "/")
        if len(images[name]) != 1:
            problem = "fits several photographs of" if images[name] else "is not in"
            raise InputError(f"{text}, line {line}: {name!r} {problem} the index")
        has_groups = find_column(list(cells), "group")
        group = (cell(cells, "group") or "other") if has_groups else Path(text).stem
        if assigned.setdefault(next(iter(images[name])), group) != group:
            raise InputError(f"{text}, line {line}: {name!r} is in two groups")
    return lambda row: assigned.get(row.image, "other")


def _answer(examinee: Examinee, row: Row, erode_px: int) -> tuple[Answer, dict[str, Any], str]:
    """The answer, the labels, and the cause if the answer is a blank that stands for a failure."""
    labels = scoring.read_labels(row, examinee.parts, erode_px)
    try:
        answer = examinee.answer(row)
    except InputError as error:
        _log.warning("Scored as blank: %s: %s", row.image.name, error)
        blank = np.zeros_like(next(iter(labels.values())))
        probability = blank.astype(np.float32) if examinee.ranks else None
        return Answer(dict.fromkeys(labels, blank), probability), labels, str(error)
    found = {f"result ({part})": mask for part, mask in answer.masks.items()}
    scoring.check_sizes(row.image, labels | found)
    return answer, labels, ""


def _rank(examinee: Examinee, row: Row, erode_px: int) -> metrics.Ranking:
    answer, labels, _ = _answer(examinee, row, erode_px)
    assert answer.probability is not None
    return metrics.ranking(answer.probability, labels["vessels"], labels["inside"])


def _map(function: Callable[[Row], Any], rows: list[Row], title: str | None) -> list[Any]:
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
        done = threads.map(function, rows)
        quiet = True if title is None else None  # None: shown on a terminal only
        return list(tqdm(done, title, len(rows), leave=False, unit="image", disable=quiet))


def _add_dataset(
    evaluation: tables.Evaluation,
    dataset: str,
    cases: list[tuple[str, str, dict[str, scoring.Tally], str]],
    threshold: float | None,
) -> None:
    """Add the rows of one dataset, from each photograph's name, group, tallies and failure."""
    pools = defaultdict(list)
    for name, group, tallies, reason in cases:
        for part, tally in tallies.items():
            row = {"dataset": dataset, "group": group, "part": part, "image": name}
            row |= {"status": "failed" if reason else "ok", "reason": reason} | tables.scores(tally)
            evaluation.images.append(row)
            for pooled_group in dict.fromkeys(["", group]):
                pools[pooled_group, part].append((tally, row))
    for (group, part), members in sorted(pools.items(), key=lambda pool: pool[0][0]):
        pooled, rows = zip(*members, strict=True)
        head = {"dataset": dataset, "group": group, "part": part, "images": len(rows)}
        head["failed"] = sum(bool(row["reason"]) for row in rows)
        head["threshold"] = threshold if pooled[0].ranking else None
        evaluation.pooled.append(head | tables.pooled_scores(pooled))
        evaluation.means.append(head | tables.mean_scores(rows))
