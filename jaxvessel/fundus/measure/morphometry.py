"""From maps of the vessels to one row of measurements."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from jaxvessel.fundus.measure.columns import (
    KINDS,
    QUANTITIES,
    REASONS,
    REGIONS,
    ZONES,
    Row,
    stem,
)
from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.measure.equivalents import Trunk, equivalents, why_no_widths
from jaxvessel.fundus.measure.graph import UNITS_PER_FIELD, look_up
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.measure.retina import Region, Retina, zone_around
from jaxvessel.fundus.measure.shape import (
    SHORTEST,
    cell_centres,
    fractal_dimension,
    graph_tortuosity,
)

_FRACTAL_LENGTH = 256  # units of centreline, twice the largest box
_JUNCTION = 5  # units: the radius within which a vessel passes through a junction
_NAMES = [(each.stem, each.power, each.name("px"), each.name("um")) for each in QUANTITIES]


class _Lines(NamedTuple):
    """What every region needs of one kind's centrelines."""

    # (5, n), to be summed: length; and where there is a width, the mask's area, the length of bold
    # vessels and their area; and the length that counts for the fractal dimension.
    amounts: np.ndarray
    bold: np.ndarray  # (n,) bool
    smooth: np.ndarray  # (n,) bool: the points that count for tortuosity
    forks: np.ndarray  # the bifurcations' distances from the disc

    @classmethod
    def of(cls, retina: Retina, kind: str, junctions: np.ndarray) -> "_Lines":
        graph, widths = retina.graphs[kind], retina.widths[kind]
        measured, bold = graph.steps * (widths.weights > 0), widths.boldness >= 0.5
        share = measured * widths.boldness
        amounts = [graph.steps, measured * graph.widths_or_zero, share, share * widths.px]
        # Vessels fold into the nerve on the disc, and segments there join unrelated vessels.
        smooth = graph.clear & ~graph.kinks & (retina.distances[kind] >= retina.centre.radius)
        if kind != "vessel":
            # Any junction may be a fork whose branch was given the other class. Whether one is
            # missed must not decide if the sweep of a whole arcade counts as a bend.
            smooth &= ~look_up(junctions, graph.points)
        forks = retina.centre.distances(*graph.junctions[graph.degrees == 3].T)
        return cls(np.stack([*amounts, graph.steps * bold]), bold, smooth, forks)


def measure_retina(
    retina: Retina, scale: Scale, fovea: tuple[float, float] | None = None
) -> tuple[Row, list[Trunk]]:
    """Return a value, or None, for each of `MASK_COLUMNS`, and the vessels of CRAE and CRVE.

    Lengths are in the input's pixels. The `fovea`, as (row, col) on the grid, may set the scale.
    """
    # By stem, in the grid's pixels.
    values: Row = {"fov_diameter": retina.field_px, "fov_source": retina.fov_source}
    missing: list[str] = []
    regions = {"": Region()}
    if isinstance(retina.disc, Disc):
        row, col = retina.to_input[0] * (retina.disc.row, retina.disc.col) + retina.to_input[1]
        values |= {"disc_x_px": float(col), "disc_y_px": float(row)}
    if disc := retina.whole_disc:
        values["disc_diameter"] = 2 * disc.radius
        regions |= {name: zone_around(disc, name) for name in ZONES}
    else:
        why = retina.disc if isinstance(retina.disc, str) else "cut by the edge of the field"
        missing.append(f"disc size, zones and avr: disc {why}")
    if len(retina.graphs) < len(KINDS):
        missing.append("arteries, veins and avr: no artery and vein masks")
    poor = why_no_widths(retina)
    values |= {"width_source": retina.width_source, "width_reason": poor}
    values["blur"] = retina.clarity.blur_px if retina.clarity else None
    if poor:
        missing.append(f"crae, crve and calibres: {REASONS[poor]}")

    rows, cols = cell_centres(retina.fov.shape, retina.field_px)
    nearest_rows, nearest_cols = (np.rint(each).astype(np.intp) for each in (rows, cols))
    in_view = retina.fov.take(nearest_rows, 0, mode="clip").take(nearest_cols, 1, mode="clip")
    cell_distances = retina.centre.distances(rows[:, None], cols)
    junctions = _junction_mask(retina)
    lines = {kind: _Lines.of(retina, kind, junctions) for kind in retina.graphs}
    for name, region in regions.items():
        visible = region.area(retina.fov)
        cells = in_view & region.holds(cell_distances)
        for kind in retina.graphs:
            found, reasons = _in_region(retina, kind, lines[kind], region, visible, cells)
            found |= {"calibre": None} if poor else {}
            values |= {stem(kind, key, name): value for key, value in found.items()}
            missing += [f"{KINDS[kind]} in {REGIONS[name]}: {reason}" for reason in reasons]
        if name:
            values[f"{name}_visible"] = region.share(visible)
    found, reasons, trunks = equivalents(retina)
    values |= found
    missing += reasons

    zoom = retina.zoom
    disc_px = 2 * disc.radius * zoom if disc else None
    disc_fovea_px = math.dist((disc.row, disc.col), fovea) * zoom if disc and fovea else None
    size_um, source = scale.resolve(retina.field_px * zoom, disc_px, disc_fovea_px)
    if size_um is None:
        missing.append(f"microns: {source}")
    else:
        values |= {"um_per_px": size_um, "pixel_size_source": source}
    values["unmeasured"] = "; ".join(missing)
    return _with_units(values, zoom, size_um), trunks


def _junction_mask(retina: Retina) -> np.ndarray:
    """Return bool (h, w) with a dot on each junction of all vessels, crossings included."""
    graph, dots = retina.graphs["vessel"], np.zeros(retina.fov.shape, np.uint8)
    for centre in np.rint(graph.junctions[:, ::-1]).astype(int).tolist():
        cv2.circle(dots, centre, round(_JUNCTION * graph.unit), (1,), -1)
    return dots.view(bool)


def _in_region(
    retina: Retina, kind: str, lines: _Lines, region: Region, visible: int, cells: np.ndarray
) -> tuple[Row, list[str]]:
    graph, inside = retina.graphs[kind], region.holds(retina.distances[kind])
    sums = np.einsum("an,n->a", lines.amounts, inside.astype(float)).tolist()
    length, mask_area, bold_length, bold_area, fractal_length = sums
    if not (length and visible):
        return {}, ["none found"]
    values: Row = {
        "length": length,
        "density": region.area(retina.masks[kind]) / visible,
        "bifurcations": int(np.count_nonzero(region.holds(lines.forks))),
    }
    missing = []
    # The mask gives the area of junctions too. It is scaled to the bold vessels' own widths.
    if mask_area:
        values["density"] *= bold_area / mask_area
    elif retina.width_source != "mask":
        values["density"] = None
    if bold_length:
        values["calibre"] = bold_area / bold_length
    else:
        missing.append("no clear edges for widths")
    if tortuosity := graph_tortuosity(graph, inside & lines.smooth):
        values |= tortuosity._asdict()
    else:
        missing.append(f"no segment of 1/{UNITS_PER_FIELD // SHORTEST} of the field for tortuosity")
    if fractal_length >= _FRACTAL_LENGTH * graph.unit:
        values["fractal_dimension"] = fractal_dimension(
            graph.points.compress(inside & lines.bold, 0), cells, retina.field_px
        )
    else:
        missing.append("too few for a fractal dimension")
    return values, missing


def _with_units(values: Row, zoom: float, size_um: float | None) -> Row:
    row: Row = {}
    for key, power, in_px, in_um in _NAMES:
        row[in_px] = value = values.get(key)
        if not power:
            continue
        row[in_um] = None
        if value is not None:
            row[in_px] = pixels = float(value) * zoom**power
            row[in_um] = pixels * size_um**power if size_um else None
    return row
