"""Measures masks over an archive: a user's own, or those in an output folder of `segment`."""

import logging
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from jaxvessel import io
from jaxvessel.archive import (
    Column,
    Input,
    Output,
    Summary,
    Task,
    read_record,
    read_results,
    run_archive,
    storage,
)
from jaxvessel.errors import InputError, UsageError
from jaxvessel.fundus.measure.columns import DEFINITIONS, MASK_COLUMNS, rounded
from jaxvessel.fundus.measure.pixel_size import Scale
from jaxvessel.fundus.protocol import mask_protocol
from jaxvessel.fundus.task import SegmentTask, read_picture
from jaxvessel.report import Preview

if TYPE_CHECKING:  # it loads Numba, which the driver of a run does without
    from jaxvessel.fundus.frame import Frame

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskTask(Task):
    """See `measure_archive`.

    Attributes:
        folders: Those of the masks that go with each input, by their kind.
        scale: The options for microns.
        segmented: For pictures from an output folder, the photographs whose rows there are ok.
        finds_field: Whether the field of view must be found in those, for want of masks of it.
        keeps_scale: Whether the pixel sizes in their list apply.
    """

    folders: Mapping[str, str | None]
    scale: Scale
    segmented: Mapping[str, Input] | None = None
    finds_field: bool = False
    keeps_scale: bool = False

    name = "measure"

    def columns(self) -> Sequence[Column]:
        return MASK_COLUMNS

    def settings(self) -> dict[str, Any]:
        supplied = {f"supplied_{key}": bool(folder) for key, folder in self.folders.items()}
        return {"measurements": DEFINITIONS} | self.scale.settings() | supplied

    def run_files(self) -> Mapping[str, bytes]:
        preview = Preview(sharp="all", not_ranked=("fov_diameter_px",))
        return preview.run_files() | mask_protocol(self.settings()).run_files()

    def companions(self) -> Mapping[str, str | None]:
        return self.folders

    def uses_accelerator(self) -> bool:
        return False

    def start(self, cores: int) -> Callable[[Input], Output]:
        cv2.setNumThreads(1)  # each core already has a mask of its own
        return self._process

    def _process(self, item: Input) -> Output:
        from jaxvessel.fundus.measure.masks import av_maps, measure_maps, soft_map

        source = posixpath.splitext(item.name)[0]
        if self.segmented is not None and source not in self.segmented:
            raise InputError(f"{item.name}: its photograph has no ok row in that output folder")
        image = io.read_image(read_picture(item, item.name), name=item.name)
        listed = self.segmented[source] if self.segmented and self.keeps_scale else item
        scale = self.scale.with_list(listed.fields, listed.decimal_comma)
        try:
            maps = av_maps(image.pixels)
            for key, other in item.companions.items():
                label = f"its {key} mask"
                maps[key.removesuffix("s")] = soft_map(read_picture(other, label), label)
            frame = None
            if self.segmented and ("fov" in maps or self.finds_field):
                frame = _frame_of(self.segmented[source], maps.get("fov"), image.shape)
            size_um = frame.pixel_size_um if frame else image.pixel_size_um
            row = measure_maps(maps, replace(scale, dicom=size_um), frame)
        except InputError as error:
            raise InputError(f"{item.name}: {error}") from None
        return Output(rounded(row), {})


def _frame_of(photograph: Input, fov: np.ndarray | None, shape: tuple[int, int]) -> "Frame | None":
    """Return the photograph as `segment` read it, or None if it has gone or changed."""
    from jaxvessel.fundus.measure.masks import frame_for

    try:
        frame = frame_for(read_picture(photograph, photograph.name), fov, photograph.name)
    except InputError:
        return None
    return frame if frame.shape == shape else None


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

    Example:
        >>> measure_archive("results", "measured").done
        2
        >>> next(read_results("measured")).row["width_source"]
        'photograph'
    """
    scale = Scale(option=pixel_size_um, disc_diameter_um=disc_diameter_um)
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    given = {"disc": disc, "fov": fov, "vessels": vessels}
    folders = {key: os.fspath(folder) if folder else None for key, folder in given.items()}
    folder_inputs = (path for path in inputs if not os.fspath(path).lower().endswith(io.SUFFIXES))
    outputs = list(filter(None, map(_output_folder, folder_inputs)))
    if not outputs:
        return run_archive(MaskTask(folders, scale), inputs, out, **archive_options)
    if len(inputs) > 1:
        raise UsageError(f"{outputs[0][0]} is an output folder: measure it with no other input")
    root, kind = outputs[0]
    made = {"disc": "disc", "fov": "fov"} | ({"vessels": "masks"} if kind == "av" else {})
    for key, name in made.items():
        if not folders[key] and storage.exists(f"{root}/{name}"):
            folders[key] = f"{root}/{name}"
    _log.info("Measuring the pictures in %s/%s", root, kind)
    # Without --measure, release 0.1.0 wrote no fov/.
    settings = read_record(root)["settings"]
    find_field = not (folders["fov"] or settings.get("supplied_fov"))
    if keeps_scale := scale == Scale():
        # The fovea is not looked for here, and the disc alone would give other microns.
        disc_um = None if settings.get("disc_fovea_um") else settings.get("disc_diameter_um")
        scale = Scale(option=settings.get("pixel_size_um"), disc_diameter_um=disc_um)
    ok = (result for result in read_results(root) if result.status == "ok")
    task = MaskTask(
        folders, scale, {result.name: result.input for result in ok}, find_field, keeps_scale
    )
    return run_archive(task, [f"{root}/{kind}"], out, **archive_options)


def _output_folder(path: str | os.PathLike[str]) -> tuple[str, str] | None:
    """Return the output folder at or just above a path, and "av" or "masks" to measure in it."""
    location = storage.locate(path)
    parent, _, last = location.rpartition("/")
    for root, kind in [(location, "av"), (location, "masks"), (parent, last)]:
        if kind in ("av", "masks") and storage.exists(f"{root}/{kind}"):
            with suppress(UsageError):  # a user's own folder, which has no record of a run
                return (root, kind) if read_record(root)["task"] == SegmentTask.name else None
    return None
