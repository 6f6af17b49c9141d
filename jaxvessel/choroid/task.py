"""The choroid as a task of the archive runner."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxvessel.archive import Column, Input, Output, Summary, Task, run_archive
from jaxvessel.choroid.analyse import Choroid, analyse
from jaxvessel.choroid.columns import COLUMNS
from jaxvessel.choroid.curves import shown_scan
from jaxvessel.choroid.folders import heyex_export, slices_among
from jaxvessel.choroid.model import load_choroid_model
from jaxvessel.choroid.pictures import overlay, thickness_map
from jaxvessel.choroid.protocol import choroid_protocol
from jaxvessel.choroid.read import read_input
from jaxvessel.choroid.scan import Options
from jaxvessel.errors import InputError, UsageError
from jaxvessel.io import encode_png
from jaxvessel.io.sides import listed_side
from jaxvessel.io.tables import cell, parse_number, rows_to_csv
from jaxvessel.models import Model
from jaxvessel.report import Layer, Preview

_REVISION = 2  # Raise it when results change, so that a resumed run does not mix the two.
_NUMBERS_IN_LISTS = {
    "spacing_um": ("axial_um", "lateral_um", "between_scans_um"),
    "fovea": ("fovea_column", "fovea_scan"),
    "series": ("series",),
}
_WORDS_IN_LISTS = ("pattern", "first_scan")


def choroid_archive(
    inputs: Any, out: Any, *, slices: bool | None = None, overlays: bool = False, **options: Any
) -> Summary:
    """Find and measure the choroid in every input, as `jaxvessel choroid` does.

    The other keywords are those of `Options` and `run_archive`.
    With `slices`, a folder's numbered pictures are one volume. That is the default when
    `spacing_um` has a third value. With `overlays`, every B-scan of a volume is drawn.

    Example:
        >>> from jaxvessel.archive import read_results
        >>> choroid_archive("scans", "choroids", spacing_um=(3.87, 11.5)).done
        1
        >>> [(result.name, result.row["pattern"]) for result in read_results("choroids")]
        [('eye.png', 'line')]
    """
    chosen = Options(**{f.name: options.pop(f.name) for f in fields(Options) if f.name in options})
    task = ChoroidTask(chosen, load_choroid_model(chosen.model), slices, overlays)
    return run_archive(task, inputs, out, **options)


@dataclass(frozen=True)
class ChoroidTask(Task):
    """The task behind `choroid_archive`, whose arguments these are."""

    options: Options
    model: Model
    slices: bool | None = None
    overlays: bool = False
    name = "choroid"

    def columns(self) -> Sequence[Column]:
        return COLUMNS

    def settings(self) -> Mapping[str, Any]:
        settings = vars(self.options) | {"without": sorted(set(self.options.without))}
        settings["model"] = self.model.checksum
        for name in ("spacing_um", "fovea"):
            settings[name] = None if settings[name] is None else list(map(float, settings[name]))
        return {"revision": _REVISION, **settings, "slices": self.slices, "overlays": self.overlays}

    def group(self, files: Mapping[str, Input]) -> Sequence[str]:
        if export := heyex_export(files):
            return export
        has_step = self.options.spacing_um is not None and len(self.options.spacing_um) == 3
        wanted = has_step if self.slices is None else self.slices
        return slices_among(files, forced=bool(self.slices)) if wanted else ()

    def start(self, cores: int) -> Callable[[Input], Output]:
        def process(item: Input) -> Output:
            options = _with_list_columns(self.options, item)
            choroid = analyse(read_input(item, options.series), options, self.model, cores)
            return Output(choroid.measurements, _files(choroid, item.name, self.overlays))

        return process

    def run_files(self) -> Mapping[str, bytes]:
        preview = Preview(
            (Layer("masks", "regions"),),
            background="overlays",
            beside="maps",
            slice_column="fovea_scan",
            sharp="near",
        )
        return preview.run_files() | choroid_protocol(self.options, self.model).run_files()

    def threads(self, cores: int) -> int:
        return min(cores, 8)  # A volume takes hundreds of megabytes, and uses several cores itself.


def _with_list_columns(options: Options, item: Input) -> Options:
    """Replace each option for which the input's row in a list has a value."""
    changes: dict[str, Any] = {}
    for option, columns in _NUMBERS_IN_LISTS.items():
        listed = [
            parse_number(cell(item.fields, c), f"{item.name}: {c}", item.decimal_comma)
            for c in columns
        ]
        if any(value is not None for value in listed):
            given = getattr(options, option)
            given = [*np.ravel([] if given is None else given), None, None, None]
            values = [old if new is None else new for new, old in zip(listed, given, strict=False)]
            while values[-1] is None:
                values.pop()
            if None in values:
                raise InputError(f"{item.name}: the list needs {columns[values.index(None)]} too")
            changes[option] = int(values[0]) if option == "series" else values
    for option in _WORDS_IN_LISTS:
        if word := cell(item.fields, option).lower():
            changes[option] = word
    try:
        return replace(options, eye=listed_side(item.fields) or options.eye, **changes)
    except (InputError, UsageError) as error:
        raise InputError(f"{item.name}: in the list, {error}") from None


def _files(choroid: Choroid, name: str, all_overlays: bool) -> dict[str, bytes]:
    """Encode one input's masks, boundaries and pictures, by their paths in the output folder."""
    scans = len(choroid.mask)
    shown = shown_scan(scans, choroid.measurements["fovea_scan"])
    files = {
        f"boundaries/{name}.csv": choroid.boundaries.to_csv(),
        f"overlays/{name}.png": encode_png(overlay(choroid, shown)),
    }
    for folder, masks in ("masks", choroid.mask), ("lumens", choroid.lumen):
        if scans == 1:
            files[f"{folder}/{name}.png"] = encode_png(masks[0])
        else:
            files[f"{folder}/{name}.tif"] = _tiff(
                (mask * np.uint8(255) for mask in masks), masks.shape
            )
    if scans > 1:
        files[f"scans/{name}.csv"] = rows_to_csv(
            [{"scan": i} | choroid.measurer.region(i) for i in range(scans)], "scan"
        )
        if all_overlays:
            pages = (overlay(choroid, i) for i in range(scans))
            files[f"overlays/{name}.tif"] = _tiff(pages, (*choroid.mask.shape, 3))
    if (picture := thickness_map(choroid)) is not None:
        files[f"maps/{name}.png"] = encode_png(picture)
    return files


def _tiff(pages: Iterable[np.ndarray], shape: tuple[int, ...]) -> bytes:
    """Encode uint8 pages, which together have this shape, as a TIFF stack."""
    import tifffile

    tifffile.imwrite(
        file := io.BytesIO(),
        iter(pages),
        shape=shape,
        dtype=np.uint8,
        photometric="rgb" if len(shape) == 4 else "minisblack",
        compression="zlib",
        compressionargs={"level": 1},
        maxworkers=1,
    )
    return file.getvalue()
