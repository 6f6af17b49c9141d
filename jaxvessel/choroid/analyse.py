"""From one scan to its choroid."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxvessel.choroid.columns import COLUMNS
from jaxvessel.choroid.curves import Boundaries
from jaxvessel.choroid.measure import RegionMeasurer
from jaxvessel.choroid.model import load_choroid_model, was_trained_on
from jaxvessel.choroid.read import read_scan
from jaxvessel.choroid.scan import Options, Scan
from jaxvessel.choroid.vascularity import lumen_mask
from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError
from jaxvessel.models import Model
from jaxvessel.parallel import ordered_map

_RETINA_UM = (130, 700)


@dataclass(frozen=True)
class Choroid:
    """The choroid of one scan. Arrays have a leading axis of B-scans, even if there is one.

    Example:
        >>> choroid = segment_choroid("scans/eye.png")
        >>> choroid.mask.shape, choroid.boundaries.outer.shape
        ((1, 496, 768), (1, 768))
    """

    scan: Scan
    boundaries: Boundaries
    mask: np.ndarray  # bool (scans, rows, columns)
    lumen: np.ndarray  # The part of the mask that is vessel
    measurements: dict[str, Any]  # The columns of results.csv; None where there is no value
    measurer: RegionMeasurer


def segment_choroid(source: Any, **options: Any) -> Choroid:
    """Find and measure the choroid in a file, a folder of slices, an array or a `Scan`.

    The keywords are the fields of `Options`. Raises `InputError` if the source cannot be read
    or has no retina in it.

    >>> from jaxvessel.choroid import make_phantom
    >>> found = segment_choroid(make_phantom(300).pixels, spacing_um=(3.87, 11.5))
    >>> round(found.measurements["subfoveal_thickness_um"], -2)
    300.0
    """
    chosen = Options(**options)
    model = load_choroid_model(chosen.model)
    return analyse(read_scan(source, series=chosen.series), chosen, model)


def analyse(scan: Scan, options: Options, model: Model, cores: int | None = None) -> Choroid:
    """Find and measure the choroid in a scan that has been read, with a model that is loaded."""
    from jaxvessel.choroid.locate import locate  # This alone needs JAX.

    threads = min(cores or usable_cores(), 8)
    trained_on = options.method == "network" and was_trained_on(model, scan.pixels)
    located = locate(scan, options, model, threads)
    scan, found = located.scan, located.boundaries
    mask, lumen = np.empty(scan.pixels.shape, bool), np.empty(scan.pixels.shape, bool)

    def fill(i: int) -> None:
        mask[i] = found.mask(i, len(mask[i]))
        lumen[i] = lumen_mask(scan.pixels[i], mask[i])

    list(ordered_map(fill, range(len(mask)), threads))

    fovea = located.fovea if options.fovea is None else _given_fovea(scan, *options.fovea)
    fovea = None if scan.pattern == "circle" else fovea
    measurer = RegionMeasurer(scan, found, located.extent, lumen, fovea, options.min_coverage)
    row, notes = measurer.row()
    notes = [*scan.notes, *_spacing_notes(scan, float(np.nanmedian(located.retina_um))), *notes]
    row |= dict(zip(("axial_um", "lateral_um", "between_scans_um"), scan.spacing_um, strict=True))
    row |= {"pattern": scan.pattern, "laterality": scan.laterality, "flags": "; ".join(notes)}
    row |= dict(zip(("scans", "rows", "columns"), mask.shape, strict=True), quality=located.quality)
    row["trained_on"] = trained_on
    values = {column.name: _plain(row.get(column.name), column.kind) for column in COLUMNS}
    return Choroid(scan, found, mask, lumen, values, measurer)


def _given_fovea(scan: Scan, column: float, at: float | None = None) -> tuple[int, int]:
    """Check the user's fovea, and return it as (scan, column)."""
    scans, _, columns = scan.pixels.shape
    column, at = round(column), scans // 2 if at is None else round(at)
    if at >= scans or column >= columns:
        raise InputError(
            f"{scan.name}: the fovea (column {column}, scan {at}) lies outside its "
            f"{columns} columns and {scans} B-scans"
        )
    return at, column


def _spacing_notes(scan: Scan, retina_um: float) -> list[str]:
    axial_um, lateral_um, between_um = scan.spacing_um
    if not axial_um:
        return ["no spacing, so results are in pixels"]
    notes = []
    if not _RETINA_UM[0] < retina_um < _RETINA_UM[1]:
        notes.append("the retina's thickness is implausible, so check the spacing")
    if not lateral_um:
        notes.append("no lateral spacing, so areas are in pixels")
    elif len(scan.pixels) > 1 and not between_um:
        known = scan.pattern not in (None, "raster")
        notes.append(
            f"a {scan.pattern} scan has no volume" if known else "no spacing between scans"
        )
    return notes


def _plain(value: Any, kind: type) -> Any:
    if value is None or (kind is float and not np.isfinite(value)):
        return None
    return kind(value)
