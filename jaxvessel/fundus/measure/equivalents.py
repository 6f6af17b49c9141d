"""Decides whether an eye's CRAE, CRVE and AVR can be trusted, and fills their columns."""

from typing import NamedTuple

import numpy as np

from jaxvessel.fundus.measure.calibre import Crossings, cross_zone
from jaxvessel.fundus.measure.columns import KINDS, REASONS, REGIONS, ZONES, Row, stem
from jaxvessel.fundus.measure.graph import UNITS_PER_FIELD
from jaxvessel.fundus.measure.retina import Retina
from jaxvessel.fundus.measure.trunks import Trunks, follow_trunks

_NAMES = {"artery": "crae", "vein": "crve"}
# By the columns' suffix: the zone, the vessels, and the share of `_NEEDED_RING` that must be in
# view. The three widest are mostly temporal, but six take in the nasal ones.
_FORMS = {"": ("zone_b", 6, 0.85), "big3": ("zone_b", 3, 0.55), "zone_c": ("zone_c", 6, 0.85)}
_NEEDED_RING = (1.45, 1.55)  # disc radii: a trunk that leaves the field sooner cannot be measured
# The most blur, in 1/1024 of the field, and `Clarity.width_error` that leave widths unbiased.
# In the ratio of the three widest vessels most of the error cancels, so it bears more.
_LIMITS, _LIMITS_FOR_BIG3 = (2.75, 0.14), (3.4, 0.2)


class Trunk(NamedTuple):
    """A vessel that went into CRAE or CRVE, in the input's pixels."""

    kind: str  # "artery" or "vein"
    points: np.ndarray  # (n, 2) as (row, col), from the disc outwards
    width_px: float
    rank: int  # 0 for the widest of its kind


def why_no_widths(retina: Retina, limits: tuple[float, float] = _LIMITS) -> str | None:
    """Return one of `REASONS` if a photograph is too poor for widths."""
    if retina.width_source == "mask":
        return None
    if retina.clarity is None:
        return "too_faint"
    blur = retina.clarity.blur_px * UNITS_PER_FIELD / retina.field_px
    most_blur, most_error = limits
    if blur > most_blur:
        return "too_blurred"
    return "too_faint" if retina.clarity.width_error > most_error else None


def equivalents(retina: Retina) -> tuple[Row, list[str], list[Trunk]]:
    """Return values by stem in the grid's pixels, why any are empty, and the vessels of zone B."""
    disc = retina.whole_disc
    if disc is None or len(retina.graphs) < len(KINDS):
        reason = "no_disc" if isinstance(retina.disc, str) else "disc_cut"
        reason = "no_classes" if len(retina.graphs) < len(KINDS) else reason
        return {"avr_reason": reason, "avr_big3_reason": reason}, [], []
    radii = {kind: retina.distances[kind] / disc.radius for kind in _NAMES}
    trunks = {
        kind: follow_trunks(retina.graphs[kind], retina.widths[kind], radii[kind], retina.fov)
        for kind in _NAMES
    }
    crossings = {
        (zone, kind): cross_zone(trunks[kind], retina.widths[kind], radii[kind], *ZONES[zone])
        for zone in ZONES
        for kind in _NAMES
    }
    in_view = retina.in_view(*_NEEDED_RING)
    poor = why_no_widths(retina)
    values: Row = {}
    missing: list[str] = []
    used: dict[str, int] = {}  # by kind, the most vessels that made an equivalent in zone B
    for suffix, (zone, count, least_in_view) in _FORMS.items():
        avr = stem("avr", suffix)
        reasons = ["zone_hidden"] if in_view < least_in_view else []
        if too_poor := why_no_widths(retina, _LIMITS_FOR_BIG3) if suffix == "big3" else poor:
            reasons.append(too_poor)
        missing += [f"{avr}: {REASONS[reason]}" for reason in reasons[:1]]
        found = []
        for kind, name in () if reasons else _NAMES.items():
            values[stem(name, "vessels", suffix)] = vessels = crossings[zone, kind].vessels
            if vessels < count:
                reasons.append(f"few_{KINDS[kind]}")
                missing.append(f"{avr}: {vessels} of {count} {KINDS[kind]} in {REGIONS[zone]}")
                continue
            found.append(crossings[zone, kind].equivalent(kind, count))
            values[stem(name, suffix)] = None if poor else found[-1]
            if zone == "zone_b":
                used.setdefault(kind, count)
        values[f"{avr}_reason"] = reasons[0] if reasons else None
        values[avr] = None if reasons else found[0] / found[1]
    drawn = [
        trunk
        for kind, count in used.items()
        for trunk in _widest(
            retina, kind, trunks[kind], crossings["zone_b", kind], radii[kind], count
        )
    ]
    return values, missing, drawn


def _widest(
    retina: Retina, kind: str, trunks: Trunks, crossings: Crossings, radii: np.ndarray, count: int
) -> list[Trunk]:
    """Return the `count` widest trunks on the middle one of the circles that were used."""
    circles = crossings.innermost(count)
    widths, found = circles[len(circles) // 2], []
    for rank, trunk in enumerate(np.argsort(-widths)[:count]):
        parts = [np.arange(*span) for span in trunks.stretches[trunks.members[trunk]]]
        parts = [part if radii[part[0]] <= radii[part[-1]] else part[::-1] for part in parts]
        along = np.concatenate(sorted(parts, key=lambda part: radii[part[0]]))
        points = retina.graphs[kind].points[along[radii[along] < ZONES["zone_b"][1]]]
        points = retina.to_input[0] * points + retina.to_input[1]
        found.append(Trunk(kind, points, float(widths[trunk]) * retina.zoom, rank))
    return found
