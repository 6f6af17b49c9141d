"""Scores an output folder against manual tracings."""

import csv
import io
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxvessel.archive import Result, read_record, read_results, storage
from jaxvessel.choroid.agreement import (
    BorderAgreement,
    VolumeAgreement,
    border_agreement,
    volume_agreement,
)
from jaxvessel.choroid.curves import Boundaries
from jaxvessel.errors import InputError, UsageError
from jaxvessel.io import read_stack
from jaxvessel.io.tables import as_text, cell, read_table
from jaxvessel.models.file import replace_file

log = logging.getLogger(__name__)

Row = dict[str, Any]
PAIRS = {"auto": "algorithm against the tracings", "ref": "one tracing against the other"}
_IN_UM = BorderAgreement._fields[2:8] + BorderAgreement._fields[10:]


@dataclass
class Evaluation:
    """`inputs` and `scans` have a row for each input or traced B-scan, and each of `PAIRS`."""

    unit: str = "um"
    inputs: list[Row] = field(default_factory=list)
    scans: list[Row] = field(default_factory=list)
    volumes: list[Row] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)

    @property
    def volume_agreement(self) -> VolumeAgreement | None:
        """Over the rasters. The measures that need two tracings need them of every one."""
        if not self.volumes:
            return None
        auto, first, second = (
            [v[f"{k}_mm3"] for v in self.volumes] for k in ("auto", "manual1", "manual2")
        )
        return volume_agreement(auto, first, None if np.isnan(second).any() else second)

    def table(self) -> str:
        """Markdown: the mean and SD over B-scans of each measure, then the volume measures."""
        groups = {pair: [row for row in self.scans if row["pair"] == pair] for pair in PAIRS}
        groups = {pair: rows for pair, rows in groups.items() if rows}
        lines = [["measure", *(PAIRS[pair] for pair in groups)], ["---"] * (len(groups) + 1)]
        lines.append(["B-scans", *(str(len(rows)) for rows in groups.values())])
        for name in BorderAgreement._fields:
            label, digits = (f"{name} ({self.unit})", 1) if name in _IN_UM else (name, 4)
            lines.append(
                [label, *(_spread([r[name] for r in rows], digits) for rows in groups.values())]
            )
        if found := self.volume_agreement:
            for name, label, scale in [
                ("mavd", "MAVD (mm3)", 1),
                ("mravd", "MRAVD (%)", 100),
                ("qmavd", "QMAVD", 1),
            ]:
                values = [getattr(found, name), getattr(found, f"{name}_ref", np.nan)]
                lines.append([label, *(_spread([scale * v], 4) for v in values[: len(groups)])])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the three tables, the failures and the Bland-Altman plot into a folder."""
        volumes = [dict(row) for row in self.volumes]
        if found := self.volume_agreement:
            for i, row in enumerate(volumes):
                row |= {
                    k: getattr(found, k)[i] for k in ("avd", "ravd", "avd_ref", "ravd_ref", "qavd")
                }
            overall = {k: v for k, v in vars(found).items() if np.ndim(v) == 0}
            volumes.append({"input": "(all)", **overall})
        failures = [{"input": name, "reason": reason} for name, reason in self.failures]
        tables = {
            "inputs": self.inputs,
            "scans": self.scans,
            "volumes": volumes,
            "failures": failures,
        }
        for name, rows in tables.items():
            replace_file(Path(out, f"agreement_{name}.csv"), _csv(rows))
        replace_file(Path(out, "bland_altman.png"), _bland_altman(self.scans, self.unit))


def holds_choroids(results: str | os.PathLike[str]) -> bool:
    """Whether a folder was written by `jaxvessel choroid`."""
    try:
        return read_record(results)["task"] == "choroid"
    except (UsageError, OSError):
        return False


def evaluate_tracings(index: str | os.PathLike[str], results: str | os.PathLike[str]) -> Evaluation:
    """Score an output folder by a table with the columns `input`, `manual1` and perhaps `manual2`.

    A tracing is a mask, a stack of masks or a CSV of boundaries; its path starts from the table.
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
    found = {result.name: result for result in read_results(results) if result.name in listed}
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
        raise InputError(f"{index}: no input could be scored")
    return evaluation


def _score(
    evaluation: Evaluation, result: Result, folder: storage.Folder, paths: list[Path]
) -> None:
    row = result.row
    shape, axial_um = (row["scans"], row["rows"], row["columns"]), row["axial_um"] or 1
    own = f"boundaries/{result.name}.csv"
    auto = Boundaries.from_csv(storage.read_file(folder.path(own)), own, shape[::2])
    manual = [_read_tracing(path, shape) for path in paths]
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


def _read_tracing(path: Path, shape: tuple[int, int, int]) -> Boundaries:
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return Boundaries.from_csv(path.read_bytes(), str(path), shape[::2])
    masks = read_stack(path).pixels.max(-1)
    if masks.shape != shape:
        raise InputError(
            f"{path} has (scans, rows, columns) of {masks.shape}, and the scan {shape}"
        )
    return Boundaries.from_masks(masks > masks.max() // 2)


def _spread(values: list[float], digits: int) -> str:
    known = np.array(values)[np.isfinite(values)]
    if len(known) < 2:
        return "".join(f"{value:.{digits}f}" for value in known)
    return f"{known.mean():.{digits}f} +- {known.std(ddof=1):.{digits}f}"


def _csv(rows: list[Row]) -> bytes:
    names = list(dict.fromkeys(["input", *(name for row in rows for name in row)]))
    writer = csv.DictWriter(text := io.StringIO(), names)
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {
                k: as_text(v) if isinstance(v, str) else f"{v:.6g}".replace("nan", "")
                for k, v in row.items()
            }
        )
    return text.getvalue().encode()


def _bland_altman(scans: list[Row], unit: str) -> bytes:
    """Each B-scan's mean thickness, with the bias and the 95% limits of agreement."""
    from matplotlib.figure import Figure

    pairs = [pair for pair in PAIRS if any(row["pair"] == pair for row in scans)]
    figure = Figure(figsize=(5.5 * len(pairs), 4.2), layout="constrained")
    for pair, axes in zip(
        pairs, figure.subplots(1, len(pairs), sharey=True, squeeze=False)[0], strict=True
    ):
        both = np.array(
            [(r["thickness"], r["reference_thickness"]) for r in scans if r["pair"] == pair]
        )
        both = both[np.isfinite(both).all(1)]
        difference = both[:, 0] - both[:, 1]
        axes.scatter(both.mean(1), difference, s=14, alpha=0.6)
        axes.set(
            title=PAIRS[pair].capitalize(),
            xlabel=f"Mean thickness of a B-scan ({unit})",
            ylabel=f"Difference ({unit})",
        )
        if len(difference) > 1:
            bias, reach = difference.mean(), 1.96 * difference.std(ddof=1)
            axes.axhline(bias, color="black", label=f"Bias {bias:.1f}")
            axes.axhline(
                bias - reach,
                color="grey",
                ls="--",
                label=f"95% limits {bias - reach:.1f} to {bias + reach:.1f}",
            )
            axes.axhline(bias + reach, color="grey", ls="--")
            axes.legend()
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()
