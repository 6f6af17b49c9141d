"""The first stage of every run: the field of view and the vessels."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxvessel import io
from jaxvessel.archive import Column
from jaxvessel.fundus.stages import Eye, Stage, once_per_eye
from jaxvessel.models import Model
from jaxvessel.report import Layer

_COLUMNS = (
    Column("width_px", int, "px", "Width of the photograph, the right way up"),
    Column("height_px", int, "px", "Height of the photograph, the right way up"),
    Column("fov_diameter_px", int, "px", "Longer side of the box around the field of view"),
    Column("vessel_share", float, "", "Share of the field of view that is vessel"),
    Column("laterality", str, "", "The eye: L or R"),
    Column("dropped", str, "", "Frames or channels of the file that were not looked at"),
    Column("precision", str, "", "The number format that the models ran in; + joins several"),
)


def vessel_stage(model: Model, threshold: float | None = None, *, refuse: bool = True) -> Stage:
    """Return the stage that leaves a `Segmentation` in `found["vessels"]`.

    Unless it is to `refuse` a picture without vessels, a later stage must decide on that.
    """
    threshold = threshold or model.threshold
    return Stage(
        partial(_find_vessels, threshold, refuse),
        columns=_COLUMNS,
        files={"masks": _mask_png, "fov": _field_png},
        layers=[Layer("masks")],
        models={"model": model},
        settings={"threshold": threshold},
    )


def _find_vessels(threshold: float, refuse: bool, eye: Eye) -> None:
    from jaxvessel.fundus.field import blank_error, blank_shade  # late, as it loads Numba

    frame, segmenter = eye.frame, eye.segmenters["model"]
    vessels = eye.predict("vessels", lambda: segmenter.segment_frame(frame, refuse=False))
    if refuse and not vessels.has_vessels:
        if shade := blank_shade(frame.pixels, frame.inside):
            raise blank_error(frame.name, shade)
        vessels.require_retina()
    if threshold != vessels.threshold:
        vessels = replace(vessels, threshold=threshold)
    eye.found["vessels"] = vessels
    eye.row |= {
        "width_px": frame.shape[1],
        "height_px": frame.shape[0],
        "fov_diameter_px": round(frame.scale * frame.field_px),
        "vessel_share": round(vessels.vessel_share, 5),
        "laterality": frame.laterality,
        "dropped": frame.dropped,
        "precision": "+".join(dict.fromkeys(each.precision for each in eye.segmenters.values())),
    }


@once_per_eye
def mask_runs(eye: Eye) -> np.ndarray:
    """Return the vessels as runs at the photograph's size."""
    vessels = eye.found["vessels"]
    return eye.frame.restore_runs(vessels.working, vessels.threshold)


def _mask_png(eye: Eye) -> bytes:
    return io.encode_runs_png(mask_runs(eye), eye.frame.shape)


def _field_png(eye: Eye) -> bytes:
    frame = eye.frame
    if "no_retina" in eye.found:  # the report shows the field unblurred, and this may carry a name
        return io.encode_png(np.zeros(frame.shape, bool))
    if frame.supplied is not None:
        return io.encode_png(frame.supplied)
    return io.encode_runs_png(frame.restore_runs(frame.inside), frame.shape)
