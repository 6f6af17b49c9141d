"""The stage that measures the vessels and scores the photograph. It writes no files."""

from dataclasses import replace
from functools import partial

from jaxvessel.fundus.measure.classes import confidence
from jaxvessel.fundus.measure.columns import COLUMNS, DEFINITIONS
from jaxvessel.fundus.measure.morphometry import measure_retina
from jaxvessel.fundus.measure.pictures import as_runs, read_retina
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.measure.quality import quality
from jaxvessel.fundus.stages import Eye, Stage
from jaxvessel.fundus.stages.arteries_and_veins import av_runs
from jaxvessel.fundus.stages.disc import disc_runs
from jaxvessel.fundus.stages.vessels import mask_runs
from jaxvessel_kernels.shrink import coverage


def measurement_stage(scale: Scale) -> Stage:
    """Return the stage that fills `COLUMNS`, and leaves a list of `Trunk` in `found["trunks"]`.

    It measures the pictures that are written, or those in `found["edited"]` by the same folders.
    """
    settings = {"measure": True, "measurements": DEFINITIONS} | scale.settings()
    return Stage(partial(_measure, scale), columns=COLUMNS, settings=settings)


def _measure(scale: Scale, eye: Eye) -> None:
    frame, found = eye.frame, eye.found
    edited = found.get("edited", {})
    runs = {
        folder: as_runs(edited[folder]) if folder in edited else made(eye)
        for folder, made in [("masks", mask_runs), ("av", av_runs), ("disc", disc_runs)]
    }
    no_disc = found["disc"] if isinstance(found["disc"], str) else "not found"
    retina = read_retina(frame, runs, no_disc)
    scale = replace(scale.with_list(eye.fields, eye.decimal_comma), dicom=frame.pixel_size_um)
    fovea = found.get("fovea", "not looked for")
    place = None if isinstance(fovea, str) else (fovea.row, fovea.col)
    row, found["trunks"] = measure_retina(retina, scale, place)
    sure = None
    if row["avr"] or row["avr_big3"]:
        sure = confidence(retina.graphs, found["av"].evidence, retina.centre)
    seen = retina.masks["vessel"]
    if "masks" in edited:  # quality is the photograph's, so it goes by what the model saw
        seen = coverage(mask_runs(eye), 1, frame.box, frame.inside) > 127
    eye.row = quality(frame, found["vessels"].working, seen, sure) | row | eye.row
