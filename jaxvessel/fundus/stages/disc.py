"""The stage that finds the optic disc, the cup and the fovea."""

import numpy as np

from jaxvessel import io
from jaxvessel.fundus.landmarks.locate import Landmarks, disc_alone, locate
from jaxvessel.fundus.landmarks.network import finds_landmarks
from jaxvessel.fundus.measure.disc import Disc
from jaxvessel.fundus.stages import Eye, Stage, once_per_eye
from jaxvessel.models import Model, load_model
from jaxvessel.report import Layer


def disc_stage(model: Model) -> Stage:
    """Return the stage that leaves `Landmarks` in `found["landmarks"]`.

    It also leaves each of "disc", "cup" and "fovea", or why there is none, unless that is there
    already. Beside a model that finds only the disc, the shipped one finds the rest.
    """
    rest = {} if finds_landmarks(model) else {"landmark_model": load_model("disc")}
    return Stage(
        _find_landmarks,
        files={"disc": _disc_png, "cup": _cup_png},
        layers=[Layer("disc", "outline", (255, 255, 0)), Layer("cup", "outline", (0, 255, 0))],
        models={"disc_model": model} | rest,
    )


@once_per_eye
def disc_runs(eye: Eye) -> np.ndarray:
    """Return the disc as runs at the photograph's size. There are none if it was not found."""
    return _runs(eye, eye.found["disc"])


def cup_runs(eye: Eye) -> np.ndarray:
    """Return the cup as runs at the photograph's size. There are none if it was not found."""
    return _runs(eye, eye.found["cup"])


def _runs(eye: Eye, region: Disc | str) -> np.ndarray:
    if isinstance(region, str):
        return np.empty((0, 4), np.int32)
    return eye.frame.restore_runs(region.mask(eye.frame.inside.shape))


def _find_landmarks(eye: Eye) -> None:
    edited, own = eye.found.get("disc"), eye.segmenters["disc_model"]
    segmenter = eye.segmenters.get("landmark_model", own)

    def from_own_disc() -> Landmarks:
        return locate(
            eye.frame, segmenter, None if segmenter is own else disc_alone(eye.frame, own)
        )

    if edited is None:
        found = eye.predict("landmarks", from_own_disc)
    else:  # the cup and the fovea are looked for again, from where the disc now is
        found = locate(eye.frame, segmenter, edited)
    eye.found["landmarks"] = found
    for name in "disc", "cup", "fovea":
        eye.found.setdefault(name, getattr(found, name))


def _disc_png(eye: Eye) -> bytes:
    return io.encode_runs_png(disc_runs(eye), eye.frame.shape)


def _cup_png(eye: Eye) -> bytes:
    return io.encode_runs_png(cup_runs(eye), eye.frame.shape)
