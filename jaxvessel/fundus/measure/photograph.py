"""Photographs in; arteries, veins, the disc and a row of measurements out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxvessel.fundus.frame import Picture, read_frame
from jaxvessel.fundus.measure.columns import Row
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.models import ModelSource, load_fundus_model
from jaxvessel.fundus.segment import Segmentation, Segmenter
from jaxvessel.fundus.stages import Eye, Stage, load_segmenters, run_stages
from jaxvessel.fundus.stages.arteries_and_veins import artery_and_vein_stage, av_runs
from jaxvessel.fundus.stages.disc import cup_runs, disc_runs, disc_stage
from jaxvessel.fundus.stages.gradability import gradability_stage
from jaxvessel.fundus.stages.landmarks import landmark_stage
from jaxvessel.fundus.stages.measurements import measurement_stage
from jaxvessel_kernels.runs import draw
from jaxvessel_kernels.vessel_classes import ARTERY, VEIN


def measuring_stages(av_model: ModelSource, disc_model: ModelSource, scale: Scale) -> list[Stage]:
    """Return the stages that follow segmentation, for `--measure` and for `Measurer` alike."""
    return [
        disc_stage(load_fundus_model(disc_model, "disc")),
        artery_and_vein_stage(load_fundus_model(av_model, "av")),
        measurement_stage(scale),
        landmark_stage(),
        gradability_stage(),
    ]


@dataclass(frozen=True, eq=False)
class Measurement:
    """One photograph's measurements. The full-size arrays are made when they are first read.

    Attributes:
        row: A value, or None, for each of `COLUMNS`.
        vessels: The segmentation that was measured.

    Example:
        >>> result = Measurer()("photos/left.jpg")
        >>> result.row["laterality"], result.artery.shape
        ('L', (600, 600))
    """

    row: Row
    vessels: Segmentation
    _eye: Eye

    @cached_property
    def av(self) -> np.ndarray:
        """uint8 (height, width): 0 background, 1 artery, 2 vein, 3 crossing."""
        return draw(av_runs(self._eye), self._eye.frame.shape)

    @cached_property
    def fov(self) -> np.ndarray:
        """bool (height, width): the field of view that was measured."""
        return self._eye.frame.restore_field(0.5)

    @cached_property
    def artery(self) -> np.ndarray:
        """bool (height, width), crossings included."""
        return self.av & ARTERY > 0

    @cached_property
    def vein(self) -> np.ndarray:
        """bool (height, width), crossings included."""
        return self.av & VEIN > 0

    @cached_property
    def disc(self) -> np.ndarray:
        """bool (height, width); all false if no disc was found."""
        return draw(disc_runs(self._eye), self._eye.frame.shape).view(bool)

    @cached_property
    def cup(self) -> np.ndarray:
        """bool (height, width); all false if no cup was found."""
        return draw(cup_runs(self._eye), self._eye.frame.shape).view(bool)

    def __repr__(self) -> str:
        return f"Measurement({self.vessels.frame.name!r}, avr={self.row['avr']})"


class Measurer:
    """Loads the three fundus models once, and measures photographs from any number of threads.

    Args:
        model: The vessel model, or a `Segmenter` of it.
        av_model: Tells arteries from veins.
        disc_model: Finds the optic disc, the cup and the fovea, or else the disc alone.
        pixel_size_um: Microns of retina per pixel. It overrides a DICOM file's own.
        disc_diameter_um: A disc size to assume, for microns without a pixel size.
        disc_fovea_um: A distance from disc to fovea to assume, which outranks that.
        **engine_options: `precision`, `batch_size` and `devices`, as for `Segmenter`.

    Example:
        >>> from skimage.data import retina
        >>> Measurer()(retina()).row["fov_source"]
        'photograph'
    """

    def __init__(
        self,
        model: ModelSource | Segmenter = "default",
        *,
        av_model: ModelSource = "av",
        disc_model: ModelSource = "disc",
        pixel_size_um: float | None = None,
        disc_diameter_um: float | None = None,
        disc_fovea_um: float | None = None,
        **engine_options: Any,
    ) -> None:
        scale = Scale(
            option=pixel_size_um, disc_diameter_um=disc_diameter_um, disc_fovea_um=disc_fovea_um
        )
        self._stages = measuring_stages(av_model, disc_model, scale)
        self.segmenter = (
            model if isinstance(model, Segmenter) else Segmenter(model, **engine_options)
        )
        self.segmenter.require_vessels()
        self._segmenters = load_segmenters(self._stages, **engine_options)

    def __call__(
        self, image: Picture, fov: Picture | None = None, *, name: str | None = None
    ) -> Measurement:
        """Segment and measure one photograph, or raise an `InputError` that names it."""
        frame = read_frame(image, fov, name=name, allow_blank=True)
        return self.measure(self.segmenter.segment_frame(frame, refuse=False))

    def measure(self, vessels: Segmentation) -> Measurement:
        """Measure a photograph that has been segmented."""
        eye = Eye(vessels.frame, self._segmenters, found={"vessels": vessels})
        run_stages(self._stages, eye)
        eye.segmenters, eye.predictions = {}, {}  # so that a result is small, and can be pickled
        return Measurement(eye.row, vessels, eye)
