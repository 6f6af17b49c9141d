"""Reads an OCT scan from a file, from a folder of slices or from an array."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jaxvessel.archive import Input, natural_order
from jaxvessel.choroid import vendors
from jaxvessel.choroid.dicom import with_dicom_layout
from jaxvessel.choroid.folders import check_numbering, heyex_export, slices_among
from jaxvessel.choroid.repeats import first_along_other_axes, keep_frames
from jaxvessel.choroid.scan import Scan
from jaxvessel.errors import InputError
from jaxvessel.io import Stack, as_frames, as_pixels, read_stack, read_stacks
from jaxvessel.io.decode_errors import Unreadable, decoding, naming

_UNREAD = (".img", ".oct", ".fds", ".sdb", ".mat", ".mhd", ".nii", ".avi", ".pdf")


def read_scan(source: Any, *, series: int | None = None) -> Scan:
    """Read a path to a file or a folder of slices, or take an array.

    An array is (rows, columns), (rows, columns, 3) or (scans, rows, columns), of any real type.

    >>> read_scan(np.zeros((496, 768), np.uint8)).pixels.shape
    (1, 496, 768)
    """
    if isinstance(source, Scan):
        return source
    if not isinstance(source, str | os.PathLike):
        return _from_array(np.asarray(source))
    path = Path(source)
    if path.is_dir():
        names = sorted((file.name for file in path.iterdir()), key=natural_order)
        files = {name: Input.from_path(path / name) for name in names if not name.startswith(".")}
        if not (chosen := heyex_export(files) or slices_among(files, forced=True)):
            raise InputError(f"{path}: the folder holds no slices")
        return read_input(Input.from_path(path, [files[name] for name in chosen]))
    return read_input(Input.from_path(path), series)


def _from_array(array: np.ndarray) -> Scan:
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4):
        return Scan(_grey(as_pixels(array)[None], "array"))
    if array.ndim != 3:
        raise InputError(
            f"array: expected (rows, columns) or (scans, rows, columns), not {array.shape}"
        )
    return Scan(as_frames(array))


def read_input(item: Input, series: int | None = None) -> Scan:
    """Read one input of an archive. Raises `InputError` with its name and the cause."""
    data = (item.parts or (item,))[0].read()
    with _parsing(item.name):
        scan = _read_vendor(item, data, series)
    if scan is None:
        scan = _read_slices(item.name, item.parts) if item.parts else _read_picture(item.name, data)
    return replace(scan, name=item.name)


@contextmanager
def _parsing(name: str) -> Iterator[None]:
    """Turn a parser's failure into an `InputError` that names the file."""
    # A damaged float counts as missing.
    with naming(name), decoding("OCT"), np.errstate(invalid="ignore", over="ignore"):
        try:
            yield
        except InputError as error:  # In our own words, which quote no header
            raise Unreadable(str(error)) from None


def _read_vendor(item: Input, data: bytes, series: int | None) -> Scan | None:
    """Read a scanner's own format, given the input's first file, or return None for any other."""
    if data.startswith(vendors.VOL):
        return vendors.read_vol(data)
    if data and item.name.lower().endswith(".vol") and not item.parts:
        raise InputError("not a Heidelberg raw export, which begins with HSF-OCT")
    if data.startswith(vendors.FDA):
        return vendors.read_fda(data)
    if data.startswith(vendors.E2E):
        with item.local_path() as path:
            return vendors.read_e2e(path, series)
    if vendors.is_heyex_xml(data):
        files = {part.name.rpartition("/")[2].lower(): part for part in item.parts}

        def sibling(number: int, name: str) -> np.ndarray:
            # The name is not repeated, because it comes from a header that names the patient.
            if (part := files.get(name.lower())) is None:
                raise InputError(
                    f"the picture of B-scan {number} is missing. "
                    "Give the export's whole folder, with one XML file"
                )
            return _read_picture(part.name, part.read()).pixels[0]

        return vendors.read_xml(data, sibling)
    if item.name.lower().endswith(_UNREAD) and not item.parts:
        raise InputError("this format is not read: export the scan as DICOM, TIFF or PNG")
    return None


def _read_picture(name: str, data: bytes) -> Scan:
    return _from_stack(read_stack(data, name=name), name, data)


def _from_stack(stack: Stack, name: str, data: bytes) -> Scan:
    """Make a scan of decoded frames, with the layout that their file's `data` states."""
    axial, lateral = stack.spacing_um or (None, None)
    spacing = axial, lateral, stack.frame_spacing_um
    notes = (f"not read: {stack.dropped}",) if stack.dropped else ()
    scan = Scan(_grey(stack.pixels, name), spacing, laterality=stack.laterality, notes=notes)
    with _parsing(name):
        if data[128:132] == b"DICM":
            return with_dicom_layout(scan, data)
        if data.startswith((b"II", b"MM")) and len(scan.pixels) > 3:
            return keep_frames(scan, first_along_other_axes(data, scan.pixels))
    return scan


def _read_slices(name: str, parts: Sequence[Input]) -> Scan:
    """Stack one B-scan from each file. The first file gives the geometry."""
    check_numbering(name, [part.name.rpartition("/")[2] for part in parts])
    stacks = read_stacks((part.name, part.read()) for part in parts)
    first = _from_stack(stacks[0], parts[0].name, parts[0].read())
    shape = first.pixels.shape[1:]
    pixels = np.empty((len(parts), *shape), np.uint8)
    for i, (part, stack) in enumerate(zip(parts, stacks, strict=True)):
        found = _grey(stack.pixels, part.name) if i else first.pixels
        if found.shape != (1, *shape):
            raise InputError(
                f"{part.name}: has {len(found)} of {found.shape[2]}x{found.shape[1]} pixels, "
                f"not 1 of {shape[1]}x{shape[0]}. For separate scans, use --no-slices"
            )
        pixels[i] = found[0]
    return replace(first, pixels=pixels)


def _grey(frames: np.ndarray, name: str) -> np.ndarray:
    """Turn (scans, rows, columns, 1 or 3) grey, and paint out colour: lines, text or a panel."""
    if frames.shape[-1] == 1:
        return frames[..., 0]
    grey = np.empty(frames.shape[:-1], np.uint8)
    for i, frame in enumerate(frames):
        red, green, blue = cv2.split(frame)
        chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
        marks = (chroma > 40).view(np.uint8)
        panel = _colour_panel(marks)
        marks[:, panel] = 0
        if marks.sum() > 0.1 * marks[:, ~panel].size or panel.mean() > 0.65:
            raise InputError(f"{name}: the picture is in colour. Export the B-scan in greyscale")
        grey[i] = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) * ~panel
        if marks.any():
            wider = cv2.dilate(marks, np.ones((3, 3), np.uint8))
            grey[i] = cv2.inpaint(grey[i], wider, 2, cv2.INPAINT_TELEA)
    return grey


def _colour_panel(marks: np.ndarray) -> np.ndarray:
    """Mark the columns of a colour photograph that stands beside the B-scan."""
    columns, coloured = np.arange(marks.shape[1]), np.flatnonzero(marks.mean(0) > 0.15)
    if len(coloured) < 0.1 * len(columns):
        return np.zeros(len(columns), bool)
    # The quantiles pass over upright lines on the B-scan, and the margin restores what they cut.
    first, last = np.quantile(coloured, [0.03, 0.97])
    margin = 0.035 * (last - first)
    on_left = first + last < len(columns)
    return columns <= last + margin if on_left else columns >= first - margin
