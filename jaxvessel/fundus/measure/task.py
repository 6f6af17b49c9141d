"""Measuring over an archive: beside segmentation, or of masks alone."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cv2

from jaxvessel import io
from jaxvessel.archive import Column, Input, Output, Summary, Task, run_archive, storage
from jaxvessel.errors import InputError
from jaxvessel.fundus.measure.columns import COLUMNS, DEFINITIONS, MASK_COLUMNS, Row
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.io.tables import cell
from jaxvessel.models import Model

if TYPE_CHECKING:
    from jaxvessel.fundus.segment import Segmentation, Segmenter

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measuring:
    """What `--measure` adds to the task that segments photographs."""

    av_model: Model
    disc_model: Model
    scale: Scale

    def columns(self) -> Sequence[Column]:
        return COLUMNS

    def settings(self) -> dict[str, Any]:
        models = {"av_model": self.av_model.checksum, "disc_model": self.disc_model.checksum}
        return _settings(self.scale) | models

    def start(
        self, segmenter: "Segmenter", **engine_options: Any
    ) -> Callable[[Input, "Segmentation"], Output]:
        from jaxvessel.fundus.measure.photograph import AV_COLOURS, Measurer

        measurer = Measurer(
            segmenter,
            av_model=self.av_model,
            disc_model=self.disc_model,
            pixel_size_um=self.scale.option,
            disc_diameter_um=self.scale.disc_diameter_um,
            **engine_options,
        )

        def process(item: Input, vessels: "Segmentation") -> Output:
            result = measurer.measure(vessels, cell(item.fields, "pixel_size_um"))
            files = {
                f"av/{item.name}.png": io.encode_png(result.av, AV_COLOURS),
                f"disc/{item.name}.png": io.encode_png(result.disc),
                f"fov/{item.name}.png": io.encode_png(result.fov),
            }
            return Output(_rounded(result.row), files)

        return process


@dataclass(frozen=True)
class MaskTask(Task):
    """See `measure_archive`."""

    folders: dict[str, str | None]  # of the masks that go with each input
    scale: Scale

    name = "measure"

    def columns(self) -> Sequence[Column]:
        return MASK_COLUMNS

    def settings(self) -> dict[str, Any]:
        supplied = {f"supplied_{key}": bool(folder) for key, folder in self.folders.items()}
        return _settings(self.scale) | supplied

    def companions(self) -> dict[str, str | None]:
        return self.folders

    def uses_accelerator(self) -> bool:
        return False

    def start(self, cores: int) -> Callable[[Input], Output]:
        cv2.setNumThreads(1)  # each core already has a mask of its own
        return self._process

    def _process(self, item: Input) -> Output:
        from jaxvessel.fundus.measure.masks import av_maps, measure_maps, soft_map

        image = io.read_image(item.read(), name=item.name)
        listed = cell(item.fields, "pixel_size_um")
        scale = Scale(listed, self.scale.option, image.pixel_size_um, self.scale.disc_diameter_um)
        try:
            maps = av_maps(image.pixels)
            for key, other in item.companions.items():
                maps[key.removesuffix("s")] = soft_map(other.read(), f"its {key} mask")
            return Output(_rounded(measure_maps(maps, scale)), {})
        except InputError as error:
            raise InputError(f"{item.name}: {error}") from None


def measure_archive(
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    disc: str | os.PathLike[str] | None = None,
    fov: str | os.PathLike[str] | None = None,
    vessels: str | os.PathLike[str] | None = None,
    pixel_size_um: float | None = None,
    disc_diameter_um: float | None = None,
    **archive_options: Any,
) -> Summary:
    """Measure every mask in an archive into `out/results.csv`. A second run resumes.

    Args:
        inputs: Masks of vessels, white on black, or of arteries in red and veins in blue: files,
            folders, archives, CSV lists or URLs. Or one output folder of `segment_archive`.
        out: The output folder or URL.
        disc: A folder of optic disc masks named like the inputs.
        fov: A folder of field-of-view masks named like the inputs.
        vessels: A folder of masks of all vessels, where those are more than the inputs show.
        pixel_size_um: Microns of retina per pixel, for rows of a list that give none.
        disc_diameter_um: A disc size to assume, for microns without a pixel size.
        **archive_options: `ray`, `workers`, `shard` and the rest, as for `run_archive`.
    """
    scale = Scale(option=pixel_size_um, disc_diameter_um=disc_diameter_um)
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if len(inputs) == 1 and (made := _picture_folders(inputs[0])):
        inputs = [made.get("av") or made["masks"]]
        disc, fov = disc or made.get("disc"), fov or made.get("fov")
        vessels = vessels or (made.get("masks") if "av" in made else None)
        _log.info("Measuring the pictures in %s", ", ".join(f"{kind}/" for kind in made))
    folders = {"disc": disc, "fov": fov, "vessels": vessels}
    task = MaskTask({key: os.fspath(f) if f else None for key, f in folders.items()}, scale)
    return run_archive(task, inputs, out, **archive_options)


def _picture_folders(path: str | os.PathLike[str]) -> dict[str, str]:
    """The folders of masks in an output folder of `segment_archive`; nothing for another path."""
    folders = {kind: f"{storage.locate(path)}/{kind}" for kind in ("av", "masks", "disc", "fov")}
    found = {kind: folder for kind, folder in folders.items() if storage.exists(folder)}
    is_output = storage.exists(f"{storage.locate(path)}/results.csv")
    return found if is_output and found.keys() & {"av", "masks"} else {}


def _settings(scale: Scale) -> dict[str, Any]:
    return {
        "measurements": DEFINITIONS,
        "pixel_size_um": scale.option,
        "disc_diameter_um": scale.disc_diameter_um,
    }


def _rounded(row: Row) -> Row:
    return {key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in row.items()}
