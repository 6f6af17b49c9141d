"""Decodes TIFF, with its pages, planes, palettes and calibration."""

import io
import math
from contextlib import suppress
from importlib import import_module
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np

from jaxvessel.io.common_formats import xmp_orientation
from jaxvessel.io.decode_errors import KernelFailed, Unreadable, needing_memory
from jaxvessel.io.levels import inverted, widened
from jaxvessel.io.pixels import Decoded, check_size

CAMERA_RAW = "camera raw files are not read: export the photograph as TIFF or JPEG"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_SENSOR_DATA = (32803, 34892)  # A colour filter array, and DNG's linear raw
_ALPHAS = (1, 2)  # ExtraSamples: premultiplied or not. 0 is a channel of some other meaning.
_MAX_GREY_CHANNELS, _MAX_CHANNELS = 5, 16
_LZW, _JPEGS = 5, (6, 7)
_MICRONS = {"nm": 1e-3, "mm": 1e3} | dict.fromkeys(
    ["um", "micron", "microns", "\u00b5m", "\u03bcm", "\\u00B5m"], 1.0
)


def decode_tiff(data: bytes, all_frames: bool) -> Decoded:
    """Decode the first, or all, of the pages that are like the largest."""
    import tifffile

    # A TiffFile is a reference cycle, so an open buffer would keep the bytes until a collection.
    with io.BytesIO(data) as buffer, tifffile.TiffFile(buffer) as tiff:
        pages, other_pictures = _main_pages(tiff)
        first = pages[0]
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
        decoded = []
        for page in pages[: wanted * planes]:
            _check_layout(page)
            with needing_memory(page.size):
                decoded.append(_decode_page(data, page))
        samples = decoded[0][None] if len(decoded) == 1 else np.stack(decoded)
        if planes == 3:
            samples = np.moveaxis(samples.reshape(wanted, 3, *shape), 1, -1)
        orientation = first.tags.valueof("Orientation")
        return Decoded(
            samples,
            shape,
            frames,
            int(orientation or xmp_orientation(first.tags.valueof("XMP", b""))),
            *_spacing_um(tiff, first),
            extra_channels=first.samplesperpixel - sum(map(len, _channels(first))),
            other_pictures=other_pictures,
        )


def _main_pages(tiff: Any) -> tuple[list[Any], int]:
    """Return the pages like the largest, and how many of the others are not thumbnails."""
    from tifffile import TiffFileError

    seen: set[int] = set()
    pages = list_pages(tiff.pages, seen)
    if not pages or len(pages) != len(tiff.pages):
        raise Unreadable("the TIFF file is truncated or damaged (a page cannot be found)")
    # Raw files, and some others, begin with a thumbnail and keep the picture in a SubIFD.
    for page in [page for page in pages if page.subifds]:
        with suppress(TiffFileError):  # Editors copy the tag, and not what it points to.
            pages += list_pages(page.pages, seen)
    if any(page.photometric in _SENSOR_DATA for page in pages):
        raise Unreadable(CAMERA_RAW)
    pictures = [page for page in pages if not (page.is_reduced or page.is_mask)]
    if not pictures:
        raise Unreadable("the TIFF file holds only a thumbnail, as camera raw files do")
    largest = max(pictures, key=_area)
    main = [page for page in pictures if page.shape == largest.shape]
    return main, sum(10 * _area(page) > _area(largest) for page in pictures) - len(main)


def list_pages(chain: Any, seen: set[int]) -> list[Any]:
    """List a chain of pages. tifffile would follow one that loops until memory ran out."""
    pages = []
    for page in chain:
        if page.offset in seen:
            raise Unreadable("the TIFF file is damaged (its pages form a loop)")
        seen.add(page.offset)
        pages.append(page.aspage())
    return pages


def _area(page: Any) -> int:
    return page.imagelength * page.imagewidth


def _check_last_page(data: bytes, tiff: Any) -> None:
    """Refuse a chain of pages that breaks off. tifffile only logs it, and would lose the end."""
    at, size = tiff.pages.next_page_offset, tiff.tiff.offsetsize
    if any(data[at : at + size]):
        raise Unreadable("the TIFF file is truncated or damaged (its last pages are missing)")


def _check_layout(page: Any) -> None:
    planes, depth, _, _, interleaved = page.shaped
    is_grey = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    if depth > 1 or planes * interleaved > (_MAX_GREY_CHANNELS if is_grey else _MAX_CHANNELS):
        raise Unreadable(f"the TIFF file is not a grey or colour picture (shape {page.shape})")
    if page.dtype is None or page.dtype.kind not in "buif":
        raise Unreadable("the TIFF file's samples are of a type that is not read")


def _decode_page(data: bytes, page: Any) -> np.ndarray:
    """Return one page as (h, w, channels): grey or RGB, then perhaps alpha."""
    planes = page.shaped[0]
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
        samples = _lzw_strips(data, offsets, counts, page)
    else:
        _check_compression(page)
        samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = samples[0] if planes == 1 else np.moveaxis(samples[..., 0], 0, -1)
    colours, alpha = _channels(page)
    pixels = _grey_or_rgb(samples[..., : len(colours)], page)
    return np.dstack([pixels, samples[..., alpha] > 0]) if alpha else pixels


def _lzw_strips(data: bytes, offsets: np.ndarray, counts: np.ndarray, page: Any) -> np.ndarray:
    layout = page.shaped[2:], int(page.rowsperstrip), page.predictor == 2
    try:
        from jaxvessel_kernels.lzw import decode_lzw_strips

        samples = decode_lzw_strips(np.frombuffer(data, np.uint8), offsets, counts, *layout)
    except MemoryError:
        raise
    except Exception as error:
        raise KernelFailed from error
    if samples is None:
        raise Unreadable("the TIFF file is truncated or damaged (an LZW strip does not decode)")
    return samples


def _check_compression(page: Any) -> None:
    import tifffile

    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        import_module("imagecodecs")  # If it is missing, that is the cause.
        scheme = getattr(page.compression, "name", "unknown")
        raise Unreadable(f"this TIFF compression is not read: export it with LZW ({scheme})")


def _channels(page: Any) -> tuple[range, list[int]]:
    """Return the channels that hold colour, and in a list the one, if any, that holds alpha."""
    count = page.samplesperpixel
    colours = {_RGB: 3, _YCBCR: 3, _CMYK: 4}.get(page.photometric, 1)
    first_extra = count - len(page.extrasamples)
    alpha = [n for n, kind in enumerate(page.extrasamples, first_extra) if kind in _ALPHAS]
    if page.photometric == _RGB and count == 4 and not page.extrasamples:
        alpha = [3]  # As OpenCV 4 writes RGBA
    if page.photometric == _BLACK_IS_ZERO and count - len(alpha) == 3:
        colours = 3  # Three grey channels are taken for red, green and blue, as three planes are.
    if count < colours:
        raise Unreadable("the TIFF file is truncated or damaged (it lacks a colour channel)")
    return range(colours), [n for n in alpha if n >= colours][:1]


def _grey_or_rgb(samples: np.ndarray, page: Any) -> np.ndarray:
    if page.photometric == _PALETTE:
        palette = page.colormap.T  # 16 bits by the standard, and 8 from some programs
        palette = (palette >> (8 if palette.max() > 255 else 0)).astype(np.uint8)
        return np.take(palette, samples[..., 0].astype(np.intp), axis=0)
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # As in 5-6-5 RGB
    if 1 < bits < 8:
        samples = widened(samples, 2**bits - 1)
    if page.photometric in (_BLACK_IS_ZERO, _RGB):
        return samples
    if samples.dtype == bool and page.parent.is_shaped:
        return samples  # tifffile marks every bool array as white-is-zero; true is the object.
    if page.photometric == _WHITE_IS_ZERO:
        return inverted(samples)
    if page.photometric == _CMYK:
        light = 1 - samples / np.float32(1 if samples.dtype.kind == "f" else 2 ** max(bits, 8) - 1)
        return light[..., :3] * light[..., 3:]
    if page.photometric == _YCBCR and page.compression in _JPEGS:
        return samples  # The JPEG decoder has converted it.
    if page.photometric == _YCBCR and samples.dtype == np.uint8:
        return cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    space = getattr(page.photometric, "name", "unknown")
    raise Unreadable(f"this TIFF colour space is not read: export it as RGB ({space})")


def _spacing_um(tiff: Any, page: Any) -> tuple[tuple[float, float] | None, float | None]:
    """Return ImageJ's or OME's calibration. Plain resolution tags give only a size in print."""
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
