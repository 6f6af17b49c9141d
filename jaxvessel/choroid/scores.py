"""The scores of an output folder, and their forms as tables and as a plot."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxvessel.choroid.agreement import BorderAgreement, VolumeAgreement, volume_agreement
from jaxvessel.files import replace_file
from jaxvessel.io.tables import markdown, rows_to_csv

Row = dict[str, Any]
PAIRS = {"auto": "algorithm against the tracings", "ref": "one tracing against the other"}
_IN_UM = BorderAgreement._fields[2:8] + BorderAgreement._fields[10:]


@dataclass
class Evaluation:
    """The scores of a folder, with a row for each of `PAIRS` in each input or traced B-scan.

    Example:
        >>> rows = [{"auto_mm3": 11.0, "manual1_mm3": 9.0, "manual2_mm3": 11.0}]
        >>> Evaluation(volumes=rows).volume_agreement.mravd
        0.1
    """

    unit: str = "um"
    inputs: list[Row] = field(default_factory=list)
    scans: list[Row] = field(default_factory=list)
    volumes: list[Row] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)

    @property
    def volume_agreement(self) -> VolumeAgreement | None:
        """The rasters' agreement. Measures that need two tracings need them of every raster."""
        if not self.volumes:
            return None
        auto, first, second = (
            [v[f"{k}_mm3"] for v in self.volumes] for k in ("auto", "manual1", "manual2")
        )
        return volume_agreement(auto, first, None if np.isnan(second).any() else second)

    def table(self) -> str:
        """Tabulate in Markdown each measure's mean and SD over B-scans, then the volumes'."""
        groups = {pair: [row for row in self.scans if row["pair"] == pair] for pair in PAIRS}
        groups = {pair: rows for pair, rows in groups.items() if rows}
        lines = [["B-scans", *(str(len(rows)) for rows in groups.values())]]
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
        return markdown(["measure", *(PAIRS[pair] for pair in groups)], lines)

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
            replace_file(Path(out, f"agreement_{name}.csv"), rows_to_csv(rows, "input"))
        replace_file(Path(out, "bland_altman.png"), _bland_altman(self.scans, self.unit))


def _spread(values: list[float], digits: int) -> str:
    known = np.array(values)[np.isfinite(values)]
    if len(known) < 2:
        return "".join(f"{value:.{digits}f}" for value in known)
    return f"{known.mean():.{digits}f} +- {known.std(ddof=1):.{digits}f}"


def _bland_altman(scans: list[Row], unit: str) -> bytes:
    """Plot each B-scan's mean thickness, with the bias and the 95% limits of agreement."""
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
