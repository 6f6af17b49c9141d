"""A list of stages as a task of the archive runner, and the list that `segment` runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2

from jaxvessel import io
from jaxvessel.archive import Column, Input, Output, Summary, Task, run_archive
from jaxvessel.errors import UsageError
from jaxvessel.fundus import provenance
from jaxvessel.fundus.measure.columns import Row, rounded
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.models import ModelSource, load_fundus_model
from jaxvessel.fundus.protocol import segment_protocol
from jaxvessel.fundus.stages import Eye, Stage, load_segmenters, run_stages
from jaxvessel.fundus.stages.corrections import correction_stage
from jaxvessel.fundus.stages.pictures import overlay_stage, probability_stage
from jaxvessel.fundus.stages.vessels import vessel_stage
from jaxvessel.models import Model, shipped_models
from jaxvessel.report import Preview

_CAMERA_COLUMNS = ("width_px", "height_px", "fov_diameter_px")  # a rare camera is no bad result


@dataclass
class SegmentTask(Task):
    """See `segment_archive`. Its stages carry their models, so workers need no model files."""

    stages: Sequence[Stage]
    fov: str | None = None
    precision: str | None = None
    batch_size: int | None = None
    model_names: Mapping[str, str] = field(default_factory=dict)  # of those that we ship, by key
    grades: bool = False  # whether a stage gives ruined photographs a row

    name = "segment"

    def columns(self) -> Sequence[Column]:
        columns: dict[str, Column] = {}
        for stage in self.stages:
            columns |= {c.name: c for c in stage.columns if c.name not in columns}
        return list(columns.values())

    def settings(self) -> dict[str, Any]:
        checksums = {key: model.checksum for key, model in self._models().items()}
        own = {"precision": self.precision or "auto", "supplied_fov": self.fov is not None}
        return checksums | own | {k: v for stage in self.stages for k, v in stage.settings.items()}

    def run_files(self) -> Mapping[str, bytes]:
        layers = [layer for stage in self.stages for layer in stage.layers]
        layers.sort(key=lambda layer: layer.style == "outline")  # or they would be painted over
        preview = Preview(
            tuple(layers),
            sharp_within="fov",
            not_ranked=_CAMERA_COLUMNS,
            rings=tuple(ring for stage in self.stages for ring in stage.rings),
            legend=" ".join(stage.legend for stage in self.stages if stage.legend),
        )
        protocol = segment_protocol(models := self._models(), self.model_names, self.settings())
        return preview.run_files() | protocol.run_files() | provenance.run_files(models.values())

    def correctable(self) -> tuple[str, ...]:
        return tuple(folder for stage in self.stages for folder in stage.correctable)

    def companions(self) -> dict[str, str | None]:
        return {"fov": self.fov}

    def start(self, cores: int) -> Callable[[Input], Output]:
        cv2.setNumThreads(1)  # each core already has a photograph of its own
        self._segmenters = load_segmenters(
            self.stages, precision=self.precision, batch_size=self.batch_size
        )
        return self._process

    def threads(self, cores: int) -> int:
        return max(segmenter.threads(cores) for segmenter in self._segmenters.values())

    def cores_per_process(self) -> int:
        # Measuring makes hundreds of short array calls, and many threads would queue for the GIL.
        return 2

    def _models(self) -> dict[str, Model]:
        return {key: model for stage in self.stages for key, model in stage.models.items()}

    def _process(self, item: Input) -> Output:
        from jaxvessel.fundus.frame import read_frame

        content, fov = read_picture(item, item.name), item.companions.get("fov")
        mask = read_picture(fov, f"{item.name}: its field-of-view mask") if fov else None
        frame = read_frame(content, mask, name=item.name, allow_blank=self.grades)

        fresh = Eye(frame, self._segmenters, content, item.fields, item.decimal_comma)

        def analyse(found: dict[str, Any]) -> tuple[Row, dict[str, bytes]]:
            eye = replace(fresh, found=found, row={})
            run_stages(self.stages, eye)
            encoders = (each for stage in self.stages for each in stage.files.items())
            return rounded(eye.row), {folder: encode(eye) for folder, encode in encoders}

        row, files = analyse({})
        if item.edits:
            from jaxvessel.fundus.corrections import corrections

            if found := corrections(frame, item.edits, files):
                row, files = analyse(found)
        return Output(row, {f"{folder}/{item.name}.png": png for folder, png in files.items()})


def read_picture(item: Input, name: str) -> bytes:
    """Return a file's content, but refuse a large one that is no image from its first bytes."""
    return item.read(check=lambda head: io.check_image(head, name))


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
    disc_fovea_um: float | None = None,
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
        precision: "int8", "float32" or "bfloat16". By default it suits the device.
        batch_size: Windows per call to the device. By default it suits the device.
        measure: Also measure the vessels, and write `av/`, `disc/` and `cup/`. A photograph is
            measured again if one of those pictures, or its mask, has been edited.
        pixel_size_um: Microns of retina per pixel, for rows of a list that give none.
        disc_diameter_um: A disc size to assume, for microns without a pixel size.
        disc_fovea_um: A distance from disc to fovea to assume. It outranks the disc's size.
        av_model: Replaces the shipped artery and vein model.
        disc_model: Replaces the shipped optic disc model.
        **archive_options: `ray`, `workers`, `shard` and the rest, as for `run_archive`.

    Example:
        >>> segment_archive("photos", "out").done
        2
        >>> segment_archive("photos", "out").done  # nothing is left to do
        0
    """
    loaded = load_fundus_model(model, "vessels", stride=stride, threshold=threshold)
    stages = [vessel_stage(loaded, threshold, refuse=not measure)]
    if probabilities:
        stages.append(probability_stage())
    if overlays and not measure:
        stages.append(overlay_stage())
    if measure:
        from jaxvessel.fundus.measure.photograph import measuring_stages
        from jaxvessel.fundus.stages.overlay import measured_overlay_stage

        scale = Scale(
            option=pixel_size_um, disc_diameter_um=disc_diameter_um, disc_fovea_um=disc_fovea_um
        )
        stages += measuring_stages(av_model or "av", disc_model or "disc", scale)
        stages += [correction_stage(), measured_overlay_stage(overlays)]
    elif any(
        x is not None
        for x in (pixel_size_um, disc_diameter_um, disc_fovea_um, av_model, disc_model)
    ):
        raise UsageError("sizes in microns, and artery and disc models, apply only with --measure")
    sources = {"model": model, "av_model": av_model or "av", "disc_model": disc_model or "disc"}
    sources["landmark_model"] = "disc"
    names = {key: str(source) for key, source in sources.items() if source in shipped_models()}
    fields = None if fov is None else os.fspath(fov)
    task = SegmentTask(stages, fields, precision, batch_size, names, grades=measure)
    return run_archive(task, inputs, out, **archive_options)
