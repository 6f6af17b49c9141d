"""Decodes JPEG, PNG, BMP, GIF, WebP, JPEG 2000 and PPM.

Pillow reads the header. simplejpeg and OpenCV decode where they can, as they are faster, let go
of the GIL for longer and keep 16-bit colour.
"""

import io
import logging
import math
import re
import struct
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import cv2
import numpy as np
from PIL import Image

from jaxvessel.io.decode_errors import Unreadable, needing_memory
from jaxvessel.io.levels import widened
from jaxvessel.io.pixels import MAX_PIXELS, Decoded, check_size, pillow_samples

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
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:\s*=\s*["']|>)\s*([1-8])""")
_MP_ENTRIES = 0xB002
_log = logging.getLogger(__name__)


def decode_common(data: bytes, kind: str, min_side_px: int | None) -> Decoded:
    """Decode the first picture in a file of the format `kind`."""
    header = _header(data, kind)
    check_size(header.height, header.width)
    if kind == "PNG":
        _read_late_metadata(data, header)
    orientation = _orientation(header)
    with needing_memory(header.height * header.width * len(header.getbands())):
        samples = np.atleast_3d(_samples(data, kind, header, min_side_px))
    frames = _jpeg_frames(data, header) if kind == "JPEG" else getattr(header, "n_frames", 1)
    return Decoded(samples[None], header.size[::-1], frames, orientation)


def _header(data: bytes, kind: str) -> Any:
    plugin = _PLUGINS[kind]
    module = import_module(f"PIL.{plugin}ImagePlugin")
    # To read a WebP's header Pillow reserves two canvases, whose size is not yet known here.
    with needing_memory(2 * MAX_PIXELS if kind == "WebP" else 0):
        try:
            return getattr(module, f"{plugin}ImageFile")(io.BytesIO(data))
        except Image.DecompressionBombError:
            pass  # Pillow's own limit is above ours, and hides the sides
    if kind == "JPEG" and (simplejpeg := _simplejpeg()):
        check_size(*simplejpeg.decode_jpeg_header(data, strict=False)[:2])
    raise Unreadable(f"the image is over the limit of {MAX_PIXELS:,} pixels")


def xmp_orientation(xmp: bytes | str) -> int:
    """Return the orientation in an XMP packet, or 1 if it states none."""
    found = _XMP_ORIENTATION.search(xmp.encode() if isinstance(xmp, str) else xmp)
    return int(found[1]) if found else 1


def _samples(data: bytes, kind: str, header: Any, min_side_px: int | None) -> np.ndarray:
    if kind == "JPEG":
        return _jpeg(data, header, min_side_px)
    if kind == "PNG" and header.mode in ("1", "L", "I;16", "RGB") and "transparency" in header.info:
        return _png_with_colour_key(data, header)
    if kind == "PPM" and header.mode in ("L", "RGB") and header.tile[0].codec_name != "raw":
        white = header.tile[0].args[-1]
        if white < 255:  # OpenCV would scale text, but not binary samples.
            is_binary = data.startswith((b"P5", b"P6"))
            samples = _opencv(data, kind, _FLAGS[header.mode == "RGB"])
            return widened(samples, white) if is_binary else samples
    if kind == "JPEG 2000" and (bits := _jpeg2000_bits(data)) < 8 and header.mode in ("L", "RGB"):
        import imagecodecs

        return widened(imagecodecs.jpeg2k_decode(data, planar=False), 2**bits - 1)
    if header.mode in ("RGB", "L", "I", "I;16") and kind != "GIF":
        return _opencv(data, kind, _FLAGS[header.mode == "RGB"])
    if header.mode == "RGBA" and kind in ("PNG", "JPEG 2000"):
        return cv2.cvtColor(_opencv(data, kind, cv2.IMREAD_UNCHANGED), cv2.COLOR_BGRA2RGBA)
    return pillow_samples(header)


def _jpeg2000_bits(data: bytes) -> int:
    """Return the bit depth of a JPEG 2000 file's first component, from its SIZ segment."""
    return (data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def _png_with_colour_key(data: bytes, header: Any) -> np.ndarray:
    """Decode a grey or RGB PNG whose tRNS chunk makes one value transparent, adding alpha."""
    samples = np.atleast_3d(_opencv(data, "PNG", _FLAGS[header.mode == "RGB"]))
    key, bits = np.array(header.info["transparency"]), data[24]
    if bits < 8:  # The key is as stored, and the samples have been widened.
        key = (key & (2**bits - 1)) * (255 // (2**bits - 1))
    return np.dstack([samples, (samples != key).any(axis=-1)])


def _read_late_metadata(data: bytes, header: Any) -> None:
    """Add the EXIF and XMP that follow a PNG's pixels, which Pillow finds only by decoding them."""
    at = 8
    while at + 12 <= len(data):
        length, chunk = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if chunk in (b"eXIf", b"iTXt", b"zTXt", b"tEXt") and at > header.tile[0].offset:
            header.fp.seek(at + 8)
            with suppress(ValueError, SyntaxError):
                header.png.call(chunk, at + 8, length)
        at += 12 + length


def _jpeg_frames(data: bytes, header: Any) -> int:
    """Count a JPEG's pictures of full size. A stereo pair is two, but a preview does not count."""
    frames = 1
    # Viewers, too, pass over a broken index.
    with suppress(SyntaxError, TypeError, LookupError, ValueError, OSError, struct.error):
        for entry in (header._getmp() or {}).get(_MP_ENTRIES, [])[1:]:
            start = header.info["mpoffset"] + entry["DataOffset"]
            other = type(header)(io.BytesIO(data[start : start + entry["Size"]]))
            frames += (other.size, other.mode) == (header.size, header.mode)
    return frames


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
                raise Unreadable(f"the JPEG file is truncated or damaged ({error})") from None
    return _opencv(data, "JPEG", _FLAGS[colour] | _REDUCED[shrink])


@cache
def _simplejpeg() -> ModuleType | None:
    """Return simplejpeg if it is installed. OpenCV paints over a hole in the data silently."""
    if find_spec("simplejpeg"):
        return import_module("simplejpeg")
    _log.warning("simplejpeg is not installed: a JPEG damaged in its middle may go unnoticed")
    return None


def _opencv(data: bytes, kind: str, flags: int) -> np.ndarray:
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if samples is None:
        raise Unreadable(f"the {kind} file is truncated or damaged")
    return samples


def _orientation(header: Any) -> int:
    """Return the orientation in the EXIF data or, if that states none, in the XMP."""
    exif = Image.Exif()
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers, too, pass over broken EXIF.
        # ImageMagick and GIMP store it as three lines of heading, and then hexadecimal.
        hexadecimal = "".join(header.info.get("Raw profile type exif", "").split("\n")[3:])
        exif.load(header.info.get("exif") or bytes.fromhex(hexadecimal))
        if _ORIENTATION in exif:
            return exif[_ORIENTATION]
    return xmp_orientation(header.info.get("xmp") or header.info.get("XML:com.adobe.xmp", ""))
