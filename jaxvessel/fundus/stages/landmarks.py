"""The stage that turns the landmarks into columns. It follows that of the measurements."""

import math

from jaxvessel.errors import InputError
from jaxvessel.fundus.landmarks.columns import COLUMNS
from jaxvessel.fundus.landmarks.geometry import (
    centring,
    cup_disc_ratio,
    in_photograph,
    photographed_side,
)
from jaxvessel.fundus.landmarks.locate import Fovea, Landmarks
from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.stages import Eye, Stage
from jaxvessel.io.sides import listed_side


def landmark_stage() -> Stage:
    """Return the stage that fills the side, the centring, and the columns of fovea and cup."""
    return Stage(_describe, columns=COLUMNS)


def _describe(eye: Eye) -> None:
    # A person's corrections replace the model's disc and cup under these keys.
    present = {name: eye.found[name] for name in ("disc", "cup", "fovea")}
    found = eye.found["landmarks"]._replace(**present)
    eye.row = dict.fromkeys(column.name for column in COLUMNS) | eye.row
    eye.row["centring"] = centring(found, eye.frame)
    missing = [eye.row["unmeasured"], _fovea(eye, found), _cup(eye, found), _side(eye, found)]
    eye.row["unmeasured"] = "; ".join(filter(None, missing))


# Each of these fills some columns, and returns why it left any empty.


def _fovea(eye: Eye, found: Landmarks) -> str | None:
    if not isinstance(found.fovea, Fovea):
        return f"fovea: {found.fovea}"
    x, y = eye.row["fovea_x_px"], eye.row["fovea_y_px"] = in_photograph(found.fovea, eye.frame)
    if eye.row["disc_x_px"] is None:
        return "disc to fovea: no disc"
    across, down = abs(x - eye.row["disc_x_px"]), y - eye.row["disc_y_px"]
    eye.row["disc_fovea_angle_deg"] = math.degrees(math.atan2(down, across))
    eye.row["disc_fovea_distance_px"] = distance = math.hypot(across, down)
    if eye.row["um_per_px"]:
        eye.row["disc_fovea_distance_um"] = distance * eye.row["um_per_px"]
    return None


def _cup(eye: Eye, found: Landmarks) -> str | None:
    if not isinstance(found.cup, Disc):
        return f"cup: {found.cup}"
    if eye.row["disc_diameter_px"] is None:
        return "cup: no whole disc"
    eye.row["cup_disc_ratio"] = cup_disc_ratio(found)
    return None


def _side(eye: Eye, found: Landmarks) -> str | None:
    listed, problem = None, None
    try:
        listed = listed_side(eye.fields)
    except InputError as error:
        problem = f"the list's laterality: {error}".replace(";", ",")
    sides = {"list": listed, "dicom": eye.frame.laterality, "photograph": photographed_side(found)}
    source = next((source for source, side in sides.items() if side), None)
    conflict = len(set(sides.values()) - {None}) > 1
    eye.row |= {
        "laterality": source and sides[source],
        "laterality_source": source,
        "laterality_photograph": sides["photograph"],
        "laterality_conflict": conflict,
    }
    if conflict or problem:
        eye.row["quality_flags"] = f"{eye.row['quality_flags']} laterality".lstrip()
    return problem or (None if source else "laterality: the photograph does not show it")
