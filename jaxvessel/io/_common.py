"""JPEG, PNG, BMP, GIF, WebP, JPEG 2000 and PPM.

Pillow reads the header. simplejpeg and OpenCV decode where they can, as they are faster, let go
of the GIL for longer and keep 16-bit colour.
"""

import io
import logging
import math
import re
import struct
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageFile

from jaxvessel.io._pixels import Decoded, Unreadable, check_size, pillow_samples

# Called directly because `Image.open` imposes a pixel limit of its own, set for the whole process.
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "BMP": "Bmp",
    "GIF": "Gif",
    "WebP": "WebP",
    "JPEG 2000": "Jpeg2K",
    "PPM": "Ppm",
}
_GREY = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
_FLAGS = {False: _GREY, True: _GREY | cv2.IMREAD_COLOR_RGB}  # By whether the image is in colour
_REDUCED = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These three add colour when the colour flag is set.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: 0,
}
_LOST_DATA = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_ORIENTATION = 0x0112
_log = logging.getLogger(__name__)


def decode_common(data: bytes, kind: str, min_side_px: int | None) -> Decoded:
    """Decode the first picture in a file of the format `kind`."""
    plugin = _PLUGINS[kind]
    module = import_module(f"PIL.{plugin}ImagePlugin")
    header = getattr(module, f"{plugin}ImageFile")(io.BytesIO(data))
    check_size(header.height, header.width)
    if kind == "JPEG":
        samples = _jpeg(data, header, min_side_px)
    elif header.mode in ("RGB", "L", "I", "I;16") and kind != "GIF":
        samples = _opencv(data, kind, _FLAGS[header.mode == "RGB"])
    elif header.mode == "RGBA" and kind in ("PNG", "JPEG 2000"):
        samples = cv2.cvtColor(_opencv(data, kind, cv2.IMREAD_UNCHANGED), cv2.COLOR_BGRA2RGBA)
    else:
        samples = pillow_samples(header)
    return Decoded(
        np.atleast_3d(samples)[None], header.size[::-1], orientation=_orientation(header)
    )


def _jpeg(data: bytes, header: Any, min_side_px: int | None) -> np.ndarray:
    # libjpeg would take the zeros that pad an unfinished copy for picture.
    if data.rfind(b"\xff\xd9") < header.fp.tell():
        raise Unreadable("the JPEG file is truncated or damaged (it has no end marker)")
    if header.mode == "CMYK":
        return pillow_samples(header)
    colour = header.mode == "RGB"
    shrink = max(n for n in _REDUCED if n == 1 or min(header.size) >= n * (min_side_px or math.inf))
    if simplejpeg := _simplejpeg():
        try:
            return simplejpeg.decode_jpeg(
                data,
                "RGB" if colour else "GRAY",
                min_height=-(-header.height // shrink),
                min_width=-(-header.width // shrink),
                min_factor=shrink,
            )
        except ValueError as error:
            # It also objects to harmless habits of cameras, which OpenCV lets pass.
            if _LOST_DATA.search(str(error)):
                raise
    return _opencv(data, "JPEG", _FLAGS[colour] | _REDUCED[shrink])


@cache
def _simplejpeg() -> ModuleType | None:
    """OpenCV gives the same pixels, but paints over a hole in the data without an error."""
    if find_spec("simplejpeg"):
        return import_module("simplejpeg")
    _log.warning("simplejpeg is not installed: a JPEG damaged in its middle may go unnoticed")
    return None


def _opencv(data: bytes, kind: str, flags: int) -> np.ndarray:
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if samples is None:
        raise Unreadable(f"the {kind} file is truncated or damaged")
    return samples


def _orientation(header: ImageFile.ImageFile) -> int:
    exif = Image.Exif()
    try:
        exif.load(header.info.get("exif", b""))
    except (SyntaxError, struct.error):
        return 1  # Viewers, too, show a picture with broken EXIF as it is stored.
    return exif.get(_ORIENTATION, 1)
