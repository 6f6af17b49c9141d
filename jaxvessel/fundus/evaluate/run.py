"""Runs an evaluation: it picks the rows, sets the threshold, scores each row and pools them."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxvessel import metrics
from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError, UsageError
from jaxvessel.files import replace_file
from jaxvessel.fundus.evaluate import landmarks, predictors, scoring, tables
from jaxvessel.fundus.evaluate.predictors import Prediction, Predictor
from jaxvessel.fundus.evaluate.selection import groups, has_splits, select, trained_on
from jaxvessel.fundus.index import Row, read_index
from jaxvessel.parallel import ordered_map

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
    precision: str | None = None,
    progress: bool = False,
) -> tables.Evaluation:
    """Score against an index's labels, inside its fields of view, at the photographs' own size.

    A photograph that gets no prediction is scored as blank, and listed in the result's `failures`.
    One that the model was trained on is left out, unless `split` is "train" or "all".

    Args:
        index: The CSV or Excel table that lists photographs and labels.
        model: A shipped model's name, a model file, a `Model` or a `Segmenter`. It finds vessels
            or the disc, and is "default" unless `results` or `observer` is given.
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
        precision: The arithmetic to run the model in. By default it suits the device.
        progress: Show a progress bar.

    Example:
        >>> rows = ["dataset,image,vessels", "mine,photos/left.jpg,results/masks/left.jpg.png"]
        >>> _ = Path("index.csv").write_text("\\n".join(rows))
        >>> evaluate("index.csv", "default").score("mine")["dice"]  # against its own mask
        1.0
    """
    if (model is not None) + (results is not None) + observer > 1:
        raise UsageError("score one thing at a time: a model, a folder or the second observer")
    if not (threshold is None or threshold in _BEST or _is_probability(threshold)):
        raise UsageError(f"the threshold must be between 0 and 1, or one of {', '.join(_BEST)}")
    if erode_px < 0:
        raise UsageError(f"the field's erosion cannot be negative: {erode_px}")
    if precision is not None and (results is not None or observer):
        raise UsageError("a precision applies only to a model that is run here")
    listed = read_index(index)
    rows = select(listed, [datasets] if isinstance(datasets, str) else datasets, split)
    group_of = groups(listed, group_by)
    if results is not None:
        predictor = predictors.from_folder(results, listed)
    elif observer:
        predictor = predictors.from_observer()
    else:
        predictor = predictors.from_model(model or "default", precision)
    if threshold is not None and not predictor.has_probabilities:
        raise UsageError("a threshold needs a model, or a folder made with --probabilities")
    sets = _by_dataset(rows, predictor)
    if not sets:
        raise UsageError(f"{index}: none of the chosen rows has both labels and a result")
    if datasets and (missing := {row.dataset for row in rows} - set(sets)):
        raise UsageError(f"{', '.join(sorted(missing))}: no row has both labels and a result")
    scores_training_rows = (split or "").lower() in ("train", "all")
    if threshold in _BEST and not (scores_training_rows or has_splits(listed)):
        raise UsageError(
            f"{threshold} would be chosen on the very rows that are scored. "
            "Give the index a split column, with train and test rows"
        )
    candidates = [row for members in sets.values() for row in members]
    trained = trained_on(candidates, predictor.training_set, scores_training_rows)
    train = _by_dataset([row for row in listed if row.split == "train" and row.vessels], predictor)
    root = os.path.commonpath([os.path.normpath(row.image.absolute().parent) for row in listed])

    def score_row(row: Row, cut: float | None) -> _Case:
        name = Path(os.path.relpath(row.image, root)).as_posix()
        prediction, labels, reason = _predict(predictor, row, erode_px)
        if cut is not None and prediction.probability is not None:
            prediction.masks["vessels"] = prediction.probability >= np.float32(cut)
        if errors is not None and "vessels" in labels:
            masks = prediction.masks["vessels"], labels["vessels"], labels["inside"]
            replace_file(Path(errors, f"{name}.png"), scoring.error_picture(*masks))
        tallies = scoring.tally(prediction, labels, by_width)
        tallies |= landmarks.tally(row, predictor.parts, prediction, labels)
        head = {"image": name, "status": "failed" if reason else "ok", "reason": reason}
        tail = {"trained_on": row in trained, "precision": prediction.precision}
        scores = {part: head | tables.scores(tally) | tail for part, tally in tallies.items()}
        return _Case(group_of(row), tallies, scores)

    evaluation = tables.Evaluation([], [], [])
    for dataset, members in sets.items():
        scored = [row for row in members if scores_training_rows or row not in trained]
        cut = None if threshold is None or threshold in _BEST else float(threshold)
        if threshold in _BEST and any(row.vessels for row in scored):
            if dataset not in train:
                raise UsageError(f"{dataset}: {threshold} needs train rows with results")
            rank = partial(_rank, predictor, erode_px=erode_px)
            ranks = _map(rank, train[dataset], f"{dataset} threshold" if progress else None)
            cut = metrics.pool(ranks).best_threshold(_BEST[threshold])
        cases = _map(partial(score_row, cut=cut), scored, dataset if progress else None)
        left_out = [group_of(row) for row in members if row in trained and not scores_training_rows]
        cut = predictor.threshold if cut is None else cut
        _add_dataset(evaluation, dataset, cases, left_out, cut)
    return evaluation


class _Case(NamedTuple):
    """The outcome for one photograph: its counts and its scores, by part."""

    group: str
    tallies: dict[str, scoring.Tally]
    scores: dict[str, tables.Scores]


def _is_probability(value: Any) -> bool:
    return not isinstance(value, str) and 0 < value < 1


def _by_dataset(rows: list[Row], predictor: Predictor) -> dict[str, list[Row]]:
    sets = defaultdict(list)
    for row in rows:
        labels = (landmarks.label_of(row, part) for part in predictor.parts)
        if predictor.covers(row) and any(label is not None for label in labels):
            sets[row.dataset].append(row)
    return dict(sets)


def _predict(
    predictor: Predictor, row: Row, erode_px: int
) -> tuple[Prediction, dict[str, Any], str]:
    """Return a row's prediction and labels, and the cause if a blank stands in for a failure."""
    labels = scoring.read_labels(row, predictor.parts, erode_px)
    try:
        prediction = predictor.predict(row)
    except InputError as error:
        _log.warning("Scored as blank: %s: %s", row.image.name, error)
        blank = np.zeros_like(next(iter(labels.values()), np.empty(0, bool)))
        probability = blank.astype(np.float32) if predictor.has_probabilities else None
        return Prediction(dict.fromkeys(labels, blank), probability), labels, str(error)
    found = {f"result ({part})": mask for part, mask in prediction.masks.items()}
    scoring.check_sizes(row.image, labels | found)
    return prediction, labels, ""


def _rank(predictor: Predictor, row: Row, erode_px: int) -> metrics.Ranking:
    prediction, labels, _ = _predict(predictor, row, erode_px)
    assert prediction.probability is not None
    return metrics.ranking(prediction.probability, labels["vessels"], labels["inside"])


def _map(function: Callable[[Row], Any], rows: list[Row], title: str | None) -> Iterator[Any]:
    done = ordered_map(function, rows, min(usable_cores(), _MOST_THREADS))
    quiet = True if title is None else None  # None: shown on a terminal only
    return iter(tqdm(done, title, len(rows), leave=False, unit="image", disable=quiet))


def _add_dataset(
    evaluation: tables.Evaluation,
    dataset: str,
    cases: Iterable[_Case],
    left_out: list[str],
    threshold: float | None,
) -> None:
    """Add the rows of one dataset. `left_out` has the group of each unscored photograph."""
    pools: dict[tuple[str, str], list[tables.Scores]] = defaultdict(list)
    totals: dict[tuple[str, str], scoring.Tally] = defaultdict(scoring.Tally)
    for case in cases:
        for part, tally in case.tallies.items():
            row = {"dataset": dataset, "group": case.group, "part": part} | case.scores[part]
            evaluation.images.append(row)
            for pooled_group in dict.fromkeys(["", case.group]):
                pools[pooled_group, part].append(row)
                totals[pooled_group, part] += tally
    for (group, part), rows in sorted(pools.items(), key=lambda pool: pool[0][0]):
        total = totals[group, part]
        head: tables.Scores = {"dataset": dataset, "group": group, "part": part}
        head["images"] = len(rows)
        head["failed"] = sum(bool(row["reason"]) for row in rows)
        head["threshold"] = threshold if total.ranking and part != "gradable" else None
        tail = {
            "trained_on": sum(row["trained_on"] for row in rows),
            "left_out": left_out.count(group) if group else len(left_out),
            "precision": " and ".join(sorted({row["precision"] for row in rows} - {None})) or None,
        }
        evaluation.pooled.append(head | tables.pooled_scores(total, rows) | tail)
        evaluation.means.append(head | tables.mean_scores(rows) | tail)
