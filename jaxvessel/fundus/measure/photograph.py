"""Photographs in; arteries, veins, the disc and a row of measurements out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from jaxvessel.fundus.field import field_diameter_px
from jaxvessel.fundus.frame import Frame, Picture
from jaxvessel.fundus.measure.classes import classify, confidence
from jaxvessel.fundus.measure.columns import Row
from jaxvessel.fundus.measure.disc import Disc, find_disc
from jaxvessel.fundus.measure.graph import LEVEL, build_graph, class_graphs, unit_px
from jaxvessel.fundus.measure.morphometry import Retina, measure_retina
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.measure.quality import quality
from jaxvessel.fundus.models import ModelSource, load_fundus_model
from jaxvessel.fundus.segment import Segmentation, Segmenter
from jaxvessel_kernels.vessel_classes import ARTERY, VEIN

# Indexed by `Measurement.av`: background, artery, vein, crossing.
AV_COLOURS = [(0, 0, 0), (255, 0, 0), (0, 0, 255), (0, 255, 0)]
# The vessel model sees finer vessels, but draws arteries too wide beside veins: alone, it reads AVR
# high. So arteries and veins take their edges from both models. Chosen on training rows.
_VESSEL_SHARE = 0.5
_AV_LEVEL = 0.46
# A narrow camera magnifies, which shows in the disc's share of the field. Classes are then steadier
# with a second look at a reduced picture, though its edges are worse. Chosen on training rows.
_LARGE_DISC = (0.135, 0.165)  # the second look counts for more and more, so that nothing jumps
_SECOND_ZOOM = 2 / 3


@dataclass(frozen=True, eq=False)
class Measurement:
    """One photograph's measurements. The full-size arrays are made when they are first read.

    Attributes:
        row: A value, or None, for each of `COLUMNS`.
        vessels: The segmentation that was measured.
    """

    row: Row
    vessels: Segmentation
    _blend: np.ndarray
    _classes: np.ndarray
    _disc: Disc | str

    @cached_property
    def av(self) -> np.ndarray:
        """uint8 (height, width): 0 background, 1 artery, 2 vein, 3 crossing."""
        labels = _enlarged(self.vessels.frame, self._classes)
        labels *= self.vessels.frame.restore_mask(self._blend, _AV_LEVEL)
        return labels

    @cached_property
    def fov(self) -> np.ndarray:
        """bool (height, width): the field of view that was measured."""
        frame = self.vessels.frame
        if frame.supplied is not None:
            return frame.supplied
        return _enlarged(frame, frame.inside.view(np.uint8)).view(bool)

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
        frame = self.vessels.frame
        if isinstance(self._disc, str):
            return np.zeros(frame.shape, bool)
        return frame.restore_mask(self._disc.mask(frame.inside.shape))

    def __repr__(self) -> str:
        return f"Measurement({self.vessels.frame.name!r}, avr={self.row['avr']})"


class Measurer:
    """The three loaded models. It may be called from many threads at once.

    Args:
        model: The vessel model, or a `Segmenter` of it.
        av_model: Tells arteries from veins.
        disc_model: Finds the optic disc.
        pixel_size_um: Microns of retina per pixel. It overrides a DICOM file's own.
        disc_diameter_um: A disc size to assume, for microns without a pixel size.
        **engine_options: `precision`, `batch_size` and `devices`, as for `Engine`.
    """

    def __init__(
        self,
        model: ModelSource | Segmenter = "default",
        *,
        av_model: ModelSource = "av",
        disc_model: ModelSource = "disc",
        pixel_size_um: float | None = None,
        disc_diameter_um: float | None = None,
        **engine_options: Any,
    ) -> None:
        self._scale = Scale(option=pixel_size_um, disc_diameter_um=disc_diameter_um)
        vessels = load_fundus_model(
            model.model if isinstance(model, Segmenter) else model, "vessels"
        )
        self.segmenter = (
            model if isinstance(model, Segmenter) else Segmenter(vessels, **engine_options)
        )
        self._av = Segmenter(load_fundus_model(av_model, "av"), **engine_options)
        self._disc = Segmenter(load_fundus_model(disc_model, "disc"), **engine_options)

    def __call__(
        self, image: Picture, fov: Picture | None = None, *, name: str | None = None
    ) -> Measurement:
        """Segment and measure one photograph, or raise an `InputError` that names it."""
        return self.measure(self.segmenter(image, fov, name=name))

    def measure(self, vessels: Segmentation, listed_pixel_size: str = "") -> Measurement:
        """Measure a photograph that has been segmented."""
        frame = vessels.frame
        field_px = float(field_diameter_px(frame.inside))
        soft_disc = _soft(self._disc.probabilities(frame)[..., 0], self._disc.threshold)
        disc = find_disc(soft_disc, field_px)
        av = evidence = self._av.probabilities(frame)
        share = 2 * disc.radius / field_px if isinstance(disc, Disc) else 0
        if weight := float(np.interp(share, _LARGE_DISC, (0, 0.5))):
            evidence = av + weight * (self._av.probabilities(frame, _SECOND_ZOOM) - av)
        scale = replace(self._scale, listed=listed_pixel_size, dicom=frame.pixel_size_um)
        return _measure_maps(vessels, av, evidence, disc, scale)


def _measure_maps(
    vessels: Segmentation, av: np.ndarray, evidence: np.ndarray, disc: Disc | str, scale: Scale
) -> Measurement:
    """All that follows the networks, on the frame. Of the two float32 (h, w, 2) maps, `av` gives
    the edges and `evidence` the classes.
    """
    frame = vessels.frame
    field_px = float(field_diameter_px(frame.inside))
    unit = unit_px(field_px)
    soft = _soft(vessels.working, vessels.threshold)
    graph = build_graph(soft, unit)
    blend = _blend(vessels, *cv2.split(av))
    soft_av = _soft(blend, _AV_LEVEL)
    classes = classify(build_graph(soft_av, unit), soft_av, *cv2.split(evidence))
    artery, vein = soft_av * (classes & ARTERY), soft_av * (classes >> 1)
    graphs = {"vessel": graph} | class_graphs(artery, vein, unit)
    masks = {"vessel": soft > 127, "artery": artery > 127, "vein": vein > 127}
    zoom = np.divide(frame.box[2:], frame.inside.shape)
    to_input = np.stack([zoom, np.add(frame.box[:2], (zoom - 1) / 2)])
    source = "photograph" if frame.supplied is None else "mask"
    retina = Retina(masks, graphs, frame.inside, field_px, source, disc, to_input)
    row = measure_retina(retina, scale)
    sure = confidence(graphs, evidence, disc) if isinstance(disc, Disc) and row["avr"] else None
    row = quality(frame, vessels.working, masks["vessel"], sure) | row
    return Measurement(row, vessels, blend, classes, disc)


def _blend(vessels: Segmentation, artery: np.ndarray, vein: np.ndarray) -> np.ndarray:
    """float32 (h, w), at `_AV_LEVEL` on the edges of arteries and veins."""
    either = cv2.min(cv2.add(artery, vein), (1.0,))
    shift = _VESSEL_SHARE * (_AV_LEVEL - vessels.threshold)
    return cv2.addWeighted(vessels.working, _VESSEL_SHARE, either, 1 - _VESSEL_SHARE, shift)


def _soft(probability: np.ndarray, threshold: float) -> np.ndarray:
    """uint8, with the threshold at `LEVEL`. It is linear, so edges stay where they are."""
    gain = LEVEL / min(threshold, 1 - threshold)
    return cv2.addWeighted(
        probability, gain, probability, 0, LEVEL - gain * threshold, dtype=cv2.CV_8U
    )


def _enlarged(frame: Frame, labels: np.ndarray) -> np.ndarray:
    """uint8 (h, w) labels on the frame, at the photograph's size."""
    top, left, height, width = frame.box
    out = np.zeros(frame.shape, np.uint8)
    part = out[top : top + height, left : left + width]
    labels = cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    part[...] = labels[: part.shape[0], : part.shape[1]]
    return out
