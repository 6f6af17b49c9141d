"""TIFF, with its pages, planes, palettes and calibration."""

import io
import math
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np

from jaxvessel.io._pixels import Decoded, Unreadable, check_size

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_LZW, _JPEGS = 5, (6, 7)
_MICRONS = {"nm": 1e-3, "mm": 1e3} | dict.fromkeys(
    ["um", "micron", "microns", "\u00b5m", "\u03bcm", "\\u00B5m"], 1.0
)


def decode_tiff(data: bytes, all_frames: bool) -> Decoded:
    """Decode the first, or all, of the largest pages. Smaller ones are thumbnails."""
    import tifffile

    # A TiffFile is a reference cycle, so an open buffer would keep the bytes until a collection.
    with io.BytesIO(data) as buffer, tifffile.TiffFile(buffer) as tiff:
        pages: list[Any] = list(tiff.pages)
        if not pages:
            raise Unreadable("the TIFF file is truncated or damaged (it has no page)")
        first = max(pages, key=lambda page: page.imagelength * page.imagewidth)
        pages = [page for page in pages if page.shape == first.shape]
        shape = first.imagelength, first.imagewidth
        # ImageJ and OME keep red, green and blue on pages of their own.
        planes = 1
        if len(pages) > 1 and (tiff.is_imagej or tiff.is_ome or tiff.is_shaped):
            series = tiff.series[0]
            if series.axes.endswith("CYX") and series.shape[-3] == 3:
                planes = 3
        frames = len(pages) // planes
        wanted = frames if all_frames else 1
        check_size(*shape, wanted)
        _check_last_page(data, tiff)
        decoded = [_decode_page(data, page) for page in pages[: wanted * planes]]
        samples = decoded[0][None] if len(decoded) == 1 else np.stack(decoded)
        if planes == 3:
            samples = np.moveaxis(samples.reshape(wanted, 3, *shape), 1, -1)
        orientation = int(first.tags.valueof("Orientation", 1))
        return Decoded(samples, shape, frames, orientation, *_spacing_um(tiff, first))


def _check_last_page(data: bytes, tiff: Any) -> None:
    """tifffile only logs a chain of pages that breaks off, and a volume would lose its end."""
    at, size = tiff.pages.next_page_offset, tiff.tiff.offsetsize
    if any(data[at : at + size]):
        raise Unreadable("the TIFF file is truncated or damaged (its last pages are missing)")


def _decode_page(data: bytes, page: Any) -> np.ndarray:
    """One page as (h, w, channels): grey or RGB, then perhaps alpha."""
    planes, depth, height, width, interleaved = page.shaped
    if depth > 1 or planes * interleaved > 5:
        raise Unreadable(f"the TIFF file is not a grey or colour picture (shape {page.shape})")
    if page.is_tiled:
        check_size(page.tilelength, page.tilewidth)
    offsets, counts = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
    if (offsets + counts).max() > len(data):
        raise Unreadable("the TIFF file is truncated or damaged (its pixels are cut short)")
    if (
        (page.compression, page.bitspersample, page.dtype, planes) == (_LZW, 8, np.uint8, 1)
        and (page.is_tiled, page.fillorder) == (False, 1)
        and page.predictor in (1, 2)
        and data[offsets[0]] == 0x80  # Not the bit order of libtiff before 1992
    ):
        from jaxvessel_kernels.lzw import decode_lzw_strips

        samples = decode_lzw_strips(
            np.frombuffer(data, np.uint8),
            offsets,
            counts,
            (height, width, interleaved),
            page.rowsperstrip,
            page.predictor == 2,
        )
    else:
        samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = samples[0] if planes == 1 else np.moveaxis(samples[..., 0], 0, -1)
    return _grey_or_rgb(samples, page)


def _grey_or_rgb(samples: np.ndarray, page: Any) -> np.ndarray:
    if page.photometric == _PALETTE:
        return np.take(page.colormap.T, samples[..., 0].astype(np.intp), axis=0)
    if page.photometric in (_BLACK_IS_ZERO, _RGB):
        return samples[..., :4]
    if samples.dtype == bool and page.parent.is_shaped:
        return samples  # tifffile marks every bool array as white-is-zero; true is the object.
    white = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
    if page.photometric == _WHITE_IS_ZERO:
        return ~samples[..., :1] if samples.dtype == bool else white - samples[..., :1]
    if page.photometric == _CMYK:
        light = 1 - samples.astype(np.float32) / white
        return light[..., :3] * light[..., 3:4]
    if page.photometric == _YCBCR and page.compression in _JPEGS:
        return samples  # The JPEG decoder has converted it.
    if page.photometric == _YCBCR and samples.dtype == np.uint8:
        return cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    space = getattr(page.photometric, "name", page.photometric)
    raise Unreadable(f"this TIFF colour space is not read: export it as RGB ({space})")


def _spacing_um(tiff: Any, page: Any) -> tuple[tuple[float, float] | None, float | None]:
    """ImageJ's or OME's calibration. Plain resolution tags give a size in print, not in the eye."""
    z = y = x = 0.0
    if tiff.is_imagej:
        about = tiff.imagej_metadata
        unit = about.get("unit")
        per_x, per_y = page.resolution
        if per_x and per_y:
            x = _MICRONS.get(unit, 0) / per_x
            y = _MICRONS.get(about.get("yunit", unit), 0) / per_y
        z = _MICRONS.get(about.get("zunit", unit), 0) * about.get("spacing", 0)
    elif tiff.is_ome:
        pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
        about = {} if pixels is None else pixels.attrib
        z, y, x = (
            float(about.get(f"PhysicalSize{axis}", 0))
            * _MICRONS.get(about.get(f"PhysicalSize{axis}Unit", "um"), 0)
            for axis in "ZYX"
        )
    return (y, x) if y > 0 and 0 < x * y < math.inf else None, z if 0 < z < math.inf else None
