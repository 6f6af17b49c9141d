"""Scanners' own formats. Only pixels and geometry are taken; nothing that names a patient is."""

import struct
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from jaxvessel.choroid.scan import EYES, Scan, layout
from jaxvessel.errors import InputError, not_installed
from jaxvessel.io import MAX_STACK_PIXELS, read_image

VOL, E2E, FDA = b"HSF-OCT", b"CMDb", b"FOCT"  # How each file begins
_MISSING = 1e30  # Heidelberg marks absent values with the largest float.


def read_vol(data: bytes) -> Scan:
    """Heidelberg's raw export, in every scan pattern."""
    columns, count, rows, lateral, between, axial, slo_width, slo_height = struct.unpack_from(
        "<3i3d2i", data, 12
    )
    kind, header_size = struct.unpack_from("<2i", data, 96)
    _check_size(count, rows, columns)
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
    pattern, _, axes = layout(scans["line"])
    return Scan(
        np.stack([_displayed(samples, _MISSING) for samples in scans["samples"]]),
        (1000 * axial, 1000 * lateral, 1000 * between or None),
        {1: "line", 2: "circle", 5: "radial"}.get(kind, pattern),
        EYES.get(data[84:86].decode("latin-1").lower()),
        axes,
        device_inner,
    )


def _displayed(linear: np.ndarray, missing: float) -> np.ndarray:
    """Heidelberg's linear intensities as 8-bit grey, by the fourth root."""
    known = np.where(linear < missing, linear, 0).clip(0, 1)
    return (np.sqrt(np.sqrt(known)) * 255 + 0.5).astype(np.uint8)


def read_e2e(path: Path, series: int | None) -> Scan:
    """Heidelberg's database export. It holds angles, not the lateral spacing."""
    try:
        from eyepy.io.he import HeE2eReader
        from eyepy.io.he.e2e_format import TypesEnum
    except ModuleNotFoundError:
        raise InputError(not_installed("eyepy, which reads E2E files,", "oct")) from None
    with HeE2eReader(path) as reader:
        found = [one for one in reader.series if one.get_bscan_meta()]
        if not found:
            raise InputError("the E2E file holds no B-scans, or is truncated")
        if not (0 <= series < len(found) if series is not None else len(found) == 1):
            counts = ", ".join(f"{i} has {len(s.get_bscan_meta())}" for i, s in enumerate(found))
            raise InputError(f"choose a series with --series. Of B-scans, series {counts}")
        chosen = found[series or 0]
        slices = [one for one in chosen.slices.values() if TypesEnum.bscanmeta in one.folders]
        slices.sort(key=lambda one: one.get_meta()["aktImage"])
        first = slices[0].get_meta()
        _check_size(len(slices), first["size_y"], first["size_x"])
        pixels = np.stack([_displayed(one.get_bscan(), 1.99) for one in slices])
        eyes = [
            folder.data.laterality.name for folder in chosen.folders.get(TypesEnum.laterality, [])
        ]
    # Which way the angles run is not documented, so the axes are left unknown.
    lines = np.array([[one.get_meta()["start_pos"], one.get_meta()["end_pos"]] for one in slices])
    pattern = "circle" if first["scan_pattern"] == 2 else layout(lines)[0]
    laterality = EYES.get(eyes[0].lower()) if eyes else None
    return Scan(pixels, (1000 * first["scale_y"], None, None), pattern, laterality)


def is_heyex_xml(data: bytes) -> bool:
    return b"<HEDX" in data[:1024]


def read_xml(data: bytes, sibling: Callable[[str], np.ndarray]) -> Scan:
    """Heidelberg's XML export. `sibling` gives a B-scan's pixels from its file's name."""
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
        np.stack([sibling(url.rpartition("/")[2]) for url in urls]),
        (axial, lateral, step_mm and 1000 * step_mm),
        pattern,
        EYES.get(found[0].findtext("Laterality", "").lower()),
        axes,
    )


def read_fda(data: bytes) -> Scan:
    """Topcon's export: named chunks, with the B-scans as JPEG 2000."""
    chunks, at = {}, 15
    while length := data[at]:
        (size,) = struct.unpack_from("<I", data, at + 1 + length)
        chunks[data[at + 1 : at + 1 + length]] = at + 5 + length
        at += 5 + length + size
    if b"@IMG_JPEG" not in chunks:
        raise InputError("this Topcon file has no compressed B-scans: export it as FDA or DICOM")
    mode, columns, rows, count = struct.unpack_from("<B8x3I", data, chunks[b"@IMG_JPEG"])
    _check_size(count, rows, columns)
    pixels, at = np.empty((count, rows, columns), np.uint8), chunks[b"@IMG_JPEG"] + 25
    for i in range(count):
        (size,) = struct.unpack_from("<I", data, at)
        pixels[i] = read_image(data[at + 4 : at + 4 + size], name=f"B-scan {i}").pixels[..., 0]
        at += 4 + size

    width_mm = height_mm = axial = 0.0
    for chunk, offset in (b"@PARAM_SCAN_02", 21), (b"@PARAM_SCAN_04", 12):
        if chunk in chunks:
            width_mm, height_mm, axial = struct.unpack_from("<3d", data, chunks[chunk] + offset)
    capture = chunks.get(b"@CAPTURE_INFO_02") or chunks.get(b"@CAPTURE_INFO")
    return Scan(
        pixels,
        (axial or None, 1000 * width_mm / columns or None, 1000 * height_mm / count or None),
        {2: "raster", 3: "radial"}.get(mode, "line"),
        {0: "R", 1: "L"}.get(data[capture]) if capture else None,
    )


def _check_size(count: int, rows: int, columns: int) -> None:
    if min(count, rows, columns) < 1 or count * rows * columns > MAX_STACK_PIXELS:
        raise InputError(
            f"its header gives {count} B-scans of {columns}x{rows}, "
            f"where from 1 to {MAX_STACK_PIXELS:,} pixels can be read"
        )
