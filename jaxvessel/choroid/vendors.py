"""Scanners' own formats. Only pixels and geometry are taken; nothing that names a patient is."""

import struct
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from jaxvessel.choroid.repeats import first_at_each_place, keep_frames
from jaxvessel.choroid.scan import Scan, layout
from jaxvessel.errors import InputError, not_installed
from jaxvessel.io import MAX_STACK_PIXELS, read_image
from jaxvessel.io.sides import parse_side

VOL, E2E, FDA = b"HSF-OCT", b"CMDb", b"FOCT"  # How each file begins
_MISSING = 1e30  # Heidelberg marks absent values with the largest float.


def read_vol(data: bytes) -> Scan:
    """Read Heidelberg's raw export, in any scan pattern."""
    columns, count, rows, lateral, between, axial, slo_width, slo_height = struct.unpack_from(
        "<3i3d2i", data, 12
    )
    kind, header_size = struct.unpack_from("<2i", data, 96)
    _check_size(count, rows, columns)
    if header_size < 56 or min(slo_width, slo_height) < 0:
        raise InputError("the file is damaged: its header gives impossible sizes")
    record = np.dtype(
        {
            "names": ["line", "layers", "layers_at", "samples"],
            "formats": [("<f8", (2, 2)), "<i4", "<i4", ("<f4", (rows, columns))],
            "offsets": [16, 48, 52, header_size],
        }
    )
    start = 2048 + slo_width * slo_height
    if len(data) < (needed := start + count * record.itemsize):
        raise InputError(f"the file is truncated: it has {len(data):,} of {needed:,} bytes")
    scans = np.frombuffer(data, record, count, start)
    device_inner = np.full((count, columns), np.nan, np.float32)
    for i in np.flatnonzero(scans["layers"] >= 2):
        at = start + i * record.itemsize + int(scans["layers_at"][i]) + 4 * columns
        line = np.frombuffer(data, "<f4", columns, at)
        device_inner[i] = np.where(line < _MISSING, line, np.nan)
    kept = first_at_each_place(scans["line"]) if kind != 2 else np.arange(count)
    pattern, _, axes = layout(scans["line"][kept])
    scan = Scan(
        np.stack([_displayed(samples, _MISSING) for samples in scans["samples"]]),
        (1000 * axial, 1000 * lateral, 1000 * between or None),
        {1: "line", 2: "circle", 5: "radial"}.get(kind, pattern),
        parse_side(data[84:86].decode("latin-1")),
        axes,
        device_inner,
    )
    return keep_frames(scan, kept)


def _displayed(linear: np.ndarray, missing: float) -> np.ndarray:
    """Turn Heidelberg's linear intensities into 8-bit grey, by the fourth root."""
    known = np.where(linear < missing, linear, 0).clip(0, 1)
    return (np.sqrt(np.sqrt(known)) * 255 + 0.5).astype(np.uint8)


def read_e2e(path: Path, series: int | None) -> Scan:
    """Read Heidelberg's database export. It holds angles, not the lateral spacing."""
    try:
        from eyepy.io.he import HeE2eReader
        from eyepy.io.he.e2e_format import TypesEnum
    except ModuleNotFoundError:
        raise InputError(not_installed("eyepy, which reads E2E files,", "oct")) from None

    def eye_of(series: Any) -> str | None:
        folders = series.folders.get(TypesEnum.laterality, [])
        return parse_side(folders[0].data.laterality.name) if folders else None

    with HeE2eReader(path) as reader:
        found = [one for one in reader.series if one.get_bscan_meta()]
        if not found:
            raise InputError("the E2E file holds no B-scans, or is truncated")
        if not (0 <= series < len(found) if series is not None else len(found) == 1):
            listed = ", ".join(
                f"{i} (eye {eye_of(one) or 'unknown'}, {len(one.get_bscan_meta())} B-scans)"
                for i, one in enumerate(found)
            )
            raise InputError(f"choose a series with --series: {listed}")
        chosen = found[series or 0]
        slices = [one for one in chosen.slices.values() if TypesEnum.bscanmeta in one.folders]
        slices.sort(key=lambda one: one.get_meta()["aktImage"])
        first = slices[0].get_meta()
        _check_size(len(slices), first["size_y"], first["size_x"])
        pixels = np.stack([_e2e_greys()[one.get_bscan().view(np.uint32) >> 13] for one in slices])
        laterality = eye_of(chosen)
    # Which way the angles run is not documented, so the axes are left unknown.
    lines = np.array([[one.get_meta()["start_pos"], one.get_meta()["end_pos"]] for one in slices])
    scan = Scan(pixels, (1000 * first["scale_y"], None, None), "circle", laterality)
    if first["scan_pattern"] == 2:
        return scan
    kept = first_at_each_place(lines)
    return replace(keep_frames(scan, kept), pattern=layout(lines[kept])[0])


@cache
def _e2e_greys() -> np.ndarray:
    """Map the top 19 bits of each float that eyepy decodes to the grey of the stored value.

    A stored value has 6 bits of exponent and 10 of mantissa. eyepy 0.21 reads the mantissa
    backwards, so its own table is used to get back to what was stored.
    """
    from eyepy.io.he.e2e_format import Bscan

    stored = np.arange(2**16)
    greys = np.zeros(2**19, np.uint8)
    linear = np.ldexp(1024.0 + (stored & 1023), (stored >> 10) - 73)
    greys[np.asarray(Bscan.LUT, np.float32).view(np.uint32) >> 13] = _displayed(linear, 1.99)
    return greys


def is_heyex_xml(data: bytes) -> bool:
    """Say whether a file is the XML of an export from Heidelberg's viewer."""
    return b"<HEDX" in data[:1024]


def read_xml(data: bytes, sibling: Callable[[int, str], np.ndarray]) -> Scan:
    """Read Heidelberg's XML export. `sibling` gives a B-scan from its number and file name."""
    root = ElementTree.fromstring(data.decode("latin-1"))  # Only ASCII fields are read.
    found = [s for s in root.iter("Series") if s.find(".//ImageType[Type='OCT']") is not None]
    if len(found) != 1:
        raise InputError(f"the XML export holds {len(found)} OCT series: export one to a folder")
    images = found[0].findall(".//ImageType[Type='OCT']/..")

    def number(image: ElementTree.Element, path: str) -> float:
        return float(image.findtext(f"OphthalmicAcquisitionContext/{path}", "nan"))

    ends = [f"{end}/Coord/{axis}" for end in ("Start", "End") for axis in "XY"]
    lines = np.array([[number(image, path) for path in ends] for image in images])
    pattern, step_mm, axes = layout(lines.reshape(-1, 2, 2))
    if images[0].find("OphthalmicAcquisitionContext/Center") is not None:
        pattern = "circle"
    urls = [image.findtext("ImageData/ExamURL", "").replace("\\", "/") for image in images]
    axial, lateral = (1000 * number(images[0], scale) for scale in ("ScaleY", "ScaleX"))
    return Scan(
        np.stack([sibling(i, url.rpartition("/")[2]) for i, url in enumerate(urls)]),
        (axial, lateral, step_mm and 1000 * step_mm),
        pattern,
        parse_side(found[0].findtext("Laterality", "")),
        axes,
    )


def read_fda(data: bytes) -> Scan:
    """Read Topcon's export: named chunks, with the B-scans as JPEG 2000."""
    chunks, at = {}, 15
    while length := data[at]:
        (size,) = struct.unpack_from("<I", data, at + 1 + length)
        chunks[data[at + 1 : at + 1 + length]] = at + 5 + length
        at += 5 + length + size
    if b"@IMG_JPEG" not in chunks:
        raise InputError("this Topcon file has no compressed B-scans: export it as FDA or DICOM")
    mode, columns, rows, count = struct.unpack_from("<B8x3I", data, chunks[b"@IMG_JPEG"])
    _check_size(count, rows, columns)
    frames, at = [], chunks[b"@IMG_JPEG"] + 25
    for i in range(count):
        (size,) = struct.unpack_from("<I", data, at)
        frames.append(read_image(data[at + 4 : at + 4 + size], name=f"B-scan {i}").pixels[..., 0])
        if frames[i].shape != (rows, columns):
            raise InputError(f"the file is damaged: B-scan {i} is not of {columns}x{rows} pixels")
        at += 4 + size

    width_mm = height_mm = axial = 0.0
    for chunk, offset in (b"@PARAM_SCAN_02", 21), (b"@PARAM_SCAN_04", 12):
        if chunk in chunks:
            width_mm, height_mm, axial = struct.unpack_from("<3d", data, chunks[chunk] + offset)
    capture = chunks.get(b"@CAPTURE_INFO_02") or chunks.get(b"@CAPTURE_INFO")
    pattern = {1: "circle", 2: "raster", 3: "radial"}.get(mode, "line")
    # A circle's width is its diameter.
    length_mm = width_mm * (np.pi if pattern == "circle" else 1)
    return Scan(
        np.stack(frames),
        (axial or None, 1000 * length_mm / columns or None, 1000 * height_mm / count or None),
        pattern,
        {0: "R", 1: "L"}.get(data[capture]) if capture else None,
    )


def _check_size(count: int, rows: int, columns: int) -> None:
    if min(count, rows, columns) < 1 or count * rows * columns > MAX_STACK_PIXELS:
        raise InputError(
            f"its header gives {count} B-scans of {columns}x{rows}, "
            f"where from 1 to {MAX_STACK_PIXELS:,} pixels can be read"
        )
