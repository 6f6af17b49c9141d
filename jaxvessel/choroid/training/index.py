"""Trains the choroid network on users' tracings, from a table or from two folders."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvessel.choroid.agreement import border_agreement
from jaxvessel.choroid.curves import Boundaries, read_tracing
from jaxvessel.choroid.model import load_choroid_model, scan_digests
from jaxvessel.choroid.read import read_scan
from jaxvessel.choroid.scan import Options, Scan
from jaxvessel.errors import InputError, UsageError
from jaxvessel.files import local_path
from jaxvessel.io.tables import cell, parse_number, read_table
from jaxvessel.models import Model, save_model

_FINE_TUNING: dict[str, Any] = {"steps": 600, "learning_rate": 7e-4}
_THICKEST_UM = 1000
_log = logging.getLogger(__name__)


class TracedScan(NamedTuple):
    """One row of the index, reduced to the B-scans that are traced."""

    scan: Scan
    tracing: Boundaries
    subject: str


def train_choroid(
    index: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    start_from: str | os.PathLike[str] | Model | None = None,
    datasets: Sequence[str] | None = None,
    validation_share: float = 0.1,
    seed: int = 0,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    progress: bool = True,
) -> Model:
    """Train or fine-tune a choroid network, write it to `out` and return it. A rerun resumes.

    The index has the columns `image` and `choroid` (a tracing), and perhaps `axial_um`,
    `lateral_um`, `subject`, `dataset` and `split`. Or it is a folder of pictures, and `labels`
    a folder of masks that are named after them. Whole subjects are held back for validation.

    Example:
        >>> brief = {"start_from": "choroid", "steps": 1, "batch_size": 1, "progress": False}
        >>> train_choroid("scans", "mine.safetensors", labels="tracings", **brief).about["b_scans"]
        1
    """
    from jaxvessel.choroid.locate import locate  # These need JAX.
    from jaxvessel.choroid.training.examples import examples_from_tracing
    from jaxvessel.choroid.training.fit import Recipe, fit_network

    out = local_path(out)
    if out.is_dir():
        raise UsageError(f"{out} is a folder; name the model file to write")
    if not 0 <= validation_share < 1:
        raise UsageError(f"the validation share is from 0 to under 1, not {validation_share:g}")
    given: dict[str, Any] = {
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if wrong := [name for name, value in given.items() if not value > 0]:
        raise UsageError(f"{wrong[0]} must be over 0, not {given[wrong[0]]}")
    start = None if start_from is None else load_choroid_model(start_from)
    recipe = Recipe(**((_FINE_TUNING if start else {}) | given), seed=seed)

    if (labels is not None) != Path(index).is_dir():
        raise UsageError("give a table of scans and tracings, or two folders: SCANS --labels MASKS")
    rows = _read_index(Path(index), datasets) if labels is None else _read_folders(index, labels)
    subjects = sorted({row.subject for row in rows})
    count = min(
        max(round(validation_share * len(subjects)), validation_share > 0), len(subjects) - 1
    )
    held_back = set(np.random.default_rng(seed).permutation(subjects)[:count])
    validation = [row for row in rows if row.subject in held_back]
    # Tracings say nothing of the surface, the nerve head or the fovea, so a model labels those.
    guide = start or load_choroid_model("choroid")
    training = [row for row in rows if row.subject not in held_back]
    examples = [e for row in training for e in examples_from_tracing(row.scan, row.tracing, guide)]
    trained_on = {digest for row in training for digest in scan_digests(row.scan.pixels)}
    trained_on.update(start.about.get("scan_digests", ()) if start else ())
    _log.info(
        "Training on %d B-scans; %d of %d subjects are held back",
        len(examples),
        count,
        len(subjects),
    )

    def validate(model: Model) -> dict[str, float]:
        scores = []
        for row in validation:
            try:
                found = locate(row.scan, Options(), model).boundaries
                scores.append(border_agreement(found, row.tracing).dice)
            except InputError:  # A young network finds no retina.
                scores.append(0)
        return {"dice": float(np.mean(scores))} if scores else {}

    if start and validation:
        _log.info("Before fine-tuning: dice %.4f", validate(start)["dice"])
    out.parent.mkdir(parents=True, exist_ok=True)
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    model = fit_network(
        examples,
        [1.0] * len(examples),
        recipe,
        start=start,
        about={
            "b_scans": len(examples),
            "start_from": start and start.checksum,
            "scan_digests": sorted(trained_on),
        },
        checkpoint=checkpoint,
        validate=validate,
        progress=progress,
    )
    save_model(model, out)
    checkpoint.unlink()
    return model


def _read_index(index: Path, datasets: Sequence[str] | None) -> list[TracedScan]:
    """Read the traced rows of the wanted sets whose split is train or empty."""
    table, rows = read_table(index, ["choroid", "manual1"]), []
    for line, cells in table.rows:
        if cell(cells, "split").lower() not in ("", "train") or not cell(cells, table.key):
            continue
        if datasets and cell(cells, "dataset") not in datasets:
            continue
        where = f"{index}, line {line}"
        if not (image := cell(cells, "image", "input")):
            raise InputError(f"{where}: the column `image` is empty or missing")
        paths = [index.parent / p.replace("\\", "/") for p in (image, cell(cells, table.key))]
        axial_um, lateral_um = (
            parse_number(cell(cells, name), f"{where}: {name}", table.decimal_comma)
            for name in ("axial_um", "lateral_um")
        )
        try:
            traced = _read_traced(paths[0], paths[1], axial_um, lateral_um)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        rows.append(TracedScan(*traced, cell(cells, "subject") or image))
    if not rows:
        raise InputError(f"{index}: no row has a tracing to train on")
    return rows


def _read_folders(scans: str | os.PathLike[str], masks: str | os.PathLike[str]) -> list[TracedScan]:
    """Read each picture with the mask that is named after it, as a subject of its own."""
    from jaxvessel.training.pairs import pair_files

    return [TracedScan(*_read_traced(*pair), str(pair[0])) for pair in pair_files(scans, masks)]


def _read_traced(
    image: Path, labels: Path, axial_um: float | None = None, lateral_um: float | None = None
) -> tuple[Scan, Boundaries]:
    """Read a scan and its tracing, and keep the B-scans that are traced."""
    scan = read_scan(image)
    tracing = read_tracing(labels, scan.pixels.shape)
    spacing_um = axial_um or scan.spacing_um[0], lateral_um or scan.spacing_um[1], None
    thickness = tracing.outer - tracing.inner
    if not (traced := np.isfinite(thickness).any(1)).any():
        raise InputError(f"{labels} traces no column")
    scan = Scan(scan.pixels[traced], spacing_um, name=str(image))
    if notes := Options().applied_to(scan).notes:
        raise InputError(f"{image}: {notes[0]}. Give axial_um and lateral_um in microns")
    thickness = np.nanmedian(thickness)
    if thickness * (spacing_um[0] or 0) > _THICKEST_UM or thickness > 0.9 * scan.pixels.shape[1]:
        raise InputError(f"{labels} is too thick for a choroid. A mask must be white on black")
    return scan, Boundaries(tracing.inner[traced], tracing.outer[traced])
