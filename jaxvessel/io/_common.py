"""JPEG, PNG, BMP, GIF, WebP, JPEG 2000 and PPM.

Pillow reads the header. OpenCV decodes where it can, as it is faster, lets go of the GIL for
longer and keeps 16-bit colour.
"""

import io
import struct
from importlib import import_module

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
_REDUCED = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These three add colour when the colour flag is set.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
_ORIENTATION = 0x0112


def decode_common(data: bytes, kind: str, min_side_px: int | None) -> Decoded:
    """Decode the first picture in a file of the format `kind`."""
    plugin = _PLUGINS[kind]
    stream = io.BytesIO(data)
    header = getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")(stream)
    check_size(header.height, header.width)
    # libjpeg would take the zeros that pad an unfinished copy for picture.
    if kind == "JPEG" and data.rfind(b"\xff\xd9") < stream.tell():
        raise Unreadable("the JPEG file is truncated or damaged (it has no end marker)")
    if header.mode in ("RGB", "L", "I", "I;16") and kind != "GIF":
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        if header.mode == "RGB":
            flags |= cv2.IMREAD_COLOR_RGB
        if kind == "JPEG" and min_side_px:
            flags |= next(
                (f for n, f in _REDUCED.items() if min(header.size) >= n * min_side_px), 0
            )
        samples = _opencv(data, kind, flags)
    elif header.mode == "RGBA" and kind in ("PNG", "JPEG 2000"):
        samples = cv2.cvtColor(_opencv(data, kind, cv2.IMREAD_UNCHANGED), cv2.COLOR_BGRA2RGBA)
    else:
        samples = pillow_samples(header)
    return Decoded(
        np.atleast_3d(samples)[None], header.size[::-1], orientation=_orientation(header)
    )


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
