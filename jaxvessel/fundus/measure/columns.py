"""Every column's name, unit and definition. Tables and the data dictionary both come from here."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from jaxvessel.archive import Column
from jaxvessel.fundus.landmarks.columns import COLUMNS as LANDMARK_COLUMNS

Row = dict[str, Any]  # a float, int or str by the column, or None if it was not measured

# Goes up when a definition changes, so that no table mixes old values with new.
DEFINITIONS = 3

KINDS = {"vessel": "vessels", "artery": "arteries", "vein": "veins"}
# Inner and outer radius, in disc radii from the disc's centre.
ZONES: dict[str, tuple[float, float]] = {"zone_b": (2.0, 3.0), "zone_c": (2.0, 5.0)}
REGIONS = {"": "the whole field", "zone_b": "zone B", "zone_c": "zone C"}
# Why a width or an AVR is empty. The first that applies is given.
REASONS = {
    "no_classes": "no artery and vein masks",
    "no_disc": "no optic disc was found",
    "disc_cut": "the edge of the field cuts the optic disc",
    "zone_hidden": "the edge of the field hides too many of the vessels round the disc",
    "too_blurred": "the photograph is too blurred, or has too few pixels",
    "too_faint": "the vessels are too faint against the photograph's noise",
    "few_arteries": "too few arteries could be measured in the zone",
    "few_veins": "too few veins could be measured in the zone",
}
# The power of length in a quantity -> its column's suffix and its unit, for px or um.
_UNITS = {1: ("{}", "{}"), -1: ("per_{}", "1/{}"), -2: ("per_{}2", "1/{}^2")}


@dataclass(frozen=True)
class Quantity:
    """A measurement. One with a power of length has a column in pixels and one in microns."""

    stem: str
    definition: str
    power: int = 0
    unit: str = "ratio"  # of a quantity without length

    def name(self, length_unit: str = "px") -> str:
        """Return the column's name, with its unit of length if it has one."""
        if not self.power:
            return self.stem
        return f"{self.stem}_{_UNITS[self.power][0].format(length_unit)}"

    def columns(self) -> list[Column]:
        """Return its one column, or its two for pixels and microns."""
        if not self.power:
            kind = {"count": int, "text": str}.get(self.unit, float)
            return [Column(self.stem, kind, "" if kind is str else self.unit, self.definition)]
        unit = _UNITS[self.power][1]
        return [Column(self.name(u), float, unit.format(u), self.definition) for u in ("px", "um")]


@cache
def stem(*parts: str) -> str:
    """Join the parts of a column's name, leaving out empty ones."""
    return "_".join(part for part in parts if part)


def rounded(row: Row) -> Row:
    """Return a row with its floats at six significant digits, as the tables hold them."""
    return {key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in row.items()}


# Taken for each kind of vessel in each region.
PER_REGION = [
    Quantity("calibre", "Mean width along the centrelines, without junctions or fine vessels", 1),
    Quantity("arc_chord", "Length of the stretches over their chords, the worst tenth capped"),
    Quantity("squared_curvature", "Mean of the squared curvature along the segments", -2),
    Quantity("grisan", "Grisan's tortuosity density; mean over segments, weighted by length", -1),
    Quantity("fractal_dimension", "Box-counting dimension, without fine vessels", unit="none"),
    Quantity("density", "Share of the visible retina that is covered, without fine vessels"),
    Quantity("length", "Total length of the centrelines", 1),
    Quantity("bifurcations", "Junctions at which exactly three segments meet", unit="count"),
]


def _equivalents(suffix: str, vessels: str, zone: str) -> list[Quantity]:
    source = f"from the {vessels} widest trunks in {zone}, by Knudtson's formula"
    return [
        Quantity(stem("avr", suffix), f"Arteriovenous ratio, CRAE over CRVE, {source}"),
        Quantity(stem("crae", suffix), f"Central retinal artery equivalent, {source}", 1),
        Quantity(stem("crve", suffix), f"Central retinal vein equivalent, {source}", 1),
    ]


def _counts(suffix: str, zone: str) -> list[Quantity]:
    count = f"there were to choose from, on circles round the disc in {zone}"
    return [
        Quantity(stem("crae_vessels", suffix), f"How many arteries {count}", unit="count"),
        Quantity(stem("crve_vessels", suffix), f"How many veins {count}", unit="count"),
    ]


SUMMARY = [
    *_equivalents("big3", "three", "zone B"),
    *_equivalents("", "six", "zone B"),
    *_counts("", "zone B"),
    *_equivalents("zone_c", "six", "zone C"),
    *_counts("zone_c", "zone C"),
    Quantity("avr_big3_reason", f"Why avr_big3 is empty: {', '.join(REASONS)}", unit="text"),
    Quantity("avr_reason", "Why avr is empty, in the same words", unit="text"),
    Quantity("width_reason", "Why CRAE, CRVE and calibres are all empty, likewise", unit="text"),
    Quantity("width_source", "What widths were measured in: photograph or mask", unit="text"),
    Quantity("blur", "Standard deviation of the photograph's blur near the disc", 1),
    Quantity("disc_x_px", "Column of the disc's centroid; the leftmost pixel is 0", unit="px"),
    Quantity("disc_y_px", "Row of the disc's centroid; the top pixel is 0", unit="px"),
    Quantity("disc_diameter", "Diameter of the circle that has the disc's area", 1),
    Quantity("zone_b_visible", "Share of zone B that lies in the field of view"),
    Quantity("zone_c_visible", "Share of zone C that lies in the field of view"),
    Quantity("fov_diameter", "Longer side of the box around the field of view", 1),
    Quantity("fov_source", "photograph, mask, or frame if all of it had to count", unit="text"),
    Quantity("um_per_px", "Side of one of the input's pixels on the retina", unit="um"),
    Quantity("pixel_size_source", "From: list, option, dicom, disc_fovea, disc", unit="text"),
    Quantity("unmeasured", "Why values are empty, as `what: why; what: why`", unit="text"),
]
QUALITY = [
    Quantity(
        "quality", "From the product of the four scores below; gradable from 0.5", unit="0 to 1"
    ),
    Quantity(
        "quality_flags",
        "Any of blurred, exposure, obscured, uncertain, ambiguous, laterality",
        unit="text",
    ),
    Quantity("quality_sharpness", "Fine detail relative to coarse detail", unit="0 to 1"),
    Quantity("quality_exposure", "How far the retina is from black and from glare", unit="0 to 1"),
    Quantity("quality_field", "Share of the field that has vessels nearby", unit="0 to 1"),
    Quantity("quality_confidence", "The Dice score that the vessel model expects", unit="0 to 1"),
    Quantity("avr_confidence", "How surely zone B's vessels are artery or vein", unit="0 to 1"),
]
QUANTITIES: list[Quantity] = SUMMARY + [
    Quantity(
        stem(kind, each.stem, region),
        f"{each.definition} ({plural}, {place})",
        each.power,
        each.unit,
    )
    for region, place in REGIONS.items()
    for kind, plural in KINDS.items()
    for each in PER_REGION
]
MASK_COLUMNS = [column for quantity in QUANTITIES for column in quantity.columns()]
COLUMNS = [*LANDMARK_COLUMNS, *(c for each in QUALITY for c in each.columns()), *MASK_COLUMNS]
