"""Decodes DICOM. Only pixels, spacing and laterality are taken, and nothing of the patient."""

import io
import math
from itertools import islice
from typing import Any

import numpy as np

from jaxvessel.io.common_formats import decode_common
from jaxvessel.io.decode_errors import Unreadable, needing_memory
from jaxvessel.io.levels import inverted, widened
from jaxvessel.io.pixels import Decoded, check_size

_CHANNELS = dict.fromkeys(["MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"], 1) | dict.fromkeys(
    ["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_RCT", "YBR_ICT"], 3
)
# JPEG's markers
_JFIF, _EXIF, _ADOBE, _FRAME_HEADERS, _SCAN = 0xE0, 0xE1, 0xEE, (0xC0, 0xC1, 0xC2, 0xC3), 0xDA


def decode_dicom(data: bytes, all_frames: bool) -> Decoded:
    """Decode the first frame, or all of them."""
    import pydicom
    from pydicom import pixels, uid

    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise Unreadable("the DICOM file holds no image, or is truncated")
    if "TransferSyntaxUID" not in dataset.file_meta:  # A bare data set, as old archives keep them
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    shape = dataset.Rows, dataset.Columns
    frames = int(dataset.get("NumberOfFrames") or 1)
    wanted = frames if all_frames else 1
    check_size(*shape, wanted)
    space = str(dataset.PhotometricInterpretation)
    if _CHANNELS.get(space) != dataset.SamplesPerPixel:
        raise Unreadable("this DICOM colour space is not read: export it as RGB or MONOCHROME2")
    with needing_memory(math.prod(shape) * dataset.SamplesPerPixel):
        samples = _samples(dataset, frames, all_frames)
    samples = samples.reshape(wanted, *shape, dataset.SamplesPerPixel)
    if space == "PALETTE COLOR":
        samples = pixels.apply_color_lut(samples[..., 0], dataset)
    elif samples.dtype.kind == "u" and dataset.BitsStored < 8:
        samples = widened(samples, 2**dataset.BitsStored - 1)
    if space == "MONOCHROME1":
        samples = inverted(samples)
    sides = (_find(dataset, key) for key in ("ImageLaterality", "Laterality", "FrameLaterality"))
    return Decoded(
        samples,
        shape,
        frames,
        spacing_um=_spacing_um(dataset),
        frame_spacing_um=_frame_spacing_um(dataset),
        laterality=next((side for side in sides if side in ("L", "R")), None),
    )


def _samples(dataset: Any, frames: int, all_frames: bool) -> np.ndarray:
    from pydicom import encaps, pixels, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        return pixels.pixel_array(dataset, index=None if all_frames else 0)
    if syntax not in (
        *uid.JPEGTransferSyntaxes,
        *uid.JPEGLSTransferSyntaxes,
        *uid.JPEG2000TransferSyntaxes,
    ):
        scheme = syntax.name if syntax in uid.AllTransferSyntaxes else "unknown"
        raise Unreadable(f"this DICOM compression is not read: export it uncompressed ({scheme})")
    decoded = []
    streams = encaps.generate_frames(dataset.PixelData, number_of_frames=frames)
    for stream in islice(streams, frames if all_frames else 1):
        decoded.append(frame := np.atleast_3d(_decompress(stream, dataset)))
        if frame.shape != (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel):
            raise Unreadable("the DICOM file is damaged (a frame is not of the stated size)")
    return np.stack(decoded)


def _decompress(stream: bytes, dataset: Any) -> np.ndarray:
    """Decode one frame. pydicom's plug-ins lack lossless JPEG, JPEG-LS and deep colour."""
    import imagecodecs
    from pydicom import pixels, uid

    syntax, space = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
    lossy_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    stored_as_rgb = lossy_jpeg and space == "RGB" and not _says_ycbcr(stream)
    if lossy_jpeg and dataset.BitsStored == 8 and not stored_as_rgb:
        return decode_common(stream, "JPEG", None).samples[0]
    if not stream.rstrip(b"\0\xff").endswith(b"\xff\xd9"):  # All three kinds end so.
        raise Unreadable("the DICOM file is truncated or damaged (a frame has no end marker)")
    # The stream's own size may not be the header's: a buffer keeps it within the limit.
    shape = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    out: Any = np.empty(math.prod(shape) * (4 if dataset.BitsAllocated > 16 else 2), np.uint8).data
    if syntax in uid.JPEG2000TransferSyntaxes:
        samples = imagecodecs.jpeg2k_decode(stream, planar=False, out=out)
        if stream[stream.index(b"\xff\x52") + 8]:  # COD says that the decoder converts colours.
            space = "RGB"
    elif syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(stream, out=out)
        if samples.shape != shape and samples.shape == (3, *shape[:2]):  # One colour after another
            samples = np.moveaxis(samples, 0, -1)
    else:
        stored = "RGB" if stored_as_rgb or (shape[2] == 3 and not lossy_jpeg) else None
        samples = imagecodecs.jpeg8_decode(stream, colorspace=stored, outcolorspace=stored, out=out)
    if space.startswith("YBR_FULL") and not lossy_jpeg:
        return pixels.convert_color_space(samples, "YBR_FULL", "RGB")
    if dataset.PixelRepresentation and samples.dtype.kind == "u":  # JPEG has no signed samples.
        sign = 1 << (dataset.BitsStored - 1)
        return (samples.astype(np.int32) ^ sign) - sign
    return samples.copy()


def _says_ycbcr(stream: bytes) -> bool:
    """Say whether a JPEG's own markers show that it holds YCbCr, which outranks a label of RGB.

    Programs wrap a camera's JPEG unchanged, and label it with the colours that it decodes to.
    """
    at, implied = 2, False
    while (marker := stream[at + 1]) != _SCAN:
        if marker == 0xFF:  # Padding
            at += 1
            continue
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        body, at = stream[at + 4 : end], end
        if marker == _ADOBE and body.startswith(b"Adobe"):
            return body[11] != 0
        if marker in _FRAME_HEADERS:
            names, sampling = body[6::3], body[7::3]
            implied = names != b"RGB" and (implied or len(set(sampling)) > 1)
        implied |= (marker, body[:5]) in ((_JFIF, b"JFIF\0"), (_EXIF, b"Exif\0"))
    return implied


def _find(dataset: Any, keyword: str, frame: int = 0) -> Any:
    """Return an attribute, from a frame's own groups, the shared groups or the top level."""
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for groups in (*own, *dataset.get("SharedFunctionalGroupsSequence", [])):
        for element in groups.iterall():
            if element.keyword == keyword:
                return element.value
    return dataset.get(keyword)


def _microns(dataset: Any, keyword: str, frame: int = 0) -> np.ndarray:
    """Return an attribute's lengths, stored in mm, or none if it is absent or not numbers."""
    try:
        lengths = 1000 * np.array(_find(dataset, keyword, frame), float, ndmin=1)
    except (TypeError, ValueError):
        return np.empty(0)
    return lengths if np.isfinite(lengths).all() else np.empty(0)


def _spacing_um(dataset: Any) -> tuple[float, float] | None:
    spacing = _microns(dataset, "PixelSpacing")
    return (
        (float(spacing[0]), float(spacing[1])) if len(spacing) == 2 and min(spacing) > 0 else None
    )


def _frame_spacing_um(dataset: Any) -> float | None:
    # Slice thickness is left alone: in OCT it is often the beam's width, not the step.
    stated = _microns(dataset, "SpacingBetweenSlices")
    if len(stated) == 1 and stated[0]:
        return abs(float(stated[0]))
    first, second = (_microns(dataset, "ImagePositionPatient", frame) for frame in (0, 1))
    return math.dist(first, second) or None if len(first) == len(second) == 3 else None
