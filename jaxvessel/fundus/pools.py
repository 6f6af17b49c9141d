"""Reads the rows of a training run into the pools from which its crops are drawn."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError
from jaxvessel.fundus.examples import LABELS, no_retina_examples, read_example, taught_example
from jaxvessel.fundus.index import Row
from jaxvessel.fundus.recipes import Recipe
from jaxvessel.fundus.segment import Segmenter
from jaxvessel.models import Model
from jaxvessel.parallel import ordered_map
from jaxvessel.training.crops import Pool, make_pool

_log = logging.getLogger(__name__)


def scoring_pool(rows: list[Row], recipe: Recipe, folder: Path) -> Pool:
    """Pool labelled rows with their labels as they were drawn. `folder` takes a nameless file."""
    examples = ordered_map(lambda row: _read(row, recipe), rows, usable_cores())
    return make_pool(zip(examples, _shares(rows, recipe), strict=True), folder)


def training_pool(
    labelled: list[Row], unlabelled: list[Row], recipe: Recipe, teacher: Model | None, folder: Path
) -> tuple[Pool, list[Row], str]:
    """Pool the rows, with the teacher's output mixed into their labels, and pictures of no retina.

    The teacher sees each photograph once, whole and unspoilt, so a degraded crop is taught the
    vessels that were there before. An unlabelled photograph that cannot be used is passed over.

    Returns:
        The pool, the unlabelled rows that are in it, and a digest of the photographs and labels.
    """
    segmenter = Segmenter(teacher) if teacher else None
    rows, used, digest = labelled + unlabelled, [], hashlib.sha256()

    def prepare(row: Row) -> tuple[np.ndarray, np.ndarray] | None:
        has_labels = getattr(row, recipe.target) is not None
        try:
            example = _read(row, recipe)
        except InputError as error:
            if has_labels:
                raise
            _log.warning("Passing over an unlabelled photograph: %s", error)
            return None
        share = recipe.teacher_shares.get(row.dataset, 0.5) if has_labels else 1
        taught = taught_example(example, segmenter, share) if segmenter and share else example
        return example, taught

    def pictures() -> Iterator[tuple[np.ndarray, float]]:
        shares, any_label = _shares(rows, recipe), False
        pairs = ordered_map(prepare, rows, usable_cores())
        for row, share, pair in zip(rows, shares, pairs, strict=True):
            if pair:
                used.append(row)
                any_label = any_label or bool(pair[0][..., LABELS].any())
                # Without the teacher, whose last bits may differ when a run resumes on a GPU.
                digest.update(pair[0].tobytes())
                yield pair[1], share
        if not any_label:
            first = getattr(labelled[0], recipe.target)
            raise InputError(f"{first}: this and every other label picture is black all over")
        if recipe.no_retina_share:
            others = no_retina_examples(recipe.architecture["classes"], recipe.diameter_px)
            yield from ((x, sum(shares) * recipe.no_retina_share / len(others)) for x in others)

    pool = make_pool(pictures(), folder)
    return pool, used[len(labelled) :], digest.hexdigest()


def _read(row: Row, recipe: Recipe) -> np.ndarray:
    return read_example(row, recipe.target, recipe.architecture["classes"], recipe.diameter_px)


def _shares(rows: list[Row], recipe: Recipe) -> list[float]:
    sizes = Counter(row.dataset for row in rows)
    return [recipe.shares.get(row.dataset, 1) / sizes[row.dataset] for row in rows]
