"""Thickness, area, volume and vascularity from the boundaries. NaN stands for no value."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxvessel.choroid.curves import Boundaries
from jaxvessel.choroid.macula import RINGS_UM, Grid
from jaxvessel.choroid.scan import Scan

_MACULA_UM = 3000
_SLOPE_OVER_UM = 200


@dataclass(frozen=True)
class RegionMeasurer:
    """Measures the regions of one scan.

    A mean is over the A-scans where the outer boundary is seen, and needs enough of them.
    A total is that mean times the region's whole extent, so that a gap does not shrink it.
    """

    scan: Scan
    boundaries: Boundaries
    expected: np.ndarray  # bool (scans, columns): where there should be a choroid
    lumen: np.ndarray  # bool (scans, rows, columns)
    fovea: tuple[int, int] | None  # (scan, column)
    min_coverage: float

    @cached_property
    def spacing(self) -> list[float]:
        """The axial, lateral and between-scan spacing in microns, NaN where unknown."""
        return [value or np.nan for value in self.scan.spacing_um]

    @cached_property
    def thickness_px(self) -> np.ndarray:
        """The thickness along each A-scan in rows, (scans, columns)."""
        return (self.boundaries.outer - self.boundaries.inner).astype(float)

    @cached_property
    def extent(self) -> np.ndarray:
        """The A-scans that should have a choroid. A blank B-scan takes its neighbour's."""
        good = np.flatnonzero(self.expected.any(1))
        return self.expected[good[abs(np.arange(len(self.expected))[:, None] - good).argmin(1)]]

    @cached_property
    def perpendicular_px(self) -> np.ndarray:
        """The thickness times the cosine of the inner boundary's slope within the B-scan."""
        axial, lateral, _ = self.spacing
        cosine = np.full(self.thickness_px.shape, np.nan)
        for i, inner in enumerate(self.boundaries.inner):
            if len(x := np.flatnonzero(np.isfinite(inner))) > 1:
                left, right = (
                    np.clip(x + side * _SLOPE_OVER_UM / lateral, x[0], x[-1]) for side in (-1, 1)
                )
                drop = np.interp(right, x, inner[x]) - np.interp(left, x, inner[x])
                cosine[i, x] = np.cos(np.arctan2(drop * axial, (right - left) * lateral))
        return self.thickness_px * cosine

    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of pixels of lumen, and of the whole mask, in each A-scan."""
        whole = np.ceil(self.boundaries.outer) - np.ceil(self.boundaries.inner.clip(0))
        return self.lumen.sum(1, dtype=np.uint16), whole

    def region(self, where: Any, size: float | None = None) -> dict[str, float]:
        """Measure an index into (scans, columns). `size` counts its A-scans, scanned or not."""
        axial, lateral, _ = self.spacing
        extent, thickness = self.extent[where], self.thickness_px[where]
        seen = np.isfinite(thickness)
        coverage = min(seen.sum() / max(extent.sum() if size is None else size, 1), 1.0)
        mean = perpendicular = cvi = np.nan
        if seen.any() and coverage >= self.min_coverage:
            mean, perpendicular = thickness[seen].mean(), self.perpendicular_px[where][seen].mean()
            lumen, whole = (count[where][seen].sum(dtype=float) for count in self.counts)
            cvi = lumen / max(whole, 1)
        width = extent.sum(-1).mean() if size is None else size
        values = {
            "coverage": coverage,
            "width_mm": width * lateral / 1e3,
            "thickness_um": mean * axial,
            "thickness_perpendicular_um": perpendicular * axial,
            "thickness_px": mean,
            "cvi": cvi,
        }
        for part, share in ("", 1), ("luminal_", cvi), ("stromal_", 1 - cvi):
            values[f"{part}area_px"] = share * mean * width
            values[f"{part}area_mm2"] = share * mean * width * axial * lateral / 1e6
        return values

    def row(self) -> tuple[dict[str, Any], list[str]]:
        """Return the measurements of the whole scan, and the reasons for those that are missing."""
        row: dict[str, Any] = self.region(np.s_[:])
        notes = []
        if row["coverage"] < 0.95 or np.isnan(row["thickness_px"]):
            part = "too much" if np.isnan(row["thickness_px"]) else "part"
            notes.append(f"the outer boundary cannot be seen in {part} of the scan")
        if self.scan.is_raster:
            row["volume_mm3"] = row["area_mm2"] * len(self.extent) * self.spacing[2] / 1e3
        if self.scan.pattern in ("raster", None):
            row["volume_voxels"] = row["area_px"] * len(self.extent)
        if self.fovea:
            notes += self._add_fovea(row, *self.fovea)
        elif self.scan.pattern != "circle":
            notes.append("no fovea was found")
        if self.grid:
            notes += self._add_grid(row)
        return row, notes

    def _add_fovea(self, row: dict[str, Any], scan: int, column: int) -> Iterator[str]:
        axial, lateral, _ = self.spacing
        row["fovea_scan"], row["fovea_column"] = scan, column
        row["subfoveal_thickness_px"] = self.thickness_px[scan, column]
        row["subfoveal_thickness_um"] = self.thickness_px[scan, column] * axial
        row["subfoveal_perpendicular_um"] = self.perpendicular_px[scan, column] * axial
        if np.isnan(row["subfoveal_thickness_px"]):
            yield "the outer boundary cannot be seen under the fovea"
        if np.isfinite(lateral):
            near = abs(np.arange(self.extent.shape[1]) - column) * lateral <= _MACULA_UM
            macula = self.region((scan, near), 2 * _MACULA_UM / lateral)
            for name in (
                "thickness_um",
                "thickness_perpendicular_um",
                "area_mm2",
                "cvi",
                "coverage",
            ):
                row[f"macular_{name}"] = macula[name]

    @cached_property
    def grid(self) -> Grid | None:
        """The ETDRS grid, on a raster whose spacing is known."""
        if not (self.scan.is_raster and np.isfinite(self.spacing).all()):
            return None
        scans, columns = self.extent.shape
        centre = self.fovea or ((scans - 1) / 2, (columns - 1) / 2)
        axes = np.eye(2) if self.scan.axes is None else self.scan.axes
        return Grid((scans, columns), centre, (self.spacing[2], self.spacing[1]), axes)

    @cached_property
    def fields(self) -> dict[str, dict[str, float]]:
        """The measurements of each field of the grid, named as in a right eye."""
        found = self.grid.fields() if self.grid else {}
        return {name: self.region(inside, size) for name, (inside, size) in found.items()}

    def _add_grid(self, row: dict[str, Any]) -> Iterator[str]:
        if not self.fovea:
            yield "the ETDRS grid is centred on the scan"
        unknown: tuple[str, ...] = ()
        if not self.scan.laterality:
            unknown += ("nasal", "temporal")
            yield "nasal and temporal need --eye"
        if self.scan.axes is None:
            unknown += ("superior", "inferior")
            yield "superior and inferior need --first-scan"
        mirror = {"nasal": "temporal", "temporal": "nasal"} if self.scan.laterality == "L" else {}
        for name, values in self.fields.items():
            if not name.endswith(unknown):
                name = "_".join(mirror.get(word, word) for word in name.split("_"))
                row[f"etdrs_{name}_um"] = values["thickness_um"]
                row[f"etdrs_{name}_coverage"] = values["coverage"]
        row["etdrs_volume_mm3"] = row["etdrs_whole_um"] * np.pi * RINGS_UM[-1] ** 2 / 1e9
