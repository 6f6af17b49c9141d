"""Scores an output folder against manual tracings."""

import logging
import os
from pathlib import Path

import numpy as np

from jaxvessel.archive import Result, read_record, read_results, storage
from jaxvessel.choroid.agreement import border_agreement
from jaxvessel.choroid.curves import Boundaries, read_tracing
from jaxvessel.choroid.scores import Evaluation
from jaxvessel.errors import InputError, UsageError
from jaxvessel.io.tables import cell, read_table

log = logging.getLogger(__name__)


def holds_choroids(results: str | os.PathLike[str]) -> bool:
    """Tell whether a folder was written by `jaxvessel choroid`."""
    try:
        return read_record(results)["task"] == "choroid"
    except (UsageError, OSError):
        return False


def evaluate_tracings(
    index: str | os.PathLike[str], results: str | os.PathLike[str], split: str | None = None
) -> Evaluation:
    """Score an output folder by a table with the columns `input`, `manual1` and perhaps `manual2`.

    A tracing is a mask, a stack of masks or a CSV of boundaries; its path starts from the table.
    `split` keeps only the rows that have it in their column `split`. Scans that the network was
    trained on are left out, unless it is "train" or "all".

    Example:
        >>> from jaxvessel import choroid_archive
        >>> _ = choroid_archive("scans", "choroids", spacing_um=(3.87, 11.5))
        >>> _ = Path("index.csv").write_text("input,manual1\\neye.png,tracings/eye.png")
        >>> (row,) = evaluate_tracings("index.csv", "choroids").inputs
        >>> row["input"], row["dice"] > 0.9
        ('eye.png', True)
    """
    if not holds_choroids(results):
        raise UsageError(f"{results} was not written by `jaxvessel choroid`")
    table = read_table(index, ["manual1"])
    listed: dict[str, dict[str, str]] = {}
    for line, cells in table.rows:
        name = cell(cells, "input", "image").replace("\\", "/")
        if not name or name in listed:
            raise InputError(f"{index}, line {line}: each row needs an `input` of its own")
        listed[name] = cells
    if split not in (None, "all"):
        listed = {name: c for name, c in listed.items() if cell(c, "split").lower() == split}
        if not listed:
            raise UsageError(f"{index}: no row has the split {split}")
    found = {result.name: result for result in read_results(results) if result.name in listed}
    known = {name for name, result in found.items() if result.row.get("trained_on")}
    if known and split not in ("train", "all"):
        if len(known) == len(listed):
            raise UsageError(
                f"the network was trained on every scan in {index}, so the scores would flatter "
                "it. Trace other eyes, or score these anyway with --split all"
            )
        log.warning(
            "Left out %d of %d scans, which the network was trained on", *map(len, (known, listed))
        )
        listed = {name: cells for name, cells in listed.items() if name not in known}
    units = {"um" if r.row["axial_um"] else "px" for r in found.values() if r.status == "ok"}
    if len(units) > 1:
        raise UsageError("some of the inputs have a spacing and some have none: score them apart")

    evaluation, folder = (
        Evaluation(units.pop() if units else "um"),
        storage.Folder(storage.locate(results)),
    )
    for name, cells in listed.items():
        try:
            if name not in found or found[name].reason:
                raise InputError(
                    found[name].reason if name in found else f"not an input in {results}"
                )
            paths = (cell(cells, column).replace("\\", "/") for column in ("manual1", "manual2"))
            _score(evaluation, found[name], folder, [Path(index).parent / p for p in paths if p])
        except (InputError, OSError) as error:
            log.warning("failed: %s: %s", name, error)
            evaluation.failures.append((name, str(error)))
    if not evaluation.inputs:
        first = "".join(f" ({name}: {cause})" for name, cause in evaluation.failures[:1])
        raise InputError(f"{index}: no input could be scored{first}")
    return evaluation


def _score(
    evaluation: Evaluation, result: Result, folder: storage.Folder, paths: list[Path]
) -> None:
    row = result.row
    shape, axial_um = (row["scans"], row["rows"], row["columns"]), row["axial_um"] or 1
    own = f"boundaries/{result.name}.csv"
    auto = Boundaries.from_csv(storage.read_file(folder.path(own)), own, shape[::2])
    manual = [read_tracing(path, shape) for path in paths]
    if not manual:
        raise InputError("no tracing is listed")
    mean = Boundaries(np.mean([m.inner for m in manual], 0), np.mean([m.outer for m in manual], 0))
    traced = np.isfinite(mean.outer - mean.inner)
    if not traced.any():
        raise InputError("no column is traced in every tracing")

    pairs = {"auto": (auto, mean)} | ({"ref": (manual[0], manual[1])} if manual[1:] else {})
    for pair, curves in pairs.items():
        # Where graders start and stop is their choice, and no disagreement.
        kept = [[np.where(traced, c, np.nan) for c in (b.inner, b.outer)] for b in curves]
        about = {"input": result.name, "pair": pair, "unit": evaluation.unit}
        whole = border_agreement(Boundaries(*kept[0]), Boundaries(*kept[1]), axial_um)
        evaluation.inputs.append(about | whole._asdict())
        for i in np.flatnonzero(traced.any(1)):
            a, b = (Boundaries(inner[i], outer[i]) for inner, outer in kept)
            evaluation.scans.append(
                about | {"scan": i} | border_agreement(a, b, axial_um)._asdict()
            )

    shared = traced & np.isfinite(auto.outer)
    spacing = [row[name] for name in ("axial_um", "lateral_um", "between_scans_um")]
    if all(spacing) and shared.any():
        volumes = [
            (b.outer - b.inner)[shared].sum(dtype=float) * np.prod(spacing) / 1e9
            for b in (auto, *manual)
        ]
        named = dict(
            zip(("auto_mm3", "manual1_mm3", "manual2_mm3"), [*volumes, np.nan], strict=False)
        )
        evaluation.volumes.append({"input": result.name, "share_of_scan": shared.mean(), **named})
