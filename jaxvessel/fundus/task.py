"""Vessel segmentation as a task of the archive runner."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2

from jaxvessel import io
from jaxvessel.archive import Column, Input, Output, Summary, Task, run_archive
from jaxvessel.errors import UsageError
from jaxvessel.fundus.field import field_diameter_px
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.measure.task import Measuring
from jaxvessel.fundus.models import ModelSource, load_fundus_model
from jaxvessel.fundus.overlay import overlay
from jaxvessel.models import Model

_COLUMNS = [
    Column("width_px", int, "px", "Width of the photograph, the right way up"),
    Column("height_px", int, "px", "Height of the photograph, the right way up"),
    Column("fov_diameter_px", int, "px", "Longer side of the box around the field of view"),
    Column("vessel_share", float, "", "Share of the field of view that is vessel"),
    Column("laterality", str, "", "The eye, where the file states it"),
]


@dataclass
class SegmentTask(Task):
    """See `segment_archive`. It carries its model, so workers need no copy of the file."""

    model: Model
    probabilities: bool = False
    overlays: bool = False
    fov: str | None = None
    threshold: float | None = None
    precision: str | None = None
    batch_size: int | None = None
    measuring: Measuring | None = None

    name = "segment"

    def columns(self) -> Sequence[Column]:
        more = self.measuring.columns() if self.measuring else []
        return _COLUMNS + [c for c in more if all(c.name != ours.name for ours in _COLUMNS)]

    def settings(self) -> dict[str, Any]:
        return {
            "model": self.model.checksum,
            "threshold": self.threshold or self.model.threshold,
            "precision": self.precision or "auto",
            "probabilities": self.probabilities,
            "overlays": self.overlays,
            "supplied_fov": self.fov is not None,
            "measure": self.measuring is not None,
        } | (self.measuring.settings() if self.measuring else {})

    def companions(self) -> dict[str, str | None]:
        return {"fov": self.fov}

    def start(self, cores: int) -> Callable[[Input], Output]:
        from jaxvessel.fundus.segment import recent_segmenter

        cv2.setNumThreads(1)  # each core already has a photograph of its own
        self._segmenter = recent_segmenter(
            self.model,
            threshold=self.threshold,
            precision=self.precision,
            batch_size=self.batch_size,
        )
        if self.measuring:
            self._measure = self.measuring.start(
                self._segmenter, precision=self.precision, batch_size=self.batch_size
            )
        return self._process

    def threads(self, cores: int) -> int:
        return self._segmenter.threads(cores)

    def cores_per_process(self) -> int:
        # A photograph takes about a hundred short array calls, and many threads queue for the GIL.
        return 2

    def _process(self, item: Input) -> Output:
        content, fov = item.read(), item.companions.get("fov")
        result = self._segmenter(content, fov.read() if fov else None, name=item.name)
        pictures = {"masks": result.mask}
        if self.probabilities:
            pictures["probabilities"] = cv2.convertScaleAbs(result.probability, alpha=255)
        if self.overlays:
            pixels = io.read_image(content, name=item.name).pixels
            pictures["overlays"] = overlay(pixels, result.mask)
        frame = result.frame
        row = {
            "width_px": frame.shape[1],
            "height_px": frame.shape[0],
            "fov_diameter_px": round(frame.scale * field_diameter_px(frame.inside)),
            "vessel_share": round(result.vessel_share, 5),
            "laterality": frame.laterality,
        }
        files = {f"{kind}/{item.name}.png": io.encode_png(p) for kind, p in pictures.items()}
        if self.measuring:
            more = self._measure(item, result)
            return Output({**more.row, **row}, {**files, **more.files})
        return Output(row, files)


def segment_archive(
    inputs: Any,
    out: str | os.PathLike[str],
    model: ModelSource = "default",
    *,
    probabilities: bool = False,
    overlays: bool = False,
    fov: str | os.PathLike[str] | None = None,
    threshold: float | None = None,
    stride: int | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    measure: bool = False,
    pixel_size_um: float | None = None,
    disc_diameter_um: float | None = None,
    av_model: ModelSource | None = None,
    disc_model: ModelSource | None = None,
    **archive_options: Any,
) -> Summary:
    """Segment every photograph in an archive into the folder `out`. A second run resumes.

    A file that cannot be used gets a `failed` row in `results.csv` and stops nothing.

    Args:
        inputs: Files, folders, zip or tar archives, CSV lists or URLs.
        out: The output folder or URL.
        model: A shipped model's name, a model file or a `Model`.
        probabilities: Also write `probabilities/NAME.png`.
        overlays: Also write `overlays/NAME.png`.
        fov: A folder of field-of-view masks named like the photographs.
        threshold: Replaces the model's own.
        stride: Pixels between the patches of a patch network such as `liskowski`; by default 1.
        precision: "float32" or "bfloat16". By default it suits the device.
        batch_size: Windows per call to the device. By default it suits the device.
        measure: Also measure the vessels, and write `av/`, `disc/` and `fov/`.
        pixel_size_um: Microns of retina per pixel, for rows of a list that give none.
        disc_diameter_um: A disc size to assume, for microns without a pixel size.
        av_model: Replaces the shipped artery and vein model.
        disc_model: Replaces the shipped optic disc model.
        **archive_options: `ray`, `workers`, `shard` and the rest, as for `run_archive`.
    """
    loaded = load_fundus_model(model, "vessels", stride=stride, threshold=threshold)
    folder = None if fov is None else os.fspath(fov)
    task = SegmentTask(loaded, probabilities, overlays, folder, threshold, precision, batch_size)
    if measure:
        scale = Scale(option=pixel_size_um, disc_diameter_um=disc_diameter_um)
        av = load_fundus_model(av_model or "av", "av")
        task.measuring = Measuring(av, load_fundus_model(disc_model or "disc", "disc"), scale)
    elif any(x is not None for x in (pixel_size_um, disc_diameter_um, av_model, disc_model)):
        raise UsageError("sizes in microns, and artery and disc models, apply only with --measure")
    return run_archive(task, inputs, out, **archive_options)
