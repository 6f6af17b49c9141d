"""The optional picture that shows, on the photograph, all that was measured."""

import cv2
import numpy as np

from jaxvessel import io
from jaxvessel.fundus.measure.columns import ZONES
from jaxvessel.fundus.stages import Eye, Stage
from jaxvessel.fundus.stages.arteries_and_veins import av_runs
from jaxvessel.fundus.stages.disc import cup_runs, disc_runs
from jaxvessel.fundus.stages.pictures import photograph_of
from jaxvessel.report import Layer, Ring
from jaxvessel_kernels.runs import draw

Colour = tuple[int, int, int]

_CLASSES = np.array([(0, 0, 0), (255, 0, 0), (0, 64, 255), (0, 255, 0)], np.uint8)
_DISC, _CUP, _ZONES = (255, 255, 0), (0, 255, 0), (200, 200, 200)
_TRUNKS = {"artery": (255, 190, 0), "vein": (0, 255, 255)}
_LINES_PER_FIELD = 700  # so that lines look the same at any resolution
_FOVEA = 0.04  # the width of its mark, as a share of the field's
_RADII = sorted({radius for zone in ZONES.values() for radius in zone})
_SUBPIXEL_BITS = 4
_RINGS = (
    *(Ring("disc_x_px", "disc_y_px", "disc_diameter_px", radius, _ZONES) for radius in _RADII),
    Ring("fovea_x_px", "fovea_y_px", "fov_diameter_px", _FOVEA),
)
_LEGEND = (
    "Arteries are red, veins blue, the disc yellow, the cup green, the zones grey and the fovea "
    "white."
)


def measured_overlay_stage(written: bool) -> Stage:
    """Return the stage that draws the vessels, landmarks, zones and trunks on the photograph.

    Unless that is `written`, the report draws all but the trunks from the files and columns.
    """
    if not written:
        return Stage(rings=_RINGS, legend=_LEGEND)
    return Stage(
        files={"overlays": _overlay_png},
        layers=[Layer("overlays", "picture")],
        settings={"overlays": True},
        legend=f"{_LEGEND} Orange lines made CRAE and cyan ones CRVE; the three widest are bold.",
    )


def _overlay_png(eye: Eye) -> bytes:
    row, edited = eye.row, eye.found.get("edited", {})
    classes = edited["av"] if "av" in edited else draw(av_runs(eye), eye.frame.shape)
    # Red would vanish on a red picture, so that loses half its colour.
    picture = photograph_of(eye)
    picture = cv2.addWeighted(picture, 0.5, cv2.merge([picture[..., 1]] * 3), 0.5, 0)
    on_vessels, flat = np.flatnonzero(classes), picture.reshape(-1, 3)
    flat[on_vessels] = flat[on_vessels] // 3 + _CLASSES[classes.ravel()[on_vessels]] // 3 * 2
    thin = max(1, round(eye.frame.scale * eye.frame.field_px / _LINES_PER_FIELD))

    def line(xy: np.ndarray, colour: Colour, thickness: int = thin, closed: bool = False) -> None:
        points = np.rint(xy * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(picture, [points], closed, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)

    for ring in _RINGS:
        x, y, diameter = (row.get(column) for column in (ring.x, ring.y, ring.diameter))
        if x is not None and y is not None and diameter is not None:
            turn = ring.times * diameter / 2 * np.exp(2j * np.pi * np.arange(180) / 180)
            line(np.column_stack([x + turn.real, y + turn.imag]), ring.colour, closed=True)
    for runs, colour in (disc_runs(eye), _DISC), (cup_runs(eye), _CUP):
        if len(runs):
            ends = np.concatenate([runs[:, [1, 0]], runs[:, [2, 0]] - np.array([1, 0], np.int32)])
            line(cv2.convexHull(np.ascontiguousarray(ends))[:, 0], colour, closed=True)
    for trunk in eye.found.get("trunks", ()):
        line(trunk.points[:, ::-1], _TRUNKS[trunk.kind], thin * (3 if trunk.rank < 3 else 1))
    return io.encode_png(picture)
