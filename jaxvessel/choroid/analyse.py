"""From one scan to its choroid."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxvessel.choroid.columns import COLUMNS
from jaxvessel.choroid.curves import Boundaries
from jaxvessel.choroid.macula import find_fovea
from jaxvessel.choroid.measure import Measurer
from jaxvessel.choroid.read import read_scan
from jaxvessel.choroid.scan import STAGES, Options, Scan
from jaxvessel.choroid.vascularity import lumen_mask
from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError

_SIZE_LIMITS_UM = {"deep": (500, 16_000), "wide": (1_000, 32_000)}
_SMALLEST_PX = 64
_RETINA_UM = (130, 700)


@dataclass(frozen=True)
class Choroid:
    """The choroid of one scan. Arrays have a leading axis of B-scans, even if there is one."""

    scan: Scan
    boundaries: Boundaries
    mask: np.ndarray  # bool (scans, rows, columns)
    lumen: np.ndarray  # The part of the mask that is vessel
    measurements: dict[str, Any]  # The columns of results.csv; None where there is no value
    measurer: Measurer


def segment_choroid(source: Any, **options: Any) -> Choroid:
    """Find and measure the choroid in a file, a folder of slices, an array or a `Scan`.

    The keywords are the fields of `Options`, such as `spacing_um=(3.87, 11.5)`. Raises
    `InputError` if the source cannot be read or has no retina in it.
    """
    chosen = Options(**options)
    return analyse(read_scan(source, series=chosen.series), chosen)


def analyse(scan: Scan, options: Options, cores: int | None = None) -> Choroid:
    from jaxvessel.choroid.boundaries import find_boundaries  # This alone needs JAX.

    threads = min(cores or usable_cores(), 8)
    scan = options.applied_to(scan)
    axial_um, lateral_um = _filter_scale(scan)
    if np.median(scan.pixels[:, ::8, ::8]) > 170:  # Exported as black on white
        scan = replace(scan, pixels=255 - scan.pixels)
    stages = set(STAGES) - set(options.without)
    found, retina_um, quality = find_boundaries(
        scan.pixels, axial_um, lateral_um, scan.spacing_um[2], stages, threads
    )
    if np.isfinite(found.inner).mean() < 0.1:
        raise InputError(f"{scan.name}: no retina was found. Is it an upright OCT B-scan?")

    mask, lumen = np.empty(scan.pixels.shape, bool), np.empty(scan.pixels.shape, bool)

    def fill(i: int) -> None:
        mask[i] = found.mask(i, len(mask[i]))
        lumen[i] = lumen_mask(scan.pixels[i], mask[i])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(len(mask))))

    fovea = _fovea(scan, options, retina_um, lateral_um)
    measurer = Measurer(scan, found, lumen, fovea, options.min_coverage)
    row, notes = measurer.row()
    notes = [*scan.notes, *_spacing_notes(scan, float(np.nanmedian(retina_um))), *notes]
    row |= dict(zip(("axial_um", "lateral_um", "between_scans_um"), scan.spacing_um, strict=True))
    row |= {"pattern": scan.pattern, "laterality": scan.laterality, "flags": "; ".join(notes)}
    row |= dict(zip(("scans", "rows", "columns"), mask.shape, strict=True), quality=quality)
    values = {column.name: _plain(row.get(column.name), column.kind) for column in COLUMNS}
    return Choroid(scan, found, mask, lumen, values, measurer)


def _filter_scale(scan: Scan) -> tuple[float, float]:
    """Microns per row and column. If unknown, a usual scan's size scales the filters only."""
    _, rows, columns = scan.pixels.shape
    if min(rows, columns) < _SMALLEST_PX:
        raise InputError(f"{scan.name}: {columns}x{rows} pixels is too small for a B-scan")
    axial_um = scan.spacing_um[0] or min(max(4.0, 1400 / rows), 2800 / rows)
    lateral_um = scan.spacing_um[1] or 9000 / columns
    sizes_um = rows * axial_um, columns * lateral_um
    for size_um, (side, (low, high)) in zip(sizes_um, _SIZE_LIMITS_UM.items(), strict=True):
        if scan.spacing_um[side == "wide"] and not low <= size_um <= high:
            raise InputError(
                f"{scan.name}: the B-scan would be {size_um / 1000:.3g} mm {side}, where "
                f"{low / 1000:g} to {high / 1000:g} mm can be analysed. Check the spacing"
            )
    return axial_um, lateral_um


def _fovea(
    scan: Scan, options: Options, retina_um: np.ndarray, lateral_um: float
) -> tuple[int, int] | None:
    if scan.pattern == "circle":
        return None
    if options.fovea is None:
        return find_fovea(retina_um, lateral_um)
    scans, columns = retina_um.shape
    column, at = (
        round(options.fovea[0]),
        round(options.fovea[1]) if len(options.fovea) > 1 else scans // 2,
    )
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
