"""The stage that tells arteries from veins. It follows those of the vessels and the disc."""

from typing import NamedTuple

import numpy as np

from jaxvessel import io
from jaxvessel.fundus.measure.classes import classify
from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.measure.graph import build_graph, soften, unit_px
from jaxvessel.fundus.stages import Eye, Stage, once_per_eye
from jaxvessel.models import Model
from jaxvessel.report import Layer
from jaxvessel_kernels import maps

_COLOURS = [(0, 0, 0), (255, 0, 0), (0, 0, 255), (0, 255, 0)]  # background, artery, vein, crossing
# The vessel model sees finer vessels, but draws arteries too wide beside veins: alone, it reads AVR
# high. So arteries and veins take their edges from both models. Chosen on training rows.
_VESSEL_SHARE = 0.5
_LEVEL = 0.46
# A narrow camera magnifies, which shows in the disc's share of the field. Classes are then steadier
# with a second look at a reduced picture, though its edges are worse. Chosen on training rows.
_LARGE_DISC = (0.135, 0.165)  # the second look counts for more and more, so that nothing jumps
_SECOND_ZOOM = 2 / 3


class ArteriesAndVeins(NamedTuple):
    """Maps on the frame."""

    blend: np.ndarray  # float32 (h, w): the two models' mean, at `_LEVEL` on a vessel's edge
    classes: np.ndarray  # uint8 (h, w) of `ARTERY`, `VEIN` or both, on and beside the vessels
    evidence: np.ndarray  # float32 (h, w, 2): the probabilities that the classes came from


def artery_and_vein_stage(model: Model) -> Stage:
    """Return the stage that leaves `ArteriesAndVeins` in `found["av"]`."""
    return Stage(
        _separate,
        files={"av": _av_png},
        layers=[Layer("av", "colours")],
        models={"av_model": model},
    )


@once_per_eye
def av_runs(eye: Eye) -> np.ndarray:
    """Return runs at the photograph's size: 1 for artery, 2 for vein and 3 for a crossing."""
    av = eye.found["av"]
    return eye.frame.restore_runs(av.blend, _LEVEL, av.classes)


def _separate(eye: Eye) -> None:
    frame, disc, segmenter = eye.frame, eye.found["disc"], eye.segmenters["av_model"]
    edges = evidence = eye.predict("av", lambda: segmenter.probabilities(frame))
    share = 2 * disc.radius / frame.field_px if isinstance(disc, Disc) else 0
    if weight := float(np.interp(share, _LARGE_DISC, (0, 0.5))):
        reduced = eye.predict("reduced av", lambda: segmenter.probabilities(frame, _SECOND_ZOOM))
        evidence = edges + weight * (reduced - edges)
    vessels = eye.found["vessels"]
    shift = _VESSEL_SHARE * (_LEVEL - vessels.threshold)
    blend = maps.blend(vessels.working, edges, _VESSEL_SHARE, shift)
    soft = soften(blend, _LEVEL)
    classes = classify(build_graph(soft, unit_px(frame.field_px)), soft, evidence)
    eye.found["av"] = ArteriesAndVeins(blend, classes, evidence)


def _av_png(eye: Eye) -> bytes:
    return io.encode_runs_png(av_runs(eye), eye.frame.shape, _COLOURS)
