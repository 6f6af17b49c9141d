"""The last stage of measuring: it says whether a study should use the photograph, or why not."""

import numpy as np

from jaxvessel.fundus.field import blank_shade, is_disc
from jaxvessel.fundus.landmarks.columns import NOT_A_RETINA
from jaxvessel.fundus.landmarks.locate import LEAST_RETINA, has_surround
from jaxvessel.fundus.measure.columns import COLUMNS
from jaxvessel.fundus.measure.quality import GRADABLE_FROM, worst_fault
from jaxvessel.fundus.protocol import BLANK_REASONS
from jaxvessel.fundus.stages import Eye, Stage

_CLEAR_VESSELS = 0.8  # a quality that only a tree of vessels reaches


def gradability_stage() -> Stage:
    """Return the stage that fills `gradable` and `ungradable_reason`.

    It empties the measurements of a picture that shows no retina. Of the pictures without vessels,
    which are refused when nothing is measured, it lets only ruined photographs have a row. One that
    is black or white all over counts among those.
    """
    return Stage(_grade)


def _shows_retina(eye: Eye) -> bool:
    frame, quality = eye.frame, eye.row["quality"]
    if quality < GRADABLE_FROM:
        is_grey = np.ptp(frame.pixels[::8, ::8], axis=-1).mean() < 2
        if is_grey and not is_disc(frame.inside):  # such as an OCT scan, which the network may pass
            return False
    return eye.found["landmarks"].retina >= (LEAST_RETINA if quality >= _CLEAR_VESSELS else 0.5)


def _grade(eye: Eye) -> None:
    row, vessels = eye.row, eye.found["vessels"]
    # Somebody who has corrected its pictures knows better what a photograph shows.
    is_retina = bool(eye.found.get("edited")) or _shows_retina(eye)
    usable = is_retina and (vessels.has_vessels or has_surround(eye.frame.inside))
    shade = None if usable else blank_shade(eye.frame.pixels, eye.frame.inside)
    if not (usable or shade):
        vessels.require_retina()
    has_landmark = not all(isinstance(eye.found[name], str) for name in ("disc", "fovea"))
    reason = None
    if not usable:
        eye.found["no_retina"] = True
        reason = BLANK_REASONS[shade] if shade else NOT_A_RETINA
        kept = ["fov_source", "quality_flags"]
        if row["laterality_source"] != "photograph":
            kept += ["laterality", "laterality_source"]
        row |= {column.name: None for column in COLUMNS if column.name not in kept}
        row |= {"quality": 0.0, "unmeasured": "everything: the picture shows no retina"}
    elif not vessels.has_vessels or row["quality"] < GRADABLE_FROM:
        reason = worst_fault(row, eye.frame)
    elif not has_landmark:
        reason = "obscured"
    row |= {"gradable": reason is None, "ungradable_reason": reason}
