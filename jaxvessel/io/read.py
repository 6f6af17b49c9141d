"""The image reader: tells the format from the content and picks a decoder."""

import gzip
import io
import logging
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxvessel.errors import InputError, is_shortage
from jaxvessel.io.common_formats import decode_common
from jaxvessel.io.decode_errors import Unreadable, decoding, naming
from jaxvessel.io.dicom import decode_dicom
from jaxvessel.io.levels import shared_scale, to_uint8
from jaxvessel.io.pixels import MAX_PIXELS, Decoded, check_size, upright, without_alpha
from jaxvessel.io.plain_tiff import decode_plain_tiff
from jaxvessel.io.tiff import CAMERA_RAW, decode_tiff

Source = str | os.PathLike[str] | bytes

# What image files are called, in lower case. The reader itself never looks at a name.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".jp2", ".j2k", ".j2c", ".jpx", ".jpf", ".dcm", ".dicom"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".ppm.gz", ".pgm.gz"),
)
_MAX_UNZIPPED_BYTES = 6 * MAX_PIXELS + 2**20  # The largest image, as 16-bit RGB
_log = logging.getLogger(__name__)
_GZIP = b"\x1f\x8b"
_SIGNATURE_BYTES = 132
_RAW_SIGNATURES = (b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"FUJIFILMCCD-RAW", b"II\x1a\0\0\0HEAP")
_SIGNATURES = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    **dict.fromkeys([b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"], "TIFF"),
    b"BM": "BMP",
    b"GIF8": "GIF",
    **dict.fromkeys([b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"], "JPEG 2000"),
    **dict.fromkeys([b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"], "PPM"),
    **dict.fromkeys([b"\x02\0\0\0", b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0"], "DICOM"),
}


@dataclass(frozen=True)
class Image:
    """One upright picture, with what its file says of it.

    Example:
        >>> image = read_image("photos/left.jpg", min_side_px=300)
        >>> image.shape, image.pixels.shape
        ((600, 600), (300, 300, 3))
    """

    pixels: np.ndarray  # uint8 (h, w, 3) RGB or (h, w, 1) grey
    shape: tuple[int, int]  # (height, width) at full size; see `min_side_px`
    pixel_size_um: float | None = None  # If the file states one, and its pixels are square
    laterality: str | None = None  # "L" or "R"
    frames: int = 1  # Pictures of this size in the file; this is the first
    dropped: str | None = None  # What the file holds besides, as in "4 of 5 frames"


@dataclass(frozen=True)
class Stack:
    """All the upright frames of one file, on one grey scale, with what the file says of them.

    Example:
        >>> stack = read_stack("scans/eye.png")
        >>> stack.pixels.shape, stack.spacing_um
        ((1, 496, 768, 1), None)
    """

    pixels: np.ndarray  # uint8 (frames, h, w, 3 or 1)
    spacing_um: tuple[float, float] | None = None  # (between rows, between columns)
    frame_spacing_um: float | None = None
    laterality: str | None = None
    dropped: str | None = None  # What the file holds besides, as in "1 other picture"


def read_image(source: Source, *, name: str | None = None, min_side_px: int | None = None) -> Image:
    """Read a picture from a path or from a file's bytes.

    With `min_side_px`, a JPEG may be decoded at 1/2, 1/4 or 1/8 scale, which is faster, as long
    as its shorter side keeps that many pixels. Raises `InputError` with the name and the cause.

    >>> read_image(b"P5 2 1 255 \\x00\\x80").pixels.tolist()
    [[[0], [128]]]
    """
    decoded = decode(source, name, min_side_px=min_side_px)
    if decoded.frames > 1:
        label = _name(source, name)
        _log.warning("%s holds %d pictures; only the first is read", label, decoded.frames)
    rows_um, columns_um = decoded.spacing_um or (0, 0)
    square = abs(rows_um - columns_um) < 0.01 * rows_um
    size_um = (rows_um + columns_um) / 2 if square else None
    pixels = to_uint8(decoded.samples)[0]
    return Image(
        pixels, decoded.shape, size_um, decoded.laterality, decoded.frames, _dropped(decoded)
    )


def check_image(head: bytes, name: str = "image") -> None:
    """Raise `InputError` unless a file's first 4 KiB are the start of an image.

    This spares reading the whole of a video or an archive only to refuse it.

    Example:
        >>> check_image(b"%PDF-1.7", "notes.pdf")
        Traceback (most recent call last):
        jaxvessel.errors.InputError: notes.pdf: ...
    """
    with naming(name):
        if head.startswith(_GZIP):
            try:
                head = zlib.decompressobj(wbits=31).decompress(head, _SIGNATURE_BYTES)
            except zlib.error:
                raise Unreadable("the gzip file is truncated or damaged") from None
            if len(head) < _SIGNATURE_BYTES:
                return  # Too little has come out to judge by.
        format_of(head)


def read_stack(source: Source, *, name: str | None = None) -> Stack:
    """Read every frame of a multi-page TIFF or multi-frame DICOM; other images give one frame.

    Example:
        >>> read_stack("photos/left.jpg").pixels.shape
        (1, 600, 600, 3)
    """
    decoded = decode(source, name, all_frames=True)
    return _stack(decoded, to_uint8(decoded.samples))


def read_stacks(sources: Iterable[tuple[str, Source]]) -> list[Stack]:
    """Read the (name, source) parts of one volume. Parts of one sample type share a grey scale.

    Example:
        >>> len(read_stacks([("first", "photos/left.jpg"), ("second", "photos/right.jpg")]))
        2
    """
    parts, frames = [], 0
    for name, source in sources:
        parts.append(part := decode(source, name, all_frames=True))
        frames += len(part.samples)
        with naming(name):
            check_size(*part.shape, frames)
    scales = {
        dtype: shared_scale([part.samples for part in parts if part.samples.dtype == dtype])
        for dtype in {part.samples.dtype for part in parts} - {np.dtype(np.uint8), np.dtype(bool)}
    }
    return [_stack(part, to_uint8(part.samples, scales.get(part.samples.dtype))) for part in parts]


def _stack(decoded: Decoded, pixels: np.ndarray) -> Stack:
    spacings = decoded.spacing_um, decoded.frame_spacing_um
    return Stack(pixels, *spacings, decoded.laterality, _dropped(decoded))


def _dropped(decoded: Decoded) -> str | None:
    """Describe what the file holds besides the samples that were decoded."""
    unread = decoded.frames - len(decoded.samples)
    parts = [f"{unread} of {decoded.frames} frames"] if unread > 0 else []
    counts = {"other picture": decoded.other_pictures, "extra channel": decoded.extra_channels}
    parts += [f"{count} {what}{'s' * (count > 1)}" for what, count in counts.items() if count]
    return "; ".join(parts) or None


def read_mask(source: Source, *, name: str | None = None) -> np.ndarray:
    """Read a mask as bool (height, width): true from half of its brightest value up.

    So 0 and 1 serve as well as 0 and 255. In a colour file the brightest channel counts.

    Example:
        >>> read_mask(b"P1 2 1 1 0").tolist()  # in this format, 1 is black
        [[False, True]]
    """
    pixels = read_image(source, name=name).pixels
    grey = np.maximum.reduce(np.moveaxis(pixels, -1, 0).copy())
    return grey > grey.max() // 2


def decode(
    source: Source, name: str | None, *, min_side_px: int | None = None, all_frames: bool = False
) -> Decoded:
    """Decode to upright grey or RGB frames, and turn any fault of the file into an `InputError`."""
    name = _name(source, name)
    try:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        if is_shortage(error):
            raise
        cause = "only the archive calls read URLs" if "://" in str(source) else error.strerror
        raise InputError(f"{name}: cannot be read ({cause})") from error
    if plain := decode_plain_tiff(data):
        return plain
    with naming(name):
        if data.startswith(_GZIP):
            with decoding("gzip"):
                data = _unzip(data)
        with decoding(kind := format_of(data)):
            if kind == "TIFF":
                decoded = decode_tiff(data, all_frames)
            elif kind == "DICOM":
                decoded = decode_dicom(data, all_frames)
            else:
                decoded = decode_common(data, kind, min_side_px)
    samples = np.ascontiguousarray(upright(without_alpha(decoded.samples), decoded.orientation))
    if decoded.orientation in (5, 6, 7, 8):
        spacing = decoded.spacing_um and decoded.spacing_um[::-1]
        return replace(decoded, samples=samples, shape=decoded.shape[::-1], spacing_um=spacing)
    return replace(decoded, samples=samples)


def _name(source: Source, name: str | None) -> str:
    return name or ("image" if isinstance(source, bytes) else os.fspath(source))


def _unzip(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as file:
        chunks = [file.read(_SIGNATURE_BYTES)]
        format_of(chunks[0])  # Do not unpack a whole archive to find that it is no image.
        while chunk := file.read(2**22):
            chunks.append(chunk)
            if file.tell() > _MAX_UNZIPPED_BYTES:
                raise Unreadable(f"it unpacks to over the limit of {_MAX_UNZIPPED_BYTES:,} bytes")
    return b"".join(chunks)


def format_of(data: bytes) -> str:
    """Name the format that a file's first bytes show, or raise `Unreadable`."""
    if not data:
        raise Unreadable("the file is empty")
    if data[128:132] == b"DICM":  # First, as a DICOM's preamble may be a TIFF header.
        return "DICOM"
    is_canon = data[8:12] in (b"CR\x02\0", b"crx ")
    if is_canon or data.startswith(_RAW_SIGNATURES):
        raise Unreadable(CAMERA_RAW)
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "WebP"
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            return kind
    if data[4:8] == b"ftyp":
        raise Unreadable("HEIC, AVIF and video are not read: export it as JPEG or PNG")
    raise Unreadable("not an image in a known format")
